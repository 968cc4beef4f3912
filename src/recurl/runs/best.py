"""A run's evaluations, which keep its best agent."""

import copy
import dataclasses
import logging
import math
import statistics
from pathlib import Path
from typing import Any

from recurl.agents import origin, saving
from recurl.agents.base import Agent
from recurl.agents.evaluation import Evaluation, evaluate
from recurl.agents.metrics import Metrics
from recurl.agents.playing import env_function, playing
from recurl.agents.spare_envs import Pool
from recurl.errors import RecurlError
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.storage import trees
from recurl.wording import counted

logger = logging.getLogger("recurl")


class Judge:
    """Evaluates on the same envs and episodes each time: on `env`, or else as the plan says."""

    def __init__(self, run: Path, agent: Agent, plan: Plan, env: Any) -> None:
        self._file, self._agent, self._episodes = _file(run), agent, plan.eval_episodes
        env = plan.eval_env if env is None else env
        if env is None and not (agent.envs.maker and agent.envs.maker.can_make):
            raise RecurlError(
                "eval_every needs envs of its own: pass an id or a function as env, or eval_env."
            )
        if env is None or isinstance(env, str) or callable(env):
            env = Pool(env_function(agent, env, plan.eval_env_kwargs))
        elif plan.eval_env_kwargs:
            raise RecurlError("eval_env_kwargs needs an env id or a function, not an env.")
        self._env = env

    def check(self) -> None:
        """Refuses now an env that cannot be made, or does not fit."""
        try:
            with playing(self._agent, self._env, 1, True, 0, 0):
                pass
        except (RecurlError, TypeError) as error:
            raise RecurlError(f"Cannot evaluate on eval_env: {error}") from error

    def evaluate(self, seed: int = 0) -> Evaluation:
        return evaluate(self._agent, self._env, self._episodes, seed=seed)

    def keep_best(self) -> Metrics:
        """Evaluates the agent, and saves it unless a better one is there.

        The record is kept with that agent, since it may be newer than the checkpoint we came from.
        """
        result, (best, _) = self.evaluate(), record_of(self._file.parents[1])
        if result.mean >= best:
            self._write(saving.snapshot(self._agent), result)
        steps, mark = counted(self._agent.steps, "step"), " (new best)" * (result.mean > best)
        logger.info("Evaluation at %s: %s%s", steps, result, mark)
        success = {} if result.success_rate is None else {"eval_success": result.success_rate}
        figures = {f"eval_info/{key}": mean for key, mean in result.info.items()}
        if result.env_returns:
            figures["eval_env_return"] = statistics.fmean(result.env_returns)
        return {"eval_return": result.mean, **success, **figures}

    def rescore(self) -> None:
        """Evaluates the best agent again: a record from other episodes is none to compare with."""
        if record_of(self._file.parents[1])[0] == -math.inf:
            return
        best, own = trees.read(self._file), copy.deepcopy(self._agent.state_dict())
        try:
            self._agent.load_state_dict(best["weights"])
            self._write(best, self.evaluate())
        finally:
            self._agent.load_state_dict(own)

    def close(self) -> None:
        if isinstance(self._env, Pool):
            self._agent.envs.spare.retire(self._env)

    def _write(self, saved: dict[str, Any], result: Evaluation) -> None:
        score = {"return": result.mean, "episodes": self._episodes}
        trees.write(self._file, saved | {"evaluation": score})


def record_of(run: Path) -> tuple[float, int]:
    """The best agent's return in evaluation, and its steps; minus infinity if there is none."""
    try:
        best = trees.read(_file(run))
        return float(best["evaluation"]["return"]), int(best["steps"])
    except (RecurlError, KeyError):
        return -math.inf, 0


def plan_to_tree(plan: Plan, env: Any) -> dict[str, Any]:
    """The keys of a checkpoint that hold the plan, and say what `env` was, if not an id."""
    function = None if env is None else origin.Origin.of(env).function or type(env).__name__
    plain, record = origin.to_tree(origin.Origin(plan.eval_env, function), plan.eval_env_kwargs)
    return {"plan": vars(plan) | {"eval_env_kwargs": plain}, "eval_origin": record}


def plan_from_tree(training: dict[str, Any]) -> tuple[Plan, origin.Origin]:
    plan = Plan(**training["plan"])
    source, kwargs = origin.from_tree(plan.eval_env_kwargs, training.get("eval_origin", {}))
    return dataclasses.replace(plan, eval_env_kwargs=kwargs), source


def _file(run: Path) -> Path:
    return run / folder.BEST / saving.AGENT_FILE
