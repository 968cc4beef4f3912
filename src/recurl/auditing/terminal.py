"""A report as text."""

import io
import os

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from recurl.auditing.findings import Finding, Line
from recurl.auditing.report import (
    CREDIT_LEGEND,
    LEGEND,
    USEFUL,
    CreditMap,
    GradientMap,
    Report,
    figures,
    shade,
)

_COLOURS = {
    "clean": "green",
    "faulty": "red",
    "unchecked": "yellow",
    "fault": "red",
    "note": "cyan",
}
_SHADES = "·░▒▓█"
_BARS = " ▁▂▃▄▅▆▇█"
ROWS, COLUMNS = 16, 64


def render(report: Report) -> RenderableType:
    """Everything is a `Text`, so brackets in a user's words are never read as markup."""
    title = Text.assemble(
        (report.verdict.upper(), f"bold {_COLOURS[report.verdict]}"), f"  {report.target}"
    )
    parts: list[RenderableType] = [title]
    for finding in report.findings:
        parts += ["", *_finding(finding)]
    for reason in report.unchecked:
        parts += ["", Text.assemble(("unchecked", "bold yellow"), f"  {reason}")]
    table = Table.grid(Column(width=20), Column(overflow="fold"))
    for name, value in figures(report):
        table.add_row(name, Text(value))
    parts += ["", table]
    if report.gradient_map is not None:
        parts += ["", *_map(report.gradient_map)]
    if report.credit_map is not None:
        parts += ["", *_credit(report.credit_map)]
    return Group(*parts)


def plain(report: Report) -> str:
    console = Console(
        file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False
    )
    console.print(render(report))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _finding(finding: Finding) -> list[RenderableType]:
    label = f"{finding.severity} {finding.code}", f"bold {_COLOURS[finding.severity]}"
    body = [Text(f"> {finding.source}", "dim")] if finding.source else []
    body.append(Text(finding.message))
    for line in finding.related:
        body.append(Text.assemble(f"{line.role} {_place(line)}  ", (line.source, "dim")))
    if finding.fix:
        body.append(Text.assemble(("Fix: ", "bold"), finding.fix))
    return [Text.assemble(label, f"  {_place(finding)}"), Padding(Group(*body), (0, 0, 0, 2))]


def _place(line: Finding | Line) -> str:
    inside = line.file.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(line.file) if inside else line.file}:{line.line}"


def _credit(found: CreditMap) -> list[Text]:
    names = [f"{name:>6}" for name in found.columns()]
    lines = [Text(CREDIT_LEGEND), Text(" " * 6 + "".join(names))]
    for step, row in enumerate(found.size):
        line = Text(f"{step:>5} ")
        for column, (name, size) in enumerate(zip(names, row, strict=True)):
            text = "?" if size is None else f"{size:.2f}" if size else _SHADES[0]
            line.append(text.rjust(len(name)), ("blue" if column else "red") if size else "dim")
        lines.append(line)
    return lines


def _map(found: GradientMap) -> list[Text]:
    rows = [(step, row) for step, row in zip(found.loss_steps, found.size, strict=True) if any(row)]
    # End a little after the last episode start among the rows, so that it is in the picture.
    starts = [i for i, (step, _) in enumerate(rows) if i and step in found.episode_starts]
    rows = rows[: max(starts[-1] + ROWS // 2, ROWS) if starts else None][-ROWS:]
    if not rows:
        return []
    columns = range(max(rows[-1][0] + 1 - COLUMNS, 0), rows[-1][0] + 1)
    largest = max(map(max, found.size))
    scale = "  ".join(f"{mark} {USEFUL ** (1 - i / 3):.0e}" for i, mark in enumerate(_SHADES[1:]))
    lines = [
        Text(LEGEND),
        Text(f"{scale} of the largest. v: an episode starts. X: gradient crosses it."),
    ]
    lines.append(
        Text(" " * 6 + "".join("v" if s in found.episode_starts else " " for s in columns))
    )
    for step, row in rows:
        line = Text(f"{step:>5} ")
        for source in columns:
            if row[source] and found.crosses(step, source):
                line.append("X", "red")
            elif row[source]:
                line.append(_SHADES[1 + round(shade(row[source], largest) * 3)], "blue")
            else:
                line.append(_SHADES[0] if source <= step else " ", "dim")
        lines.append(line)
    sizes = found.by_distance()
    bars = (_BARS[1 + round(shade(size, max(sizes)) * 7)] for size in sizes[:COLUMNS])
    lines.append(Text(f"Size by distance, 0 to {len(sizes[:COLUMNS]) - 1} steps back (log scale)"))
    return [*lines, Text(" " * 6 + "".join(bars), "blue")]
