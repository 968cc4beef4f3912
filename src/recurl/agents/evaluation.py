"""Plays episodes with an agent, on envs of their own, without touching its training."""

from __future__ import annotations

import contextlib
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from recurl import credentials
from recurl.agents.configure import runs_users_code
from recurl.agents.env_controls import EnvControls
from recurl.agents.seeding import seeded
from recurl.envs.changes import Change, compacted
from recurl.envs.factory import EnvFactory, EnvLike, is_recipe
from recurl.envs.fingerprint import COMPARED, fingerprint, inputs_checksum
from recurl.envs.layers import package_of
from recurl.envs.leaves import Arrays
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch
from recurl.errors import RecurlError
from recurl.experience.collector import Collector, Transition
from recurl.experience.source import Episode, agent_means, means, summed
from recurl.ops.categorical import FORBIDDEN
from recurl.policy.policy import Policy
from recurl.settings.fields import Rule, convert
from recurl.wording import counted

if TYPE_CHECKING:
    from recurl.agents.base import Agent
    from recurl.agents.envs import AgentEnvs

logger = logging.getLogger("recurl")

_MOST_ENVS = 16
_MOST_KEPT = 3  # kinds of env
_LONGEST = 100_000  # steps of an episode
_RANDOM_GAMES = 32


