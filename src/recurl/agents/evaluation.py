"""Plays episodes with an agent, without touching its training."""

import statistics
from dataclasses import dataclass, field

from recurl.agents.base import Agent
from recurl.agents.playing import playing
from recurl.envs.maker import EnvLike
from recurl.experience.source import Episode, means, summed
from recurl.wording import counted


@dataclass(frozen=True)
class Evaluation:
    """Each episode's raw return and length. `print` it for a summary."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None  # if the env reports info["is_success"]
    info: dict[str, float] = field(default_factory=dict)  # `log_info`'s means over steps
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
        own = (
            {"the env's own return": statistics.fmean(self.env_returns)} if self.env_returns else {}
        )
        figures = "".join(f", {name} {mean:.4g}" for name, mean in (own | self.info).items())
        return f"return {self.mean:.4g} +- {self.std:.3g} over {episodes}{success}{figures}"


def evaluate(
    agent: Agent,
    env: EnvLike | None = None,
    episodes: int = 20,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_length: int = 100_000,
) -> Evaluation:
    """Plays `episodes` fresh episodes on `env`; by default on copies of the agent's own.

    The envs are no more than training has, and are kept for the next call until `agent.close()`.
    An episode that is still going after `max_length` steps is an error.
    """
    played: list[Episode] = []
    with playing(agent, env, episodes, deterministic, seed, max_length) as game:
        while game.quota.any():
            game.advance()
            for episode in game.collector.take_episodes():
                if game.quota[episode.env]:
                    game.quota[episode.env] -= 1
                    played.append(episode)
    successes = [episode.success for episode in played if episode.success is not None]
    return Evaluation(
        [episode.reward for episode in played],
        [episode.length for episode in played],
        statistics.fmean(successes) if successes else None,
        means(summed(episode.info for episode in played)),
        [episode.env_return for episode in played if episode.env_return is not None],
    )
