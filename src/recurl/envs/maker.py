"""Opens a batch of envs, in the fastest form that gives the same steps."""

import functools
import logging
import multiprocessing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from recurl.envs import fingerprint
from recurl.envs.adapters.pettingzoo import reading
from recurl.envs.adapters.pettingzoo.batch import MultiAgentEnvs
from recurl.envs.adapters.pettingzoo.parallel import ParallelAdapter
from recurl.envs.adapters.pettingzoo.team import team_spaces
from recurl.envs.adapters.pettingzoo.turns import Opponent, TurnAdapter
from recurl.envs.adapters.tensor import OnHost
from recurl.envs.compiled import CompiledEnvs, can_compile, log_variables
from recurl.envs.factory import EnvFactory, EnvLike
from recurl.envs.randomness import require_distinct, set_apart, warn_of_constructor
from recurl.envs.spaces import Spaces
from recurl.envs.trials import Trials
from recurl.envs.vector.base import EnvBatch
from recurl.envs.vector.gymnasium import GymnasiumEnvs
from recurl.envs.vector.serial import SerialEnvs
from recurl.envs.workers import WorkerEnvs, choice
from recurl.envs.workers.batch import divide
from recurl.errors import RecurlError

logger = logging.getLogger("recurl")


class EnvMaker:
    """Makes one env at once, to learn the spaces, and the others when a batch is opened.

    The agents of a parallel env get the `added` keys in their observations.
    """

    def __init__(
        self,
        env: EnvLike | EnvFactory,
        kwargs: Mapping[str, Any] | None = None,
        added: tuple[str, ...] = (),
        max_entities: int | None = None,
    ) -> None:
        factory = env if isinstance(env, EnvFactory) else EnvFactory(env, kwargs or {})
        self.factory, self.can_make = factory, factory.can_make
        first = factory()
        self.unopened: list[Any] = [first]
        """The envs that have been made, until `open` takes them."""
        self.refusal: str | None = None
        """Why no second env could be made beside the first."""
        self._has_effects = False  # a call of the function changes what the next one makes
        self._unseeded: frozenset[str] = frozenset()  # names of the envs' own generators
        self._should_hint = False
        self.shared: choice.SharedValues | None = None
        """Of which the workers that it has started hold copies."""
        self.size: int | None = None if self.can_make else 1
        """How many envs there are, unless the caller may choose."""
        if isinstance(first, VectorEnv):
            self.size = first.num_envs
        elif self.can_make:
            warn_of_constructor(first)
        is_team = reading.is_multi_agent(first)
        self.spaces = reading.spaces_of(first, added) if is_team else Spaces.of(first, max_entities)
        self.device = str(first.tensors.device) if isinstance(first, OnHost) else None
        """Where a tensor env's tensors lie."""
        self.opponent: Opponent | None = None

    def play_against(self, opponent: Opponent | None) -> None:
        """In the envs that it opens from now on."""
        if opponent and not (self.spaces.agent_ids and self.spaces.agent_ids.take_turns):
            raise RecurlError("opponent needs a turn-based (AEC) PettingZoo env; leave it out.")
        self.opponent = opponent

    def makes_a_second(self, is_for_workers: bool = False) -> bool:
        """Tries, once, whether another env can be open beside the first."""
        if len(self.unopened) == 1 and self.refusal is None:
            before = is_for_workers and choice.making_state(self.factory, self.unopened[0])
            try:
                self.unopened.append(self.factory())
            except Exception as error:
                self.refusal = f"{type(error).__name__}: {error}"
                return False
            if is_for_workers:
                self._has_effects = before != choice.making_state(self.factory, self.unopened[0])
            self._complete_here(2)
        return self.refusal is None

    def plan_workers(self, wanted: int | str | None, size: int) -> int:
        """How many workers the first `open` should get. None is 0, with a hint if envs are slow."""
        first = self.unopened[0]
        if not wanted:
            self._should_hint = wanted is None and self.size is None
            return 0
        if self.size is not None or can_compile([first], self.spaces):
            if wanted != "auto":
                logger.warning("No workers start: vector, single and compiled envs stay here.")
            return 0
        self.factory.take_registration_along(first)
        has_second = size > 1 and self.makes_a_second(is_for_workers=True)
        if wanted != "auto":
            return min(int(wanted), size)
        if not has_second:
            return 0
        if self._has_effects:
            return choice.stay("making it changes a counter, a list or a global generator")
        spare = self.unopened.pop()
        try:
            count = choice.measured_count(self._wrapper()(spare), self._stepped_spaces(), size)
        finally:
            spare.close()
        if count and not choice.can_send(self.factory):
            return choice.stay("its function or arguments cannot be pickled")
        if count:
            logger.info("%d workers step the envs.", count)
        return count

    def make_ahead(self, size: int, workers: int) -> None:
        """Makes now all that the first `open` would make in this process."""
        if self.size is None and (self._has_effects or not workers):
            self._complete_here(size)

    def open(
        self,
        size: int,
        trial_episodes: int,
        use_masks: bool,
        workers: int = 0,
        log_info: tuple[str, ...] = (),
    ) -> EnvBatch:
        """`size` envs that nobody else steps; the env that was passed can be opened only once."""
        wrap = self._wrapper(trial_episodes, use_masks, log_info)
        should_hint, self._should_hint = self._should_hint, False
        if not self.unopened and not self.can_make:
            raise RecurlError("The agent trains on the env it was given; pass another as env=.")
        first = (self.unopened or ([] if workers else [self.factory()]))[:1]
        self.unopened = self.unopened or first
        batch: EnvBatch
        if workers:
            batch = self._in_workers(size, wrap, use_masks, min(workers, size), log_info)
        elif isinstance(first[0], VectorEnv):
            if trial_episodes > 1:
                raise RecurlError("trial_episodes needs an env id, function or single env.")
            batch = GymnasiumEnvs(first[0], self.spaces, use_masks, log_info)
        else:
            envs = [wrap(env) for env in self._complete_here(self.size or size)]
            if self.can_make and can_compile(envs, self.spaces):
                batch = CompiledEnvs(envs, self.spaces, use_masks, log_info)
            else:
                kind = choice.TimedEnvs if should_hint else SerialEnvs
                batch = kind(envs, self._stepped_spaces(), use_masks, log_info=log_info)
        self.unopened = []
        return MultiAgentEnvs(batch, self.spaces) if self.spaces.agent_ids else batch

    def fingerprint(self) -> str:
        """Tells this env from others. Only before `open`."""
        return fingerprint.fingerprint(self.unopened, self.factory.env, self.factory.kwargs)

    def close(self) -> None:
        """Closes the envs that it made, and that no batch has taken."""
        while self.can_make and self.unopened:
            self.unopened.pop().close()

    def _complete_here(self, size: int) -> list[Any]:
        self.unopened += [self.factory() for _ in range(size - len(self.unopened))]
        require_distinct(self.unopened)
        self._unseeded = set_apart(self.unopened, self._unseeded)
        return self.unopened

    def _wrapper(
        self, trial_episodes: int = 1, use_masks: bool = True, log_info: tuple[str, ...] = ()
    ) -> Callable[[Any], gym.Env]:
        """What each env is put into, to be stepped."""
        if self.spaces.agent_ids and trial_episodes > 1:
            raise RecurlError("trial_episodes is for single-agent envs; leave it at 1.")
        if self.spaces.agent_ids:
            keywords: Any = {"spaces": self.spaces, "use_masks": use_masks, "log_info": log_info}
            if self.spaces.agent_ids.take_turns:
                return functools.partial(TurnAdapter, **keywords, opponent=self.opponent)
            return functools.partial(ParallelAdapter, **keywords)
        return functools.partial(_for_one_agent, trial_episodes=trial_episodes, log_info=log_info)

    def _stepped_spaces(self) -> Spaces:
        return team_spaces(self.spaces) if self.spaces.agent_ids else self.spaces

    def _in_workers(
        self,
        size: int,
        wrap: Callable[[Any], gym.Env],
        use_masks: bool,
        workers: int,
        log_info: tuple[str, ...],
    ) -> WorkerEnvs:
        first = self.unopened[:1]
        if self._has_effects:  # made here and handed over, so that they are those of no workers
            self._complete_here(size)
        else:
            self.close()
        makers = [
            functools.partial(_share, self.unopened[rows], self.factory, rows, self._unseeded, wrap)
            for rows in divide(size, workers)
        ]
        batch = WorkerEnvs(makers, size, self._stepped_spaces(), use_masks, log_info)
        if first:
            self.shared = choice.SharedValues(first[0])
        if self.shared and multiprocessing.get_start_method() != "fork":
            try:
                self.shared.require_same(batch.surroundings())
            except BaseException:
                batch.close()
                raise
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"shared": None}


def _for_one_agent(env: Any, trial_episodes: int, log_info: tuple[str, ...]) -> Any:
    log_variables(env, log_info)
    return Trials(env, episodes=trial_episodes) if trial_episodes > 1 else env


def _share(
    made: list[Any],
    factory: EnvFactory,
    rows: slice,
    unseeded: Collection[str],
    wrap: Callable[[Any], gym.Env],
) -> list[gym.Env]:
    """A worker's envs."""
    envs = made or [factory() for _ in range(rows.start, rows.stop)]
    require_distinct(envs)
    set_apart(envs, unseeded)
    return [wrap(env) for env in envs]
