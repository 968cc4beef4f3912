"""`agent.envs`: the envs that an agent trains on, and those that it is evaluated on."""

import copy
import logging
from typing import Self

import numpy as np

from recurl.agents.borrowing import holds_a_pipe
from recurl.agents.origin import Origin
from recurl.agents.spare_envs import SpareEnvs, warn_of_statistics
from recurl.envs.maker import EnvLike, EnvMaker
from recurl.envs.outline import outline
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch
from recurl.experience.collector import Collector
from recurl.experience.teams import collector_for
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
        self.maker, self.description = maker, Origin.of(env)
        self.outline = outline(maker.unopened, isinstance(env, str)) if maker else None
        self.spare = SpareEnvs(self.outline.package if self.outline else None)
        self._settings = settings  # only those that cannot change are read
        self._spaces, self._actor_spaces = spaces, actor_spaces
        self._batch: EnvBatch | None = None  # of training
        self._has_played = False  # outside training, since the last rollout
        self._as_left: object = None

    @property
    def id(self) -> str | None:
        """The id from which, with `env_kwargs`, the env can be made again."""
        return None if self.description.lacking else self.description.id

    def open_for_training(self, rng: np.random.Generator, size: int = 0) -> Collector:
        """A collector on `size` new envs, by default `num_envs`."""
        assert self.maker is not None
        self._batch = self._open(self.maker, size, int(self._settings.workers))
        return collector_for(self._batch, self._spaces, rng, self._settings.log_info)

    def open_for_playing(
        self, maker: EnvMaker, rng: np.random.Generator, size: int = 0
    ) -> Collector:
        """A collector for `test_policy`, on envs that need only have the actor's inputs."""
        batch = self._open(maker, size, 0)
        return collector_for(batch, self._actor_spaces, rng, self._settings.log_info)

    def check_plays(self, spaces: Spaces) -> None:
        """An error unless the actor can play on an env with these spaces."""
        if self._actor_spaces is self._spaces:
            self._spaces.check_same(spaces)
        else:
            self._actor_spaces.check_within(spaces)

    def note_play(self) -> None:
        """The agent acts outside training, perhaps in the very env that it trains on."""
        self._has_played = True

    def note_rollout(self) -> None:
        self._has_played, self._as_left = False, self.maker and self.maker.fingerprint()

    def note_save(self) -> None:
        if self.outline and self.outline.statistics:  # said once
            warn_of_statistics(self.outline.statistics)
            self.outline = self.outline._replace(statistics=())

    def were_stepped_elsewhere(self) -> bool:
        """Whether the training env has moved since the last rollout, and left the memory behind."""
        may_have = self._has_played and self._as_left is not None
        return may_have and self.maker is not None and self._as_left != self.maker.fingerprint()

    def for_a_copy(self) -> Self:
        """What a copy of the agent gets: no envs in other processes, which it would take away."""
        if not (self.maker and holds_a_pipe(self.maker, self._batch)):
            return self
        logger.warning("The envs run in other processes, so the agent's copy has none.")
        other = copy.copy(self)
        other.maker = other._batch = None
        return other

    def close(self) -> None:
        """Closes those of evaluation. The training envs are their collector's to close."""
        self.spare.close()

    def _open(self, maker: EnvMaker, size: int, workers: int) -> EnvBatch:
        settings = self._settings
        return maker.open(
            size or settings.num_envs,
            settings.trial_episodes,
            settings.action_masks,
            workers,
            settings.log_info,
        )