@dataclass(frozen=True)
class Evaluation:
    """Each episode's raw return and length. `print` it for a summary."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None  # if the env reports info["is_success"]
    info: dict[str, float] = field(default_factory=dict)  # `log_info`'s means over steps
    env_returns: list[float] = field(default_factory=list)  # if the env reports info["episode"]
    agent_returns: dict[str, float] = field(default_factory=dict)  # means, where agents take turns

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
        figures = "".join(
            f", {name} {mean:.4g}" for name, mean in (own | self.agent_returns | self.info).items()
        )
        return f"return {self.mean:.4g} +- {self.std:.3g} over {episodes}{success}{figures}"


def evaluate(
    agent: Agent,
    env: EnvLike | KeptEnvs | None = None,
    episodes: int = 20,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_length: int = _LONGEST,
    opponent: Any = None,
) -> Evaluation:
    """Plays `episodes` fresh episodes on `env`; by default on copies of the agent's own.

    The envs are no more than training has, and are kept for the next call until `agent.close()`.
    An episode that is still going after `max_length` steps is an error.

    In a turn-based game, `opponent` plays all agents but one: an agent, the folder of a saved one,
    a function of the observation, "random" or "self". By default it is that of training.
    """
    with playing(
        agent, env, episodes, deterministic, seed, max_length, opponent=opponent
    ) as rollout:
        played = rollout.play()
    successes = [episode.success for episode in played if episode.success is not None]
    return Evaluation(
        [episode.reward for episode in played],
        [episode.length for episode in played],
        statistics.fmean(successes) if successes else None,
        means(summed(episode.info for episode in played)),
        [episode.env_return for episode in played if episode.env_return is not None],
        agent_means(played),
    )


class EvalRollout:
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

    def advance(self) -> Transition:
        """One step of the envs whose quota is not used up."""
        is_done, has_begun = self.quota <= 0, self.collector.position is not None
        waiting = is_done if has_begun and is_done.any() else None
        transition = self.collector.advance(self.policy, waiting)
        if self.collector.stats.lengths[~is_done].max() > self._longest:
            raise RecurlError(
                f"An episode has not ended after {self._longest:,} steps. Give the env a time "
                "limit, such as max_episode_steps in env_kwargs."
            )
        return transition

    def play(self) -> list[Episode]:
        """Until all quotas are used up."""
        played = []
        while self.quota.any():
            self.advance()
            for episode in self.collector.take_episodes():
                if self.quota[episode.env]:
                    self.quota[episode.env] -= 1
                    played.append(episode)
        return played


def is_competitive(agent: Agent, env: EnvLike | KeptEnvs | None) -> bool:
    """Whether the players of a turn-based game win what the others lose, for the most part.

    That is so if, in random play, the sum of their returns has under half of their own variances.
    """
    rng = np.random.default_rng(0)

    def at_random(outputs: Arrays) -> np.ndarray:
        scores = outputs["action"]
        noise = np.where(scores > FORBIDDEN / 2, rng.standard_normal(scores.shape), scores)
        return agent.distribution.mode(torch.from_numpy(noise).float()).numpy()

    with playing(agent, env, _RANDOM_GAMES, True, 0, _LONGEST, opponent="self") as rollout:
        rollout.policy.chooser = at_random
        returns = np.array([[*(game.agent_returns or {}).values()] for game in rollout.play()])
    return bool(returns.sum(1).var() < returns.var(0).sum() / 2)


@contextlib.contextmanager
def playing(
    agent: Agent,
    env: EnvLike | KeptEnvs | None,
    episodes: int,
    deterministic: bool,
    seed: int,
    max_length: int,
    wrap: Callable[[Any], Any] = lambda env: env,
    most_envs: int | None = None,
    opponent: Any = None,
) -> Iterator[EvalRollout]:
    """Episodes, by default on no more envs than training has. Each is passed through `wrap`."""
    episodes = convert("episodes", episodes, int, Rule(least=1))
    seed = convert("seed", seed, int, Rule(least=0))
    rng = np.random.default_rng([seed, 1])  # not the stream that training with `seed` draws
    is_users, envs = env is not None or runs_users_code(agent), agent.envs
    with envs.evaluation.lend(env) as kept, envs.beside_workers():
        with seeded(seed + 2**32, agent.device, is_users):  # apart: kept envs are not made again
            size = min(episodes, _MOST_ENVS, most_envs or agent.settings.num_envs)
            collector, maker = kept.open(rng, size, wrap, opponent)
        with seeded(seed, agent.device, is_users):
            policy = agent.test_policy(deterministic, rng)
            spaces = agent.spaces if agent.actor_spaces is agent.spaces else maker.spaces
            yield EvalRollout(collector, policy, episodes, max_length, spaces)


class KeptEnvs:
    """Evaluation envs of one kind. They are made as they are needed, and kept for the next time.

    Making an env may be slow, and closing one may shut down a library that the training envs use.
    """

    def __init__(
        self, owner: AgentEnvs, factory: EnvFactory, changes: Sequence[Change] = ()
    ) -> None:
        self._owner, self._factory = owner, factory
        self._changes, self.applied = changes, 0  # a list that may grow; how many the envs have had
        self.envs: list[Any] = []
        self.is_training_env = False  # since no second one can be open
        self._fingerprint: str | None = None

    @property
    def fingerprint(self) -> str | None:
        """Tells the envs of a run from others, once they have been played on."""
        if not (self._fingerprint and self._changes):
            return self._fingerprint
        changes = [{change.name: list(change[1:])} for change in compacted(self._changes)]
        return f"{inputs_checksum(self._fingerprint, credentials.masked(changes)):08x}"

    @property
    def checksum(self) -> int:
        """Changes when the function would make other envs than before."""
        return inputs_checksum(*self._factory.inputs)

    def open(
        self,
        rng: np.random.Generator,
        size: int | None,
        wrap: Callable[[Any], Any] = lambda env: env,
        opponent: Any = None,
    ) -> tuple[Collector, EnvMaker]:
        """A collector on up to `size` of them. Changes go to all that there will ever be."""
        if size is None or self._changes:
            size = min(self._owner.num_envs, _MOST_ENVS)
        if not self.envs:
            self._make_first()
        if self.is_training_env:
            self._owner.note_loan()
        taken = 0

        def take() -> Any:
            nonlocal taken
            if taken == len(self.envs):
                self.envs.append(self._factory())
            taken += 1
            return wrap(self.envs[taken - 1])

        can_make = self._factory.can_make and not self.is_training_env
        maker = self._owner.maker_of(take if can_make else take())
        if self._fingerprint is None and self._owner.evaluation.of_run is self:
            self._fingerprint = self._identify(maker)
        has_more = size > 1 and maker.size is None and maker.makes_a_second()
        collector = self._owner.open_for_playing(maker, rng, size if has_more else 1, opponent)
        for change in compacted(self._changes[self.applied :]):
            with change.repeated():
                collector.envs.apply(change)
        self.applied = len(self._changes)
        return collector, maker

    def close(self) -> None:
        """Those of the training envs' package are closed only together with these."""
        self._owner.evaluation.retire(self)

    def close_now(self) -> None:
        envs, self.envs = self.envs, []
        for env in envs if self._factory.can_make and not self.is_training_env else ():
            env.close()

    def _make_first(self) -> None:
        try:
            self.envs = [self._factory()]
        except RecurlError:
            raise
        except Exception as error:
            if (own := self._owner.only_env_from(self._factory)) is None:
                error.add_note("Evaluation opens envs of its own, beside those of training.")
                raise
            logger.warning("No second env can be made (%r), so training lends its own.", error)
            self.envs, self.is_training_env = [own], True

    def _identify(self, maker: EnvMaker) -> str | None:
        """The fingerprint of envs that are new. It takes several to see what is only drawn."""
        owner, factory = self._owner, self._factory
        if factory.can_make and owner.maker and owner.maker.factory.is_like(factory):
            return owner.description.fingerprint
        count = min(owner.num_envs, COMPARED) if callable(factory.env) else 1
        if count > 1 and maker.size is None and maker.makes_a_second():
            self.envs += [factory() for _ in range(count - len(self.envs))]
        return fingerprint(self.envs, factory.env, factory.kwargs)


