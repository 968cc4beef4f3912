"""The files of a run that are not for resuming: settings, versions, the best agent."""

import dataclasses
import json
import logging
import math
import platform
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from recurl import algorithms
from recurl.agents import saving
from recurl.agents.base import Agent
from recurl.agents.evaluation import evaluate
from recurl.agents.metrics import Metrics
from recurl.errors import RecurlError
from recurl.ops import backend
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.storage import trees
from recurl.storage.files import write_atomically, writing
from recurl.version import __version__

logger = logging.getLogger("recurl")


def write_settings(run: Path, agent: Agent, plan: Plan, changes: list[dict[str, Any]]) -> None:
    """A config that starts this run anew, the versions, and any changes. Resuming reads none."""
    saved, name = saving.describe(agent), type(agent).__name__.lower()
    is_ours = name in algorithms.NAMES and algorithms.by_name(name) is type(agent)
    config = {"env": saved["env"], "algo": name if is_ours else saved["algorithm"]}
    config |= dataclasses.asdict(plan) | saved["settings"] | saved["own_modules"]
    files: dict[str, Any] = {folder.CONFIG: config, folder.VERSIONS: versions(agent)}
    for file, content in (files | ({folder.CHANGES: changes} if changes else {})).items():
        with writing(run / file):
            write_atomically(run / file, json.dumps(content, indent=2).encode() + b"\n")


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
    now = versions(agent)
    if changes := [f"{k} {before.get(k)} -> {v}" for k, v in now.items() if before.get(k, v) != v]:
        logger.warning(
            "Since the checkpoint: %s. The run may differ from one that never stopped.",
            ", ".join(changes),
        )


def keep_best(run: Path, agent: Agent, episodes: int) -> Metrics:
    """Evaluates `agent`, always on the same episodes, and saves it unless a better one is there.

    The record is kept with that agent, since it may be newer than the checkpoint we came from.
    """
    result, best = evaluate(agent, episodes=episodes), run / folder.BEST / saving.AGENT_FILE
    try:
        record = float(trees.read(best)["evaluation"]["return"])
    except (RecurlError, KeyError):
        record = -math.inf
    if result.mean >= record:
        score = {"return": result.mean, "episodes": episodes}
        trees.write(best, saving.snapshot(agent) | {"evaluation": score})
    success = {} if result.success_rate is None else {"eval_success": result.success_rate}
    return {"eval_return": result.mean, **success}
