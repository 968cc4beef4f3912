"""The files of a run that are not for resuming: settings, versions and changes."""

import json
import logging
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from recurl import algorithms, credentials
from recurl.agents import state
from recurl.agents.base import Agent
from recurl.ops import backend
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.storage import values
from recurl.storage.files import write_atomically, writing
from recurl.version import __version__

logger = logging.getLogger("recurl")


def write_settings(
    run: Path, agent: Agent, plan: Plan, eval_env: str | None, changes: list[dict[str, Any]]
) -> None:
    """A config that starts this run anew, the versions, and any changes. Resuming reads none.

    `eval_env` describes one that is not an id.
    """
    saved = state.describe(agent)
    config: dict[str, Any] = {"env": agent.envs.description.id, "algo": algorithm_name(type(agent))}
    if config["env"] is None and (made := agent.envs.description).fingerprint:
        config[folder.ENV_MADE] = f"{made.name} #{made.fingerprint}"
    config |= vars(plan) | saved["settings"] | saved["own_modules"]
    config["env_kwargs"] = shown(agent.settings.env_kwargs)
    config["eval_env_kwargs"] = shown(plan.eval_env_kwargs)
    if eval_env is not None:
        config["eval_env"] = {"$python": eval_env}
    files: dict[str, Any] = {folder.CONFIG: config, folder.VERSIONS: versions(agent)}
    for file, content in (files | ({folder.CHANGES: changes} if changes else {})).items():
        with writing(run / file):
            write_atomically(run / file, json.dumps(content, indent=2).encode() + b"\n")


def algorithm_name(agent_class: type[Agent]) -> str:
    """As --algo takes it."""
    name = agent_class.__name__.lower()
    if name in algorithms.ALGORITHMS and algorithms.by_name(name) is agent_class:
        return name
    return f"{agent_class.__module__}:{agent_class.__qualname__}"


def shown(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values.shown(value) for name, value in credentials.masked(kwargs).items()}


def versions(agent: Agent) -> dict[str, Any]:
    """What decides whether two runs with the same settings agree to the last bit."""
    return {
        "recurl": __version__,
        "python": platform.python_version(),
        **{package.__name__: str(package.__version__) for package in (torch, gymnasium, np)},
        **backend.description(),
        "platform": f"{sys.platform} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "ranks": agent.ranks.size,
    }


def compare_versions(before: dict[str, Any], agent: Agent) -> None:
    pairs = {name: (str(before.get(name, now)), str(now)) for name, now in versions(agent).items()}
    if changes := [f"{name} {old} -> {now}" for name, (old, now) in pairs.items() if old != now]:
        logger.warning(
            "Since the checkpoint: %s. The run may differ from one that never stopped.",
            ", ".join(changes),
        )