class EvaluationEnvs(EnvControls):
    """The envs of the last few kinds that an agent was evaluated on. A copy has none.

    Changes reach those of `evaluate(agent)`, and those of a run's evaluations.
    """

    def __init__(self, owner: AgentEnvs) -> None:
        super().__init__()
        self._owner = owner
        self.of_run: KeptEnvs | None = None
        self._kept: list[tuple[object, int, KeptEnvs]] = []
        self._retired: list[KeptEnvs] = []

    def open(self, env: EnvLike | None, kwargs: Mapping[str, Any]) -> KeptEnvs:
        """For a run's evaluations: `env`, or else the agent's own, with these arguments."""
        self.of_run = KeptEnvs(self._owner, self._owner.factory_for(env, kwargs), self.changes)
        return self.of_run

    @contextlib.contextmanager
    def lend(self, env: EnvLike | KeptEnvs | None) -> Iterator[KeptEnvs]:
        """The envs for `env`. A function that reads other values by now gets new ones."""
        if isinstance(env, KeptEnvs):
            yield env
            return
        changes = self.changes if env is None else ()
        kept = KeptEnvs(self._owner, self._owner.factory_for(env), changes)
        if not (env is None or is_recipe(env)):
            yield kept
            return
        now = 0 if env is None else kept.checksum
        for entry in self._kept:
            if entry[0] == env and entry[1] == now:
                self._kept.remove(entry)  # so that another thread makes its own
                kept = entry[2]
                break
        try:
            yield kept
        except BaseException:
            self.retire(kept)
            raise
        self._kept.append((env, 0 if env is None else kept.checksum, kept))
        while len(self._kept) > (_MOST_KEPT if self._owner.package else 0):
            self.retire(self._kept.pop(0)[2])

    def retire(self, kept: KeptEnvs) -> None:
        if kept is self.of_run:
            self.of_run = None
        if not kept.envs or package_of(kept.envs[0]) != self._owner.package:
            kept.close_now()
            return
        self._retired.append(kept)
        if len(self._retired) == 2 * _MOST_KEPT:
            logger.warning(
                "Each new env function opens envs that stay open until agent.close(). "
                "Pass the same function, or the same env, each time."
            )

    def close(self) -> None:
        for kept in *self._retired, *(entry[2] for entry in self._kept):
            kept.close_now()
        self._kept, self._retired = [], []

    def state_dict(self) -> dict[str, Any]:
        return {"evaluation": self._to_tree(compacted(self.changes))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.changes[:] = self._from_tree(saved["evaluation"], self._owner.description.kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": [], "_retired": [], "of_run": None}

    @contextlib.contextmanager
    def _reached(self) -> Iterator[EnvBatch]:
        with self.lend(self.of_run) as kept, self._owner.beside_workers():
            with seeded(2**32, torch.device("cpu"), True):  # as `evaluate` would make them
                collector, _ = kept.open(np.random.default_rng(0), None)
            if kept.is_training_env:
                raise RecurlError("Evaluation borrows the training env here: use agent.envs.")
            yield collector.envs
            kept.applied = len(self.changes)
