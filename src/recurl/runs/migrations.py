"""Brings what earlier versions wrote into today's layout. Nothing else knows the old ones.

Each function takes a file's content of any version, and goes by what it finds there. A setting that
an older file lacks declares its value itself, as `when_absent`.
"""

from pathlib import Path
from typing import Any

import numpy as np

from recurl import credentials
from recurl.runs import folder, sheets
from recurl.runs.config import read_config
from recurl.settings import Settings
from recurl.settings.fields import describe, when_absent
from recurl.settings.on_policy import LENGTHS

Tree = dict[str, Any]

_RENAMED_GENERATORS = {"_predict_rng": "predict_rng"}
_DROPPED_VALUES = ("_networks_made", "_has_played", "_span", "_lead_in")


def agent(saved: Tree) -> Tree:
    """Of agent.json."""
    unknown = dict.fromkeys(("sequence_length", "after_checkpoints", "evaluated_on"))
    saved = unknown | {"other_weights": {}} | saved
    if isinstance(pace := saved["parts"].get("pace"), dict):
        pace.setdefault("uncounted_steps", 0)
    for part in saved["parts"].values():
        groups = part.get("groups", part.get("param_groups")) if isinstance(part, dict) else None
        for group in groups if isinstance(groups, list) else ():
            if isinstance(group, dict) and "initial_lr" in group:  # or the rate would look edited
                group.setdefault("scheduled_lr", group["lr"])
    return saved


def was_saved_after(saved: Tree, checkpoint: Path) -> bool:
    """Of an agent in a run's folder. Where its file does not say, the longer training counts."""
    if saved["after_checkpoints"] is None:
        return saved["steps"] >= folder.steps_of(checkpoint)
    return checkpoint.name in saved["after_checkpoints"]


def training(saved: Tree) -> Tree:
    """Of training.json."""
    return saved | {
        "env_made": saved.get("env_made"),
        "eval_origin": saved.get("eval_origin", {}),
        "changes": credentials.masked(saved.get("changes", [])),
        "ranks": list(map(_process, saved["ranks"])),
    }


def study(definition: Tree) -> Tree:
    """Of study.json. A checksum that is a number cannot be compared with today's."""
    made = definition.get(folder.ENV_MADE)
    made = made if isinstance(made, list) else None
    return {folder.PINNED: None} | definition | {folder.ENV_MADE: made}


def config(written: Tree, settings_class: type[Settings]) -> Tree:
    """Of a run's config.json or a study's best.json, with the settings that came after it."""
    is_older = written.get("space_rules") in (None, 1, 2)
    return when_absent(settings_class) | written if is_older else written


def pinned(path: Path, defaults: Tree, settings_class: type[Settings]) -> Tree:
    """The settings that an older study's trainings took by default, as its reruns tell them.

    `defaults` are those of what it searches. Without a rerun there is none to be compared with.
    """
    written = sorted((path / folder.STUDY_RUNS).glob(f"*/seed-*/{folder.CONFIG}"))
    found = config(read_config(written[0]) if written else {"space_rules": 2}, settings_class)
    apart = {"seed", "device", "workers", "env_kwargs", "encoder"}
    apart |= {"monte_carlo_weight"} if "gae_lambda" in defaults else set()  # these gave way
    apart |= {"rollout_growth"} if LENGTHS & defaults.keys() else set()
    names = describe(settings_class).keys() - apart
    return {name: value for name, value in found.items() if name in names} | defaults


def metrics(run: Path) -> list[dict[str, float]]:
    """The rows of a run that kept them only in its CSV, which a spreadsheet may have saved."""
    for path in run / "metrics.new.csv", run / folder.METRICS_CSV:  # the first, if that was held
        if path.exists():
            return sorted(sheets.rows_in(path), key=lambda row: row["steps"])
    return []


def _process(saved: Tree) -> Tree:
    lengths = {name: saved["values"].get(f"_{name}") or 0 for name in ("span", "lead_in")}
    return saved | {
        "parts": {"rollout_lengths": lengths} | saved["parts"],
        "collector": saved["collector"] and _collector(saved["collector"]),
        "values": {k: v for k, v in saved["values"].items() if k not in _DROPPED_VALUES},
        "generators": {_RENAMED_GENERATORS.get(k, k): v for k, v in saved["generators"].items()},
    }


def _collector(saved: Tree) -> Tree:
    """A team's running return and length were kept for each agent, and are now the env's."""
    envs, position = saved.get("envs"), saved.get("position")
    if envs and "latest" in envs:
        saved = saved | {"envs": {"held": {}} | envs}
    if not (
        envs and position and "latest" in envs and len(position["reward"]) != len(envs["ended"])
    ):
        return saved
    totals = np.where(np.array(envs["ended"])[:, None], 0, envs["latest"]["obs['totals']"])
    return saved | {"position": position | {"reward": totals[:, 0], "length": totals[:, 1]}}
