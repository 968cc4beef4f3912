"""`recurl.tune`."""

import contextlib
import dataclasses
import difflib
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from torch import nn

from recurl import algorithms
from recurl.agents.base import Agent
from recurl.envs.factory import is_recipe, resolved
from recurl.envs.registry import import_module
from recurl.envs.workers.waiting import cores
from recurl.errors import RecurlError, optional, unknown
from recurl.pools.base import Pool, pickled
from recurl.pools.cluster import RayPool
from recurl.pools.local import LocalPool
from recurl.pools.shipping import Shipment
from recurl.runs import folder, records
from recurl.runs.loading import find_class
from recurl.runs.plan import Plan, without_eval_env
from recurl.settings.fields import convert, describe, fixed_with
from recurl.settings.presets import family, preset
from recurl.settings.roles import ActorSettings
from recurl.tuning import opening, wording
from recurl.tuning.plan import StudyPlan
from recurl.tuning.search import Search
from recurl.tuning.space import Space, default_space, read_space
from recurl.tuning.study import Study, Trial
from recurl.tuning.training import Recipe

logger = logging.getLogger("recurl")


@dataclasses.dataclass(frozen=True)
class Tuned:
    """What a study has found. `print` it for a summary."""

    settings: dict[str, Any]  # the winner's, with those that were fixed: keywords for an agent
    score: float  # the winner's mean return in evaluation, on fresh seeds
    default_score: float | None  # that of the defaults, on the same seeds; None if they failed
    runs: list[Path]  # the winner's, which `recurl.load` opens
    trials: list[Trial] = dataclasses.field(repr=False)
    summary: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.summary


def tune(
    env: str | Callable[..., Any],
    out: str | os.PathLike[str],
    *,
    algo: str | type[Agent] = "ppo",
    space: Mapping[str, Any] | None = None,
    ray: str | None = None,
    allow_import: Sequence[str] = (),
    verbose: bool = True,
    **keywords: Any,
) -> Tuned:
    """Searches settings for `env`, an id or a function, and records the study in the folder `out`.

    The keywords are `trials`, `steps`, `jobs`, `prune`, `finalists`, `reruns`, `eval_episodes`,
    `eval_env`, `eval_env_kwargs` and `same_env`, and any settings of the agent, which stay fixed.
    `seed` makes the study repeatable.

    `space` replaces the algorithm's search space, `ray` is the address of a cluster, and workers
    import the modules `allow_import`. The same call resumes a study.
    """
    optional("optuna", "tune")
    path, agent_class = Path(out).expanduser(), _agent_class(algo)
    if not folder.is_study(path):
        folder.require_free(path)
    planned = {key: keywords.pop(key) for key in vars(StudyPlan()) if key in keywords}
    planned, eval_env = without_eval_env(planned)
    env = resolved(env)
    planned.setdefault("steps", preset(env, family(agent_class)).steps)
    plan = StudyPlan(**planned)
    recipe = _recipe(agent_class, env, keywords, plan, eval_env, allow_import)
    space = opening.older_space(path) if space is None else space
    searched = None if space is None else read_space(space, agent_class.settings_class)
    recipe, searched, defaults, env_made, opens_once = _tried(recipe, searched, bool(ray))
    jobs = plan.jobs or (1 if opens_once and not ray else None)

    definition = opening.definition_of(
        env,
        records.algorithm_name(agent_class),
        vars(plan) | {"eval_env": plan.eval_env if eval_env is None else eval_env},
        recipe.settings,
        searched,
    ) | {folder.ENV_MADE: env_made}
    pickled((recipe, searched))

    def say(text: str) -> None:
        if verbose:
            print(text, file=sys.stderr, flush=True)

    with (
        contextlib.closing(_pool(recipe, jobs, ray, searched)) as pool,
        opening.opened(path, definition, agent_class.settings_class) as study,
    ):
        say(wording.of_start(study, pool.size))
        search = Search(study, recipe, searched, defaults, say)
        winner = search.run(pool)
    fixed = {name: value for name, value in recipe.settings.items() if name != "seed"}
    return _result(study, winner, fixed | search.keywords(winner))


def _agent_class(algo: Any) -> type[Agent]:
    if isinstance(algo, type) and issubclass(algo, Agent):
        return algo
    if isinstance(algo, str) and ":" in algo:
        return find_class(algo)
    if str(algo).lower() not in algorithms.ONLINE:
        raise unknown("algorithm", algo, algorithms.ONLINE)
    return algorithms.by_name(algo)


