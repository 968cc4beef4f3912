"""The report's tables. Every cell passes through `escape`."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from recurl.reporting.groups import Group, Record, shown
from recurl.runs.plan import Plan
from recurl.settings import BY_ALGORITHM

_NONE = "\N{EN DASH}"


def overview(groups: Sequence[Group]) -> str:
    """A row for each run. Columns in which no run has a value are left out."""
    head = ["Run", "Env", "Agent", "Seed", "Steps", "Last return", "Best evaluation"]
    head += ["Seconds", "Steps/s"]
    rows = [_row(group, record) for group in groups for record in group.records]
    used = [i for i in range(len(head)) if any(row[i] != _NONE for row in rows)]
    return table([head[i] for i in used], [[row[i] for i in used] for row in rows], "overview")


def settings(groups: Sequence[Group]) -> str:
    """A column for each group, with what is not at its default. The rest is folded away."""
    runs = [[record.config for record in group.records] for group in groups]
    configs = [config for group in runs for config in group]
    defaults = {id(config): _defaults(config) for config in configs}
    keys = dict.fromkeys(key for config in configs for key in config)
    chosen = [
        key
        for key in keys
        if any(key in c and c[key] != defaults[id(c)].get(key, None) for c in configs)
    ]
    head = ["Setting", *(group.label for group in groups)] if groups[1:] else ["Setting", "Value"]
    versions = [[record.versions for record in group.records] for group in groups]
    folded = {
        "At their defaults": _rows([key for key in keys if key not in chosen], runs),
        "Versions": _rows(dict.fromkeys(k for vs in versions for v in vs for k in v), versions),
    }
    return table(head, _rows(chosen, runs)) + "".join(
        f"<details><summary>{title}</summary>{table(head, rows)}</details>"
        for title, rows in folded.items()
    )


def _row(group: Group, record: Record) -> list[str]:
    steps, seconds = record.last("steps") or 0, record.last("seconds")
    best = record.last("best_eval_return")  # on the present env, if that has changed
    if best is None and "eval_return" in record.series:
        best = record.series["eval_return"][1].max()
    first = record.series["steps"][1][0] if "steps" in record.series else 0
    speed = None
    if seconds and (spent := seconds - record.series["seconds"][1][0]) > 0:
        speed = round((steps - first) / spent)  # a loaded agent brings steps with it
    numbers = steps, record.last("return"), best, seconds, speed
    names = str(record.path), group.env, group.label, shown(record.config.get("seed"))
    return [*names, *map(_number, numbers)]


def _number(number: float | None) -> str:
    if number is None:
        return _NONE
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def _defaults(config: dict[str, Any]) -> dict[str, Any]:
    """As a config file has them. Of a user's algorithm, those that all built-in ones share."""
    own = BY_ALGORITHM.get(str(config.get("algo")))
    first, *others = (dataclasses.asdict(c()) for c in ([own] if own else BY_ALGORITHM.values()))
    shared = {k: v for k, v in first.items() if all(other.get(k, v) == v for other in others)}
    return json.loads(json.dumps(shared | dataclasses.asdict(Plan())))


def _rows(keys: Iterable[str], groups: list[list[dict[str, Any]]]) -> list[list[str]]:
    def cell(key: str, runs: list[dict[str, Any]]) -> str:
        return ", ".join(dict.fromkeys(shown(run[key]) for run in runs if key in run))

    return [[key, *(cell(key, runs) for runs in groups)] for key in keys]


def table(head: list[str], rows: list[list[str]], css_class: str = "") -> str:
    lines = ["<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in head) + "</tr>"]
    lines += ["<tr>" + "".join(f"<td>{escape(c)}</td>" for c in row) + "</tr>" for row in rows]
    return f'<div class="scroll {css_class}"><table>{"".join(lines)}</table></div>'
