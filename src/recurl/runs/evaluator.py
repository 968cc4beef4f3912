"""A run's evaluations, which keep its best agent."""

import contextlib
import copy
import functools
import logging
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recurl.agents import state
from recurl.agents.base import Agent
from recurl.agents.evaluation import Evaluation, evaluate, is_competitive, playing
from recurl.agents.metrics import Metrics
from recurl.agents.opponents import opponent_from
from recurl.envs.factory import is_recipe
from recurl.errors import RecurlError
from recurl.runs import checkpoints, folder
from recurl.runs.plan import Plan
from recurl.storage import trees
from recurl.wording import counted

logger = logging.getLogger("recurl")


class Evaluator:
    """Evaluates on the same envs and episodes each time: on `env`, or else as the plan says.

    Self-play's return says nothing in a competitive game, so there it is against random play. Since
    beating that most is not playing best, a match then decides which agent is the best.
    """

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
        opponent = "random" if self._holds_matches else None
        return evaluate(self._agent, self._env, self._episodes, seed=seed, opponent=opponent)

    @property
    def fingerprint(self) -> str | None:
        """Of the env, once it has been played on."""
        return self._env.fingerprint

    def keep_best(self) -> Metrics:
        """Evaluates the agent, and saves it unless a better one is there."""
        result, (saved, best) = self.evaluate(), self._best()
        match = {"eval_lead": self._lead_over(saved)} if saved and self._holds_matches else {}
        if (lead := match.get("eval_lead", result.mean - best)) >= 0:
            self._write(state.capture(self._agent), result)
            best = result.mean
        steps, against = counted(self._agent.steps, "step"), " against random" * self._holds_matches
        logger.info("Evaluation at %s%s: %s%s", steps, against, result, " (new best)" * (lead > 0))
        success = {} if result.success_rate is None else {"eval_success": result.success_rate}
        figures = {f"eval_info/{key}": mean for key, mean in result.info.items()}
        if result.env_returns:
            figures["eval_env_return"] = statistics.fmean(result.env_returns)
        return {"eval_return": result.mean, **success, **figures, **match, "best_eval_return": best}

    def close(self) -> None:
        self._env.close()

    @functools.cached_property
    def _holds_matches(self) -> bool:
        agent, ids = self._agent, self._agent.spaces.agent_ids
        is_self_play = ids and ids.take_turns and not agent.envs.opponent
        return bool(is_self_play) and is_competitive(agent, self._env)

    @property
    def _conditions(self) -> list[Any]:
        return [self.fingerprint, self._episodes, *["random"] * self._holds_matches]

    def _best(self) -> tuple[state.Tree | None, float]:
        """The best agent and its score, which is taken again if it came from other conditions.

        It is kept with that agent, which may be newer than the checkpoint that we came from.
        """
        try:
            best = checkpoints.read(self._file)
            score = float(best["evaluation"]["return"])
        except (RecurlError, KeyError):
            return None, -math.inf
        if best["evaluated_on"] == self._conditions:
            return best, score
        with self._weights_of(best):
            result = self.evaluate()
        self._write(best, result)
        return best, result.mean

    def _lead_over(self, best: state.Tree) -> float:
        """What the agent wins from `best`, less what `best` does in its place in the same games."""
        # New deals for each match, or an agent that suits these few would never be beaten.
        agent, seed = self._agent, self._agent.steps
        play = functools.partial(evaluate, agent, self._env, self._episodes, deterministic=False)
        with self._weights_of(best):
            rival = opponent_from(agent)
            par = play(seed=seed, opponent=rival).mean
        return play(seed=seed, opponent=rival).mean - par

    @contextlib.contextmanager
    def _weights_of(self, saved: state.Tree) -> Iterator[None]:
        own = copy.deepcopy(state.weights(self._agent))
        try:
            state.restore_weights(self._agent, saved)
            yield
        finally:
            state.restore_weights(self._agent, own)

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
