"""A worker's jobs: a trial, and a finalist's run on a fresh seed."""

import contextlib
import dataclasses
import functools
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from recurl import credentials
from recurl.agents.base import Agent
from recurl.envs.registry import import_module
from recurl.errors import RecurlError
from recurl.pools.base import Report
from recurl.runs import folder
from recurl.runs.evaluator import Evaluator
from recurl.runs.plan import Plan
from recurl.runs.run import Run
from recurl.tuning.sampling import STAGES

logger = logging.getLogger("recurl")

_SECONDS_BETWEEN_REPORTS = 1.0


class Outcome(NamedTuple):
    scores: list[float]
    seconds: float


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What all trainings of a study share. It travels to the workers."""

    agent_class: type[Agent]
    env: str | Callable[..., Any]
    settings: dict[str, Any]
    plan: Plan
    eval_env: Any  # if it is not an id, which the plan would hold
    modules: tuple[str, ...] = ()  # to import first
    specs: tuple[Any, ...] = ()  # of ids that a script has registered

    @property
    def arguments(self) -> list[Any]:
        """All that the envs are made with."""
        partials = [env for env in (self.env, self.eval_env) if isinstance(env, functools.partial)]
        bound = [(partial.args, partial.keywords) for partial in partials]
        return [self.settings, self.plan.eval_env_kwargs, bound, [s.kwargs for s in self.specs]]

    def agent(self, settings: dict[str, Any]) -> Agent:
        for module in self.modules:
            import_module(module)
        for spec in self.specs:
            gym.registry.setdefault(spec.id, spec)
        return self.agent_class(self.env, **self.settings | settings)

    @contextlib.contextmanager
    def with_evaluator(self, settings: dict[str, Any]) -> Iterator[tuple[Agent, Evaluator]]:
        with (
            credentials.kept_out_of_errors(self.arguments, settings),
            contextlib.closing(self.agent(settings)) as agent,
            contextlib.closing(Evaluator(Path(), agent, self.plan, self.eval_env)) as evaluator,
        ):
            yield agent, evaluator

    def trial(
        self, settings: dict[str, Any], bars: list[float], warns: bool, _: None, report: Report
    ) -> Outcome:
        """Trains to the end, or to the first evaluation by which it has not reached that bar."""
        logger.setLevel(logging.WARNING if warns else logging.CRITICAL)
        began, scores, steps = time.monotonic(), list[float](), self.plan.steps
        with self.with_evaluator(settings) as (agent, evaluator):
            for _share in _reported(agent, agent.updates(steps), steps, report):
                if due := min(STAGES, agent.steps * STAGES // steps) - len(scores):
                    scores += [_score(evaluator)] * due
                    if len(scores) <= len(bars) and max(scores) < bars[len(scores) - 1]:
                        break
        return Outcome(scores, time.monotonic() - began)

    def rerun(self, settings: dict[str, Any], path: Path, report: Report) -> float:
        """Trains an ordinary run, and scores its last agent on episodes that no trial has seen."""
        logger.setLevel(logging.CRITICAL)
        if path.exists():  # an attempt that was cut short
            with folder.locked(path):
                shutil.rmtree(path)
        plan = self.plan.changed({"eval_every": math.ceil(self.plan.steps / STAGES)})
        with self.with_evaluator(settings) as (agent, evaluator):
            with Run.start(agent, path, plan, self.eval_env) as run:
                for _ in _reported(agent, run.updates(), plan.steps, report):
                    pass
            if run.stopped_by:
                raise RecurlError(f"It was stopped by signal {run.stopped_by}.")
            return _score(evaluator, settings["seed"])


def _reported(agent: Agent, updates: Iterator[Any], steps: int, report: Report) -> Iterator[None]:
    reported = time.monotonic()
    for _ in updates:
        if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
            report(min(1.0, agent.steps / steps))
            reported = time.monotonic()
        yield


def _score(evaluator: Evaluator, seed: int = 0) -> float:
    if not math.isfinite(score := evaluator.evaluate(seed).mean):
        raise RecurlError(f"Its return in evaluation is {score}.")
    return score
