"""`agent.envs`: the envs that an agent trains on, and those that it is evaluated on."""

import contextlib
import copy
import dataclasses
import io
import logging
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle
import numpy as np

from recurl.agents.configure import env_factory
from recurl.agents.env_description import EnvDescription
from recurl.agents.evaluation import EvaluationEnvs
from recurl.envs.factory import EnvFactory, EnvLike
from recurl.envs.fingerprint import position
from recurl.envs.layers import name_of, package_of
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch
from recurl.envs.workers.choice import SharedValues
from recurl.errors import RecurlError
from recurl.experience.collector import Collector
from recurl.settings import Settings

logger = logging.getLogger("recurl")


class AgentEnvs:
    """An agent's envs. `maker` is None if it was loaded without any."""

    def __init__(
        self,
        env: EnvLike | Spaces,
        maker: EnvMaker | None,
        settings: Settings,
        spaces: Spaces,
        actor_spaces: Spaces,
    ) -> None:
        self.maker, self.evaluation = maker, EvaluationEnvs(self)
        self.description = EnvDescription.of(env, settings.env_kwargs)
        self.package: str | None = None
        """That of the training envs, while they are open."""
        self._settings = settings  # only those that cannot change are read
        self._spaces, self._actor_spaces = spaces, actor_spaces
        self._batch: EnvBatch | None = None  # of training
        self._shared: SharedValues | None = None  # of which workers hold copies
        self._only_env: Any = None  # if training steps just one, in this process
        self._has_played = self._was_lent = False  # since the last rollout
        self._position: int | None = None  # of an env that was given, after that rollout
        if maker:
            first = maker.unopened[0]
            self.package = package_of(first)
            self.description = dataclasses.replace(
                self.description, name=name_of(first), fingerprint=maker.fingerprint()
            )

    @property
    def id(self) -> str | None:
        """The id from which, with `env_kwargs`, the env can be made again."""
        return None if self.description.lacking else self.description.id

    # Opening.

    def open_for_training(self, rng: np.random.Generator, size: int = 0) -> Collector:
        """A collector on `size` new envs, by default `num_envs`."""
        assert self.maker is not None
        first, workers = self.maker.unopened[:1], int(self._settings.workers)
        self._batch = self._open(self.maker, size, workers).for_training(on_device=False)
        if first and workers:
            self._shared = SharedValues(first[0])
        elif first and (self._settings.num_envs == 1 or self.maker.size):
            self._only_env = first[0]
        return Collector(self._batch, self._spaces, rng, self._settings.log_info)

    def open_for_playing(
        self, maker: EnvMaker, rng: np.random.Generator, size: int = 0
    ) -> Collector:
        """A collector for `test_policy`, on envs that need only have the actor's inputs."""
        batch = self._open(maker, size, 0)
        return Collector(batch, self._actor_spaces, rng, self._settings.log_info)

    def factory_for(
        self, env: EnvLike | None, kwargs: Mapping[str, Any] | None = None
    ) -> EnvFactory:
        """What makes `env`, or else the agent's own, with `kwargs` over any that it has saved."""
        given = dict(kwargs or {})
        if env is None and self.maker is not None:
            if not self.maker.can_make:
                raise RecurlError("The agent trains on the env it was given; pass another as env=.")
            return self.maker.factory.with_kwargs(given)
        env = self.description.with_kwargs(given).usable_id() if env is None else env
        return env_factory(env, self.description.kwargs_for(env, given), self._settings)

    def maker_of(self, env: EnvLike) -> EnvMaker:
        """For envs from `factory_for`; an error unless the actor can play on them."""
        added = self._spaces.agent_ids.added if self._spaces.agent_ids else ()
        keys = tuple(key for key in added if key in self._actor_spaces.keys)
        maker = EnvMaker(env, added=keys)
        if self._actor_spaces is self._spaces:
            self._spaces.check_same(maker.spaces)
        else:
            self._actor_spaces.check_within(maker.spaces)
        return maker

    def only_env_from(self, factory: EnvFactory) -> Any:
        """The one env that training steps, if `factory` makes that same env; else None."""
        is_same = self.package and self.maker and self.maker.factory.is_like(factory)
        return self._only_env if is_same else None

    def close(self) -> None:
        """Closes those of evaluation. The training envs are their collector's to close."""
        self.package = None
        self.evaluation.close()

    # Keeping training in step with its envs.

    def were_stepped_elsewhere(self) -> bool:
        """Whether new episodes must begin, as the env was stepped outside training.

        An error if the envs of workers have been left behind by a change in this process.
        """
        if self._shared:
            self._shared.require_unchanged()
        may_have = self._has_played and self._position is not None
        return self._was_lent or (may_have and self._position != position(self._only_env))

    def note_rollout(self) -> None:
        self._has_played = self._was_lent = False
        if self.maker and not self.maker.can_make:
            self._position = position(self._only_env)

    def note_play(self) -> None:
        """The agent acts outside training, perhaps in the very env that it trains on."""
        self._has_played = True

    def note_loan(self) -> None:
        self._was_lent = True

    def beside_workers(self) -> contextlib.AbstractContextManager[None]:
        """Around envs that run in this process: what they do to shared values is no change."""
        return self._shared.tolerating() if self._shared else contextlib.nullcontext()

    # Copies.

    def for_a_copy(self) -> Self:
        """What a copy of the agent gets: no envs in other processes, which it would take away."""
        if not (self.maker and _holds_a_pipe(self.maker, self._batch)):
            return self
        logger.warning("The envs run in other processes, so the agent's copy has none.")
        other = copy.copy(self)
        other.maker = other._batch = other._only_env = other._position = None
        other.evaluation = EvaluationEnvs(other)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}

    def _open(self, maker: EnvMaker, size: int, workers: int) -> EnvBatch:
        settings = self._settings
        return maker.open(
            size or settings.num_envs,
            settings.trial_episodes,
            settings.action_masks,
            workers,
            settings.log_info,
        )


def _holds_a_pipe(*things: object) -> bool:
    """Whether a copy of `things` would hold a pipe, and close the original's when it is dropped."""
    pipes = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if isinstance(thing, Connection):
                pipes.append(thing)
            return 0 if pipes else None

    with contextlib.suppress(Exception):  # the real copy will say what else it cannot take
        Search(io.BytesIO(), buffer_callback=lambda _: None).dump(things)
    return bool(pipes)
