"""Plays episodes with an agent, without touching its training."""

import contextlib
import statistics
from dataclasses import dataclass, field

import numpy as np

from recurl.agents.base import Agent
from recurl.agents.configure import runs_users_code
from recurl.agents.seeding import seeded
from recurl.envs.maker import EnvLike, EnvMaker, saved_id
from recurl.errors import RecurlError
from recurl.experience.source import Episode, means, summed
from recurl.settings.fields import Rule, convert
from recurl.wording import counted

_MOST_ENVS = 16


@dataclass(frozen=True)
class Evaluation:
    """Each episode's raw return and length. `print` it for a summary."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None  # if the env reports info["is_success"]
    info: dict[str, float] = field(
        default_factory=dict
    )  # each key of `log_info`: its mean over steps
    env_returns: list[float] = field(default_factory=list)  # if the env reports info["episode"]

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """Their population standard deviation."""
        return statistics.pstdev(self.returns)

    def __str__(self) -> str:
        success = "" if self.success_rate is None else f", {self.success_rate:.0%} success"
        episodes = counted(len(self.returns), "episode")
        return f"return {self.mean:.4g} +- {self.std:.3g} over {episodes}{success}"


def evaluate(
    agent: Agent,
    env: EnvLike | None = None,
    episodes: int = 20,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_length: int = 100_000,
) -> Evaluation:
    """Plays `episodes` fresh episodes on `env`; by default on new copies of the agent's own.

    An episode that is still going after `max_length` steps is an error.
    """
    episodes = convert("episodes", episodes, int, Rule(least=1))
    seed = convert("seed", seed, int, Rule(least=0))
    maker = maker_for(agent, env)
    rng = np.random.default_rng([seed, 1])  # not the stream that training with `seed` draws
    collector = agent.make_collector(maker, rng, min(episodes, _MOST_ENVS))
    policy = agent.test_policy(deterministic, rng)
    # A quota for each env: taking whichever end first would favour short episodes.
    quota = np.bincount(np.arange(episodes) % collector.envs.size, minlength=collector.envs.size)
    played: list[Episode] = []
    with contextlib.ExitStack() as stack:
        if maker.can_make:
            stack.callback(collector.close)
        stack.enter_context(seeded(seed, agent.device, env is not None or runs_users_code(agent)))
        while quota.any():
            if collector.advance(policy).length.max() > max_length:
                raise RecurlError(
                    f"An episode has not ended after {max_length:,} steps. Give the env a time "
                    "limit, such as max_episode_steps in env_kwargs."
                )
            for episode in collector.take_episodes():
                if quota[episode.env]:
                    quota[episode.env] -= 1
                    played.append(episode)
    successes = [episode.success for episode in played if episode.success is not None]
    return Evaluation(
        [episode.reward for episode in played],
        [episode.length for episode in played],
        statistics.fmean(successes) if successes else None,
        means(summed(episode.info for episode in played)),
        [episode.env_return for episode in played if episode.env_return is not None],
    )


def maker_for(agent: Agent, env: EnvLike | None) -> EnvMaker:
    """Where envs to play on come from: `env`, or the agent's own. They must fit the agent."""
    maker = _maker(agent, env)
    agent.spaces.check_same(maker.spaces)
    return maker


def _maker(agent: Agent, env: EnvLike | None) -> EnvMaker:
    if env is not None:
        is_own_id = isinstance(env, str) and env == agent.env_id
        return EnvMaker(env, agent.settings.env_kwargs if is_own_id else {})
    if agent.env_maker is not None:
        return agent.env_maker
    return EnvMaker(saved_id(agent.env_id), agent.settings.env_kwargs)
