"""Opens envs for an agent to play on, without touching its training."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recurl.agents.base import Agent
from recurl.agents.configure import runs_users_code
from recurl.agents.seeding import seeded
from recurl.agents.spare_envs import Pool, warn_of_statistics
from recurl.envs.maker import EnvLike, EnvMaker, make
from recurl.envs.outline import outline
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.collector import Collector, Position
from recurl.policy.policy import Policy
from recurl.settings.fields import Rule, convert

_MOST_ENVS = 16


class Game:
    """A policy on a batch of envs, each of which has `quota` episodes to play.

    Taking whichever episodes end first would favour the short ones.
    """

    def __init__(
        self, collector: Collector, policy: Policy, episodes: int, longest: int, spaces: Spaces
    ) -> None:
        self.collector, self.policy, self._longest = collector, policy, longest
        self.spaces = spaces  # the envs', with the keys that the actor does not read
        size = collector.num_envs
        self.quota = np.bincount(np.arange(episodes) % size, minlength=size)

    def advance(self) -> Position:
        """One step of the envs whose quota is not used up."""
        is_done, has_begun = self.quota <= 0, self.collector.position is not None
        waiting = is_done.repeat(self.collector.seats) if has_begun and is_done.any() else None
        position = self.collector.advance(self.policy, None, waiting)
        if self.collector.running(position)[1][~is_done].max() > self._longest:
            raise RecurlError(
                f"An episode has not ended after {self._longest:,} steps. Give the env a time "
                "limit, such as max_episode_steps in env_kwargs."
            )
        return position


@contextlib.contextmanager
def playing(
    agent: Agent,
    env: EnvLike | Pool | None,
    episodes: int,
    deterministic: bool,
    seed: int,
    max_length: int,
    wrap: Callable[[Any], Any] = lambda env: env,
    most_envs: int | None = None,
) -> Iterator[Game]:
    """A game, by default on no more envs than training has. Each is passed through `wrap`."""
    episodes = convert("episodes", episodes, int, Rule(least=1))
    seed = convert("seed", seed, int, Rule(least=0))
    rng = np.random.default_rng([seed, 1])  # not the stream that training with `seed` draws
    is_users = env is not None or runs_users_code(agent)
    with contextlib.ExitStack() as stack:
        if env is None or isinstance(env, str) or callable(env):
            env = stack.enter_context(agent.envs.spare.lend(env, env_function(agent, env)))
        with seeded(seed + 2**32, agent.device, is_users):  # apart: kept envs are not made again
            if isinstance(env, Pool):
                take = env.maker()
                maker = maker_of(agent, lambda: wrap(take()))
            else:
                warn_of_statistics(outline(env, is_by_id=True).statistics)
                maker = maker_of(agent, wrap(env))
            agent.envs.check_plays(maker.spaces)
            size = min(episodes, _MOST_ENVS, most_envs or agent.settings.num_envs)
            collector = agent.envs.open_for_playing(maker, rng, size)
        with seeded(seed, agent.device, is_users):
            policy = agent.test_policy(deterministic, rng)
            spaces = agent.spaces if agent.actor_spaces is agent.spaces else maker.spaces
            yield Game(collector, policy, episodes, max_length, spaces)


def env_function(
    agent: Agent, env: str | Callable[..., Any] | None, changes: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What makes `env`, or the agent's own. That gets the agent's `env_kwargs`, and `changes`."""
    if env is None and agent.envs.maker is not None:
        if not agent.envs.maker.can_make:
            raise RecurlError("The agent trains on the env it was given; pass another as env=.")
        return functools.partial(agent.envs.maker.make, **changes or {})
    env = agent.envs.description.usable_id() if env is None else env
    kwargs = agent.envs.description.arguments(env, agent.settings.env_kwargs) | dict(changes or {})
    if isinstance(env, str):
        return lambda **more: make(env, kwargs | more)
    return functools.partial(env, **kwargs)


def maker_for(agent: Agent, env: EnvLike | None) -> EnvMaker:
    """Where new envs come from: `env`, or the agent's own. They must fit the agent."""
    if env is None and agent.envs.maker is not None:
        return agent.envs.maker
    is_made = not (env is None or isinstance(env, str) or callable(env))
    maker = maker_of(agent, env if is_made else env_function(agent, env))  # type: ignore[arg-type]
    agent.envs.check_plays(maker.spaces)
    return maker


def maker_of(agent: Agent, env: EnvLike) -> EnvMaker:
    """For envs that `agent` is to act in. A team's get the added keys that its actor reads."""
    added = agent.spaces.agent_ids.added if agent.spaces.agent_ids else ()
    return EnvMaker(env, {}, tuple(key for key in added if key in agent.actor_spaces.keys))
