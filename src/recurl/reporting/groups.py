"""Reads runs, and groups those that differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from recurl import credentials
from recurl.runs import folder
from recurl.runs.config import read_config
from recurl.runs.logs import read_metrics
from recurl.runs.plan import Plan
from recurl.settings.fields import describe

SPEED = "steps_per_second"
_SPEED_POINTS = 50

Series = tuple[ndarray, ndarray]  # steps, rising, and a finite value at each


@dataclass(frozen=True)
class Record:
    """What one run's folder says."""

    path: Path
    config: dict[str, Any]
    versions: dict[str, Any]
    series: dict[str, Series]

    def last(self, metric: str) -> float | None:
        return float(self.series[metric][1][-1]) if metric in self.series else None


@dataclass(frozen=True)
class Group:
    label: str
    records: list[Record]

    @property
    def env(self) -> str:
        return _env_name(self.records[0].config)


def read_groups(paths: Iterable[Path]) -> list[Group]:
    """A path is a run, or a folder of seeds. Labels name the algorithm and what else differs."""
    runs = {run.resolve(): run for path in paths for run in folder.runs_in(path)}
    alike = defaultdict(list)
    for record in map(read_record, runs.values()):
        alike[json.dumps(_identity(record), sort_keys=True)].append(record)
    firsts = [records[0] for records in alike.values()]
    return [Group(_label(records[0], firsts), records) for records in alike.values()]


def shown(value: Any) -> str:
    if isinstance(value, dict) and value:
        if "$python" in value:
            return shown(value["$python"])
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _env_name(config: dict[str, Any]) -> str:
    made = str(config.get(folder.ENV_MADE) or "An env made in Python")
    return str(config.get("env") or made.rpartition(" #")[0] or made)


def _identity(record: Record) -> dict[str, Any]:
    """What the seeds of one experiment share. A run that says nothing of its env stands alone."""
    config: dict[str, Any] = {"eval_env": None, "eval_env_kwargs": {}} | record.config
    if not (config.get("env") or config.get(folder.ENV_MADE)):
        config[folder.ENV_MADE] = str(record.path)
    return {key: value for key, value in config.items() if key not in _INCIDENTAL}


_INCIDENTAL = {"seed", "workers", *describe(Plan)} - {"eval_env", "eval_env_kwargs"}


def _label(record: Record, everyone: list[Record]) -> str:
    own, kind = _identity(record), (_env_name(record.config), record.config.get("algo"))
    rivals = [_identity(r) for r in everyone if (_env_name(r.config), r.config.get("algo")) == kind]
    keys = [key for key in own if any(rival.get(key) != own[key] for rival in rivals)]
    words = [
        f"env of {record.path.name}" if key == folder.ENV_MADE else f"{key}={shown(own[key])}"
        for key in keys
    ]
    return ", ".join([shown(own.get("algo")), *words])


def read_record(run: Path) -> Record:
    columns = defaultdict(list)
    for row in read_metrics(run):
        for name, value in row.items():
            columns[name].append((row["steps"], value))
    series = {}
    for name, pairs in columns.items():
        steps, values = np.array(sorted(pairs)).T
        if (finite := np.isfinite(values)).any():
            series[name] = steps[finite], values[finite]
    if "seconds" in series:
        series |= _speed(*series["seconds"])
    config, versions = (read_config(run / name) for name in (folder.CONFIG, folder.VERSIONS))
    return Record(run, credentials.masked(config), versions, series)  # an older run may hold one


def _speed(steps: ndarray, seconds: ndarray) -> dict[str, Series]:
    """Over stretches of updates, since a single one may be too short to time."""
    marks = np.unique(np.linspace(0, len(steps) - 1, _SPEED_POINTS).astype(int))
    made, spent = (np.diff(values[marks], prepend=0) for values in (steps, seconds))
    timed = spent > 0
    return {SPEED: (steps[marks][timed], made[timed] / spent[timed])} if timed.any() else {}
