"""Reads a table of metrics, as recurl wrote it or as a spreadsheet has saved it again."""

import contextlib
import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

_DELIMITERS = ",;\t|"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"


def rows_in(path: Path) -> list[dict[str, float]]:
    """Each has "steps". Empty cells, text and a line that is cut short are left out."""
    data = path.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace", "").read()
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            lines = csv.reader(io.StringIO(text.replace("\0", ""), ""), delimiter=delimiter)
            if names := next((n for line in lines if "steps" in (n := [*map(_name, line)])), None):
                table = list(lines)
                is_cut = table and len(table[-1]) < len(names) and text[-1] not in "\r\n"
                return _numbers(names, table[:-1] if is_cut else table, delimiter)
    return []


def _name(cell: str) -> str:
    name = cell.strip(" \N{NO-BREAK SPACE}").removeprefix("'")
    return name.lower() if name.lower() in ("steps", "seconds", "episodes", "return") else name


def _numbers(names: list[str], table: list[list[str]], delimiter: str) -> list[dict[str, float]]:
    has_commas = _has_decimal_commas((cell for line in table for cell in line), delimiter)
    rows = []
    for line in table:
        read = {name: _number(cell, has_commas) for name, cell in zip(names, line, strict=False)}
        row = {name: number for name, number in read.items() if name and number is not None}
        if math.isfinite(row.get("steps", math.nan)) and not "".join(line[len(names) :]).strip():
            rows.append(row)
    return rows


def _has_decimal_commas(cells: Iterator[str], delimiter: str) -> bool:
    """The first number that can be read in only one way decides: 0,5 or 1.234,5, but not 1,234."""
    for cell in cells:
        found = re.fullmatch(r"\s*[-+]?[\d.,' \xa0\u202f]*([.,])\d+(?:[eE][-+]?\d+)?\s*%?", cell)
        if found and not re.fullmatch(_GROUPED % re.escape(found[1]), cell.strip()):
            return found[1] == ","
    return delimiter == ";"


def _number(cell: str, has_commas: bool) -> float | None:
    if has_commas:
        cell = cell.translate({ord(","): ".", ord("."): ","})
    try:
        return float(cell)
    except ValueError:
        cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    cell = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)  # as accountants write negatives
    if grouped := re.match(_GROUPED % "[,' \xa0\u202f\u2019]" + r"(?!\d)", cell):
        cell = re.sub(r"[^-\d]", "", grouped[0]) + cell[grouped.end() :]
    try:
        return float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return None
