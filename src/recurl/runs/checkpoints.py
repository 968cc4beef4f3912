"""Reads saved agents and checkpoints, in today's layout whichever version wrote them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recurl.agents.env_description import EnvDescription
from recurl.agents.state import AGENT_FILE, Tree
from recurl.errors import RecurlError
from recurl.runs import folder, migrations
from recurl.runs.plan import Plan
from recurl.storage import trees, values

logger = logging.getLogger("recurl")

TRAINING_FILE = "training.json"

_MIGRATIONS = {AGENT_FILE: migrations.agent, TRAINING_FILE: migrations.training}
_SETTLED_ON_LOADING = (
    *("device", "env_kwargs", "num_envs"),
    *("rollout_length", "bptt_length", "workers"),
)


def read(file: Path) -> Tree:
    """An agent.json or a training.json."""
    with trees.well_formed(file):
        return _MIGRATIONS[file.name](trees.read(file))


def read_newest(run: Path, *files: str) -> tuple[Path, list[Tree]]:
    """The newest checkpoint in which these `files` are whole, and their content."""
    found, failures = folder.checkpoints(run), []
    for checkpoint in found:
        try:
            content = [read(checkpoint / name) for name in files]
        except trees.DamagedFile as error:
            if folder.checkpoints(run) != found:  # the run is live, and has moved on
                return read_newest(run, *files)
            failures.append(error)
            continue
        for failure in failures:
            logger.warning("%s Falling back to %s.", failure.cause, checkpoint)
        return checkpoint, content
    raise failures[0] if failures else folder.missing(run, "saved agent or run")


def read_agent(path: Path, best: bool) -> Tree:
    """Of a saved agent or a run. Of an agent that was saved into a run, whichever came last."""
    found = folder.checkpoints(path)
    if best and (path / folder.BEST / AGENT_FILE).exists():
        return read(path / folder.BEST / AGENT_FILE)
    if best and (found or (path / AGENT_FILE).exists()):
        raise RecurlError(f"{path} holds no best agent: only a run with --eval-every keeps one.")
    if (path / AGENT_FILE).exists():
        saved = read(path / AGENT_FILE)
        with trees.well_formed(path):
            if not found or migrations.was_saved_after(saved, found[0]):
                _warn_of_another_agent(path, saved, found[:1])
                return saved
    return read_newest(path, AGENT_FILE)[1][0]


def agents_in(path: Path) -> list[Path]:
    """What there is to `load`: `path` itself, or each run in a folder of seeds or of runs."""
    if not (path / AGENT_FILE).exists():
        with contextlib.suppress(RecurlError):  # `load` will say what is missing
            return folder.runs_in(path)
    return [path]


def plan_to_tree(plan: Plan, env: Any) -> Tree:
    """The keys of a checkpoint that hold the plan, and say what its `env` was, if not an id."""
    function = None if env is None else EnvDescription.of(env).function or type(env).__name__
    plain, record = EnvDescription(plan.eval_env, function, plan.eval_env_kwargs).to_tree()
    return {"plan": vars(plan) | {"eval_env_kwargs": plain}, "eval_origin": record}


def plan_from_tree(training: Tree) -> tuple[Plan, EnvDescription]:
    plan = Plan(**training["plan"])
    source = EnvDescription.from_tree(plan.eval_env_kwargs, training["eval_origin"])
    return dataclasses.replace(plan, eval_env_kwargs=dict(source.kwargs)), source


def with_saved_arguments(config: dict[str, Any], run: Path) -> dict[str, Any]:
    """A run's config, with the envs' arguments that it only describes as the run has saved them.

    JSON would also turn a tuple into a list. What has been edited stays as it is.
    """
    config = dict(config)
    with contextlib.suppress(trees.DamagedFile), trees.well_formed(run):
        found = {"env_kwargs": EnvDescription.of_saved(read_newest(run, AGENT_FILE)[1][0]).kwargs}
        if config.get("eval_env_kwargs"):
            plan, _ = plan_from_tree(read_newest(run, TRAINING_FILE)[1][0])
            found["eval_env_kwargs"] = plan.eval_env_kwargs
        for key, kwargs in found.items():
            if isinstance(written := config.get(key), dict):
                config[key] = written | {
                    name: value
                    for name, value in kwargs.items()
                    if name in written and written[name] == values.shown(value)
                }
    return config


def _warn_of_another_agent(run: Path, saved: Tree, checkpoints: list[Path]) -> None:
    """An agent that was saved into a run's folder need not be that run's."""

    def identity(agent: Tree, settings: Iterable[str]) -> object:
        name = agent["algorithm"].rpartition(":")[2]  # its module may be __main__ one time only
        fixed = [agent["settings"].get(key) for key in settings if key not in _SETTLED_ON_LOADING]
        return name, fixed, agent["spaces"]

    for checkpoint in checkpoints:
        with contextlib.suppress(trees.DamagedFile):
            own = read(checkpoint / AGENT_FILE)
            if identity(own, own["settings"]) != identity(saved, own["settings"]):
                message = "Opening the agent that was saved into %s. The run's own is in %s."
                logger.warning(message, run, checkpoint)
