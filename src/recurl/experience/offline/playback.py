"""Logged episodes as rollouts: played back like envs, or read out once to fill a replay."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.experience.collector import Collector
from recurl.experience.offline.dataset import Dataset
from recurl.experience.source import Episode, Source
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore

_LONGEST_LEAD_IN = 20_000  # steps that are read before a column's first, for its memory
_CHUNK = 256  # rows of each column in one rollout for a replay


class Playback(Collector):
    """The policy reads every step, so that its memory is carried just as on envs.

    The logged action is taken. It is also the extra "label"; "weight" is its episode's.
    """

    envs: "_Players"

    def __init__(
        self,
        data: Dataset,
        episodes: ndarray,
        size: int,
        spaces: Spaces,
        rng: np.random.Generator,
        idle: Source | None,
    ) -> None:
        """`size` columns share the `episodes`. `idle` holds envs that are only to be closed."""
        super().__init__(_Players(data, episodes, size), spaces, rng)
        self._idle, self.weights = idle, np.ones(len(data), np.float32)

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        players, logged, read = self.envs, copy.copy(policy), list[ndarray]()

        def choose(outputs: Arrays) -> ndarray:
            read.append(players.rows.copy())
            return players.data.action[players.rows]

        logged.chooser = choose
        if self.position is None:
            self.advance(logged)
        while players.lead_in:
            super().collect(logged, min(length, players.lead_in))
        rollout = super().collect(logged, length, stride)
        episodes = players.data.episodes_of(np.stack([*read[-length:], players.rows]))
        weight = torch.from_numpy(self.weights[episodes])
        return rollout.with_extras(**rollout.extras, label=rollout.action, weight=weight)

    def backend(self, policy: Policy) -> str:
        return "Python, as it plays logged actions"

    def take_episodes(self) -> list[Episode]:
        super().take_episodes()
        return []  # their returns are not the agent's

    def close(self) -> None:
        if self._idle:
            self._idle.close()


class _Players(EnvBatch):
    """Envs that ignore their actions. Each pass takes the episodes in a new order.

    The columns begin evenly spread over all steps, in mid-episode if need be, so that each step is
    read as often as any other, however few and long the episodes. A `lead_in` brings them there.
    """

    def __init__(self, data: Dataset, episodes: ndarray, size: int) -> None:
        self.data, self.size, self._episodes = data, size, episodes
        self.rows, self._lasts = np.zeros((2, size), np.int64)
        self.lead_in = self._seed = self._drawn = 0
        self._order = episodes

    def reset(self, seed: int) -> Arrays:
        data, rng = self.data, np.random.default_rng(seed)
        self._seed, self._drawn = seed, 0
        rows = data.rows_of(rng.permutation(self._episodes))
        # Many episodes of one length would run in step, but for a shift.
        shift = rng.random(self.size) * (2 * len(self._episodes) > self.size)
        rows = rows[((np.arange(self.size) + shift) * len(rows) / self.size).astype(int)]
        self.lead_in = 1 + min(int((rows - data.bounds(rows)[0]).max()), _LONGEST_LEAD_IN)
        rows = (rows - self.lead_in) % len(data.action)
        self._go_to(rows + (rows == data.bounds(rows)[1]))  # no episode begins with its end
        return self._observe()

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        data, had_ended = self.data, self.rows == self._lasts
        reward, terminated = data.reward[self.rows] * ~had_ended, data.terminated[self.rows]
        if self.lead_in:
            self.lead_in -= 1
            self._go_to(self.rows + 1)
        else:
            self.rows = self.rows + 1
            self._begin(np.flatnonzero(had_ended))
        ends = self.rows == self._lasts
        return Step(self._observe(), reward, ends & terminated, ends & ~terminated)

    def state_dict(self) -> dict[str, Any]:
        saved = {"seed": self._seed, "drawn": self._drawn, "checksum": self.data.checksum}
        return saved | {"rows": self.rows, "lasts": self._lasts, "order": self._order}

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        if saved.get("checksum") != self.data.checksum or set(saved["order"]) != set(self._order):
            raise CannotRestore("the data are other episodes")
        self._seed, self._drawn, self._order = saved["seed"], saved["drawn"], saved["order"]
        self.rows, self._lasts, self.lead_in = saved["rows"], saved["lasts"], 0

    def _go_to(self, rows: ndarray) -> None:
        self.rows = rows % len(self.data.action)
        self._lasts = self.data.bounds(self.rows)[1]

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


def streams(data: Dataset, columns: int, most_rows: int) -> tuple[ndarray, ndarray]:
    """The first and the last row of each of `columns` even shares of the data.

    They are whole episodes, unless one share would then have more than `most_rows`.
    """
    total = len(data.action)
    cuts = np.arange(columns + 1) * total // columns
    whole = np.append(data.starts, total)
    whole = whole[whole.searchsorted(cuts)]
    if np.diff(whole).max() <= most_rows:
        return whole[:-1].clip(max=total - 1), np.maximum(whole[1:] - 1, whole[:-1]).clip(
            max=total - 1
        )
    return cuts[:-1], cuts[1:].clip(max=total - 1)


def read_out(
    data: Dataset, first: ndarray, last: ndarray, policy: Policy, with_states: bool
) -> Iterator[Trajectory]:
    """Rollouts through the rows `first` to `last` [B], with each row's state or with none."""
    with torch.no_grad():
        state = policy.initial_state(len(first))
    for start in range(0, (last - first).max(), _CHUNK):
        wanted = first + start + np.arange(min(_CHUNK, (last - first).max() - start) + 1)[:, None]
        rows, padding = np.minimum(wanted, last), wanted >= np.minimum(last, wanted[-1])
        begins, ends = data.bounds(rows)
        inputs, valid = data.inputs(rows, policy.history), (rows < ends) & ~padding
        is_first, states = (rows == begins) | (rows == first), []
        for t in range(len(rows) if with_states else 0):
            states.append(state)
            if t < len(rows) - 1:
                state = policy.read({k: x[t] for k, x in inputs.items()}, state, is_first[t])[1]
        terminated = data.terminated[rows] & valid
        columns = dict(
            first=is_first,
            action=data.action[rows],
            reward=data.reward[rows] * valid,
            terminated=terminated,
            truncated=(rows + 1 == ends) & valid & ~terminated,
            valid=valid,
            padding=padding,
        )
        yield Trajectory(
            inputs={name: torch.from_numpy(array) for name, array in inputs.items()},
            states={k: torch.stack([one[k] for one in states]) for k in state if states},
            stride=1 if with_states else None,
            **{name: torch.from_numpy(array) for name, array in columns.items()},  # type: ignore[arg-type]
        )
