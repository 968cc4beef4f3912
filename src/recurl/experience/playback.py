"""The source that plays logged episodes back, so that memory is carried just as on envs."""

import copy
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.experience.collector import Collector
from recurl.experience.demonstrations import Demonstrations
from recurl.experience.source import Episode, Source
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore


class Playback(Collector):
    """The policy reads every step, and the logged action is taken. It is also the extra "label"."""

    envs: "_Players"

    def __init__(
        self,
        data: Demonstrations,
        episodes: ndarray,
        size: int,
        spaces: Spaces,
        rng: np.random.Generator,
        idle: Source | None,
    ) -> None:
        """`size` columns share the `episodes`. `idle` holds envs that are only to be closed."""
        super().__init__(_Players(data, episodes, size), spaces, rng)
        self._idle = idle

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        logged = copy.copy(policy)
        logged.chooser = lambda _: self.envs.data.action[self.envs.rows]
        rollout = super().collect(logged, length, stride)
        return rollout.with_extras(**rollout.extras, label=rollout.action)

    def take_episodes(self) -> list[Episode]:
        super().take_episodes()
        return []  # their returns are not the agent's

    def close(self) -> None:
        if self._idle:
            self._idle.close()


class _Players(EnvBatch):
    """A batch of envs that ignore their actions. Each pass takes the episodes in a new order."""

    def __init__(self, data: Demonstrations, episodes: ndarray, size: int) -> None:
        self.data, self.size, self._episodes = data, size, episodes
        self.rows, self._lasts = np.zeros((2, size), np.int64)
        self._seed = self._drawn = 0
        self._order = episodes

    def reset(self, seed: int) -> Arrays:
        self._seed, self._drawn = seed, 0
        self._begin(np.arange(self.size))
        # The first episodes are cut short, or long ones of one length would all run in step.
        self._lasts = np.random.default_rng(seed).integers(self.rows, self._lasts) + 1
        return self._observe()

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        goes_on = self.rows < self._lasts
        reward = self.data.reward[self.rows] * goes_on
        self.rows = self.rows + 1
        self._begin(np.flatnonzero(~goes_on))
        return Step(self._observe(), reward, self.rows == self._lasts, np.zeros(self.size, bool))

    def state_dict(self) -> dict[str, Any]:
        saved = {"seed": self._seed, "drawn": self._drawn, "checksum": self.data.checksum}
        return saved | {"rows": self.rows, "lasts": self._lasts, "order": self._order}

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        if saved.get("checksum") != self.data.checksum or set(saved["order"]) != set(self._order):
            raise CannotRestore("the data are other episodes")
        self._seed, self._drawn, self._order = saved["seed"], saved["drawn"], saved["order"]
        self.rows, self._lasts = saved["rows"], saved["lasts"]

    def _begin(self, columns: ndarray) -> None:
        for column in columns:
            passes, place = divmod(self._drawn, len(self._episodes))
            if not place:
                rng = np.random.default_rng([self._seed, passes, 1])
                self._order = rng.permutation(self._episodes)
            episode, self._drawn = self._order[place], self._drawn + 1
            self.rows[column] = self.data.starts[episode]
            self._lasts[column] = self.rows[column] + self.data.lengths[episode]

    def _observe(self) -> Arrays:
        return {name: array[self.rows] for name, array in self.data.observations.items()}
