"""Makes a run's agent and envs again, as they were when it stopped."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from recurl.agents import origin, saving
from recurl.agents.base import Agent
from recurl.envs.maker import EnvLike, trusted
from recurl.errors import RecurlError
from recurl.runs import best, checkpoints, loading, records
from recurl.settings import Settings, changes
from recurl.settings.fields import Rule, convert, fixed_with
from recurl.storage import trees, values


def agent_of(
    saved: dict[str, Any], env: EnvLike | None, given: dict[str, Any], modules: dict[str, Any]
) -> tuple[Agent, list[dict[str, Any]]]:
    """The agent with the `given` settings, and a record of each of those that differs."""
    env = loading.saved_env(saved, given) if env is None else env
    agent = loading.from_snapshot(saved, env, given, **modules)
    source, kwargs = origin.of_saved(saved)
    if source.id and not isinstance(env, str):  # it stands in; the run keeps its id
        passed = convert("env_kwargs", given.get("env_kwargs", {}), dict, Rule())
        agent.envs.description = source.supplied(passed)
        vars(agent)["settings"] = dataclasses.replace(agent.settings, env_kwargs=kwargs | passed)
    before = saved["settings"] | {"env_kwargs": kwargs}
    old = dataclasses.replace(agent.settings, **{k: v for k, v in before.items() if k in given})
    fixed = {"seed", "trial_episodes", *fixed_with(type(old), "replay")}
    changes.check(old, agent.settings, fixed, "in a run")
    then, now = (vars(s) | {"env_kwargs": _comparable(s, source)} for s in (old, agent.settings))
    return agent, [
        {"steps": agent.steps, "setting": name, "from": then[name], "to": now[name]}
        for name in given
        if name in now and not callable(now[name]) and then[name] != now[name]
    ]


def _comparable(settings: Settings, source: origin.Origin) -> dict[str, Any]:
    """The `env_kwargs`; giving again one that was not saved changes nothing."""
    return records.shown({k: v for k, v in settings.env_kwargs.items() if k not in source.lacking})


def require_eval_env(source: origin.Origin, planned: dict[str, Any]) -> None:
    """An error unless the env that a run evaluated on can be made again, or another is named."""
    if "eval_env" not in planned and source.function:
        raise RecurlError(
            f"This run evaluates on an env that was made in Python ({source.function}). Pass "
            "eval_env again; eval_env=None (--eval-env none) takes the env that it trains on."
        )
    if "eval_env" not in planned and source.id:
        trusted(source.id)
    given = convert("eval_env_kwargs", planned.get("eval_env_kwargs", {}), dict, Rule())
    is_replaced = {"eval_env", "eval_env_kwargs"} <= planned.keys()
    if not is_replaced and (lacking := source.supplied(given).lacking):
        raise RecurlError(
            f"The eval_env_kwargs {', '.join(lacking)} are not saved, as no credential or Python "
            "object is. Give them again."
        )


def with_saved_arguments(config: dict[str, Any], run: Path) -> dict[str, Any]:
    """A run's config, with the envs' arguments that it only describes as the run has saved them.

    JSON would also turn a tuple into a list. What has been edited stays as it is.
    """
    config = dict(config)
    with contextlib.suppress(trees.DamagedFile), trees.well_formed(run):
        found = {"env_kwargs": origin.of_saved(_newest(run, saving.AGENT_FILE))[1]}
        if config.get("eval_env_kwargs"):
            plan, _ = best.plan_from_tree(_newest(run, checkpoints.TRAINING_FILE))
            found["eval_env_kwargs"] = plan.eval_env_kwargs
        for key, kwargs in found.items():
            if isinstance(written := config.get(key), dict):
                config[key] = written | {
                    name: value
                    for name, value in kwargs.items()
                    if name in written and written[name] == values.shown(value)
                }
    return config


def _newest(run: Path, file: str) -> dict[str, Any]:
    return loading.read_checkpoint(run, file)[1][0]
