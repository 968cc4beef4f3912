"""Phrases that messages share."""


def counted(count: int, noun: str) -> str:
    """As in "1 run" and "2,000 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_cell(text: str) -> str:
    """For a CSV file: a spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
