"""Reads runs, and groups those that differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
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
OF_THE_TASK = (
    *("env", folder.ENV_MADE, "env_kwargs", "trial_episodes"),
    *("eval_env", "eval_env_kwargs"),
)
"""The keys of a config that decide what a return means."""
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

    @cached_property
    def identity(self) -> dict[str, Any]:
        return _identity(self.records[0])


def read_groups(paths: Iterable[Path]) -> list[Group]:
    """A path is a run, or a folder of seeds. Labels name the algorithm and what else differs."""
    runs = {run.resolve(): run for path in paths for run in folder.runs_in(path)}
    alike = defaultdict(list)
    for record in map(read_record, runs.values()):
        alike[json.dumps(_identity(record), sort_keys=True)].append(record)
    groups = [Group("", records) for records in alike.values()]
    return [Group(_label(group, groups), group.records) for group in groups]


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


def differences(
    group: Group, rivals: Sequence[Group], counts: Callable[[str], bool] = lambda key: True
) -> list[str]:
    """In words, the settings in which it differs from one of its `rivals`."""
    own = group.identity
    keys = [k for k in own if counts(k) and any(r.identity.get(k) != own[k] for r in rivals)]
    return [
        f"env of {group.records[0].path}" if key == folder.ENV_MADE else f"{key}={shown(own[key])}"
        for key in keys
    ]


def _label(group: Group, everyone: list[Group]) -> str:
    algo = group.identity.get("algo")
    rivals = [g for g in everyone if (g.env, g.identity.get("algo")) == (group.env, algo)]
    return ", ".join([shown(algo), *differences(group, rivals)])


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