def _recipe(
    agent_class: type[Agent],
    env: Any,
    settings: dict[str, Any],
    plan: StudyPlan,
    eval_env: Any,
    modules: Sequence[str],
) -> Recipe:
    if not is_recipe(env):
        raise RecurlError(
            "Each trial makes envs of its own, so tune takes an env's id, or a function that "
            f"makes one. It got {type(env).__name__}."
        )
    ids = [each.rpartition(":") for each in (env, plan.eval_env) if isinstance(each, str)]
    modules = [modules] if isinstance(modules, str) else modules
    modules = tuple(dict.fromkeys([*modules, *(module for module, _, _ in ids if module)]))
    for module in modules:
        import_module(module)
    specs = tuple(gym.registry[name] for module, _, name in ids if name in gym.registry)
    shared = {key: value for key, value in vars(plan).items() if key in vars(Plan())}
    return Recipe(agent_class, env, settings, Plan(**shared), eval_env, modules, specs)


class _Tried(NamedTuple):
    recipe: Recipe  # with converted settings
    space: Space  # without what is fixed
    defaults: dict[str, Any]  # of what is searched
    env_made: list[str | None]  # the fingerprints of the envs to train and to score on
    opens_once: bool  # no second env can be open, as with some simulators


def _tried(recipe: Recipe, space: Space | None, is_remote: bool) -> _Tried:
    """Makes one agent here, so that bad input is refused before a study exists."""
    given = recipe.settings
    known = describe(recipe.agent_class.settings_class)
    for name in given.keys() - known.keys():
        if difflib.get_close_matches(name, vars(StudyPlan()), cutoff=0.75):
            raise unknown("keyword", name, vars(StudyPlan()))
    here = {"seed": 0, "workers": 0} | ({"device": "cpu"} if is_remote else {})
    with recipe.with_evaluator(here) as (agent, evaluator):
        evaluator.check()
        opens_once = agent.envs.were_stepped_elsewhere()  # evaluation had to borrow training's
        fixed = {*given, *_decided(agent), *(["num_envs"] * opens_once)}
    if space is None:
        space = default_space(agent.settings, recipe.plan.steps, fixed)
    elif both := sorted(space.keys() & given.keys()):
        logger.warning("Given, and so not searched although in the space: %s.", ", ".join(both))
        space = {name: dimension for name, dimension in space.items() if name not in given}
    if not space:
        raise RecurlError(
            "Nothing is left to search: settings that are given stay fixed. Leave some out."
        )
    settings = given | {
        name: convert(name, given[name], *known[name]) for name in given.keys() & known
    }
    defaults = {name: getattr(agent.settings, name) for name in space}
    made = [agent.envs.description.fingerprint, evaluator.fingerprint]
    return _Tried(dataclasses.replace(recipe, settings=settings), space, defaults, made, opens_once)


def _decided(agent: Agent) -> set[str]:
    """The settings that the user's env and modules leave no choice in."""
    names = {"num_envs"} if agent.envs.maker and agent.envs.maker.size else set()
    if isinstance(agent.settings.core, nn.Module):
        names |= {"hidden_size", "prev_action"}
    if isinstance(agent.settings, ActorSettings) and agent.settings.warm_start:
        names |= fixed_with(type(agent.settings), "weights")
    return names


def _pool(recipe: Recipe, jobs: int | None, ray: str | None, space: Space) -> Pool:
    if ray:
        labels = [spec.entry_point for spec in recipe.specs]
        for name in "core", "critic_core":
            labels += [recipe.settings.get(name), *space.get(name, ())]
        named = [each.partition(":")[0] for each in labels if isinstance(each, str) and ":" in each]
        modules = [*recipe.modules, *named]
        shipment = Shipment.of([recipe.arguments, space], modules, (recipe, space))
        return RayPool(ray, jobs, shipment, recipe.settings.get("device", "cpu"))
    workers = recipe.settings.get("workers")
    each = workers if isinstance(workers, int) and workers else 1
    return LocalPool(jobs or max(1, cores() // each), may_fork=True)


def _result(study: Study, winner: Trial, settings: dict[str, Any]) -> Tuned:
    seeds = [seed for seed in study.rerun_seeds if winner.reruns[str(seed)] is not None]
    score = study.fresh_score(winner)
    assert score is not None
    summary = f"{wording.of_result(study)}\nSettings: {wording.of_settings(winner)}"
    runs = [study.run_of(winner, seed) for seed in seeds]
    return Tuned(settings, score, study.fresh_score(study.trials[0]), runs, study.trials, summary)
