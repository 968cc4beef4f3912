"""A run's evaluations, which keep its best agent."""

import copy
import logging
import math
import statistics
from pathlib import Path
from typing import Any

from recurl.agents import state
from recurl.agents.base import Agent
from recurl.agents.evaluation import Evaluation, evaluate, playing
from recurl.agents.metrics import Metrics
from recurl.envs.factory import is_recipe
from recurl.errors import RecurlError
from recurl.runs import checkpoints, folder
from recurl.runs.plan import Plan
from recurl.storage import trees
from recurl.wording import counted

logger = logging.getLogger("recurl")


class Evaluator:
    """Evaluates on the same envs and episodes each time: on `env`, or else as the plan says."""

    def __init__(self, run: Path, agent: Agent, plan: Plan, env: Any) -> None:
        self._file, self._agent, self._episodes = _file(run), agent, plan.eval_episodes
        env = plan.eval_env if env is None else env
        if env is None and not (agent.envs.maker and agent.envs.maker.can_make):
            raise RecurlError(
                "eval_every needs envs of its own: pass an id or a function as env, or eval_env."
            )
        if plan.eval_env_kwargs and not (env is None or is_recipe(env)):
            raise RecurlError("eval_env_kwargs needs an env id or a function, not an env.")
        self._env = agent.envs.evaluation.open(env, plan.eval_env_kwargs)

    def check(self) -> None:
        """Refuses now an env that cannot be made, or does not fit."""
        try:
            with playing(self._agent, self._env, 1, True, 0, 0):
                pass
        except (RecurlError, TypeError) as error:
            raise RecurlError(f"Cannot evaluate on eval_env: {error}") from error

    def evaluate(self, seed: int = 0) -> Evaluation:
        return evaluate(self._agent, self._env, self._episodes, seed=seed)

    @property
    def fingerprint(self) -> str | None:
        """Of the env, once it has been played on."""
        return self._env.fingerprint

    def keep_best(self) -> Metrics:
        """Evaluates the agent, and saves it unless a better one is there."""
        result = self.evaluate()
        if result.mean >= (best := self._score_to_beat()):
            self._write(state.capture(self._agent), result)
        steps, mark = counted(self._agent.steps, "step"), " (new best)" * (result.mean > best)
        logger.info("Evaluation at %s: %s%s", steps, result, mark)
        success = {} if result.success_rate is None else {"eval_success": result.success_rate}
        figures = {f"eval_info/{key}": mean for key, mean in result.info.items()}
        if result.env_returns:
            figures["eval_env_return"] = statistics.fmean(result.env_returns)
        figures["best_eval_return"] = max(best, result.mean)
        return {"eval_return": result.mean, **success, **figures}

    def close(self) -> None:
        self._env.close()

    @property
    def _conditions(self) -> list[Any]:
        return [self.fingerprint, self._episodes]

    def _score_to_beat(self) -> float:
        """The best agent's, which is evaluated again if that came from another env or episodes.

        It is kept with that agent, which may be newer than the checkpoint that we came from.
        """
        try:
            best = checkpoints.read(self._file)
            score = float(best["evaluation"]["return"])
        except (RecurlError, KeyError):
            return -math.inf
        if best["evaluated_on"] == self._conditions:
            return score
        own = copy.deepcopy(state.weights(self._agent))
        try:
            state.restore_weights(self._agent, best)
            result = self.evaluate()
        finally:
            state.restore_weights(self._agent, own)
        self._write(best, result)
        return result.mean

    def _write(self, saved: state.Tree, result: Evaluation) -> None:
        score = {"return": result.mean, "episodes": self._episodes}
        trees.write(self._file, saved | {"evaluation": score, "evaluated_on": self._conditions})


def record_of(run: Path) -> tuple[float, int]:
    """The best agent's return in evaluation, and its steps; minus infinity if there is none."""
    try:
        best = trees.read(_file(run))
        return float(best["evaluation"]["return"]), int(best["steps"])
    except (RecurlError, KeyError):
        return -math.inf, 0


def _file(run: Path) -> Path:
    return run / folder.BEST / state.AGENT_FILE
