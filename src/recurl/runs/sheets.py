"""Reads a table of metrics, as recurl wrote it or as a spreadsheet has saved it again."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"


class Sheet(NamedTuple):
    rows: list[dict[str, float]]  # each has "steps"; empty cells and text are left out
    unread: int  # lines that have no step count, and cells of text among numbers


def parse(data: bytes) -> Sheet:
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    lines = text.replace("\0", "").split("\n")
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = [_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if "steps" in names:
                table = list(
                    csv.reader((f"{x}\n" for x in lines[start + 1 :]), delimiter=delimiter)
                )
                if lines[-1] and table and len(table[-1]) < len(names):  # cut short by a kill
                    table.pop()
                return _numbers(names, table, delimiter)
    return Sheet([], sum(map(bool, lines)))


def _name(cell: str) -> str:
    name = cell.strip(" \N{NO-BREAK SPACE}").removeprefix("'")
    return name.lower() if name.lower() in ("steps", "seconds", "episodes", "return") else name


def _numbers(names: list[str], table: list[list[str]], delimiter: str) -> Sheet:
    has_commas = _has_decimal_commas((cell for line in table for cell in line), delimiter)
    rows, unread = [], 0
    texts: list[str] = []  # the column of each cell that is no number
    for line in table:
        cells = {name: cell for name, cell in zip(names, line, strict=False) if cell.strip()}
        read = {name: _number(cell, has_commas) for name, cell in cells.items() if name}
        row = {name: number for name, number in read.items() if number is not None}
        if math.isfinite(row.get("steps", math.nan)) and not "".join(line[len(names) :]).strip():
            rows.append(row)
            texts += read.keys() - row.keys()
        else:
            unread += bool(cells)
    metrics = {name for row in rows for name in row}  # other columns are someone's notes
    return Sheet(rows, unread + sum(name in metrics for name in texts))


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
