"""Three ways to draw sequences from a ring: windows, prioritised windows, whole episodes."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.cores.base import State
from recurl.experience.replay.ring import Ring
from recurl.experience.replay.spanning import spanning_length
from recurl.experience.trajectory import Trajectory
from recurl.storage.tensors import copy_into


class Replay:
    """Keeps about the last `capacity` rows of `envs` streams, and at least `least` of each.

    In a sample, `valid` marks the rows to learn from. The last row is there to bootstrap from.
    A sequence's age, as a share of its stream, is u^(1 + `recency`) for a uniform u.
    """

    checkpoint_only = True  # too large for a saved agent

    burn_in = 0  # a sample's leading rows, which only warm up the memory

    def __init__(self, capacity: int, envs: int, least: int = 1, recency: float = 0.0) -> None:
        self.ring, self.recency = Ring(envs, max(-(-capacity // envs), least) + 1), recency
        self.transitions = 0  # ever added
        self._spanning_length: int | None = None

    @property
    def spanning_length(self) -> int:
        """Of a window that reaches from a late reward to its episode's start; 0 if none is late."""
        if self._spanning_length is None:
            self._spanning_length = spanning_length(self.ring)
        return self._spanning_length

    def add(self, rollout: Trajectory) -> None:
        self._index(rollout, self.ring.add(rollout))
        self.transitions += int(rollout.valid.sum())
        self._spanning_length = None

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        """`count` sequences, drawn with replacement, as columns."""
        raise NotImplementedError

    def extra_bytes(self) -> int:
        """What a full replay holds beside its rows."""
        return 0

    def state_dict(self) -> dict[str, Any]:
        return {"ring": self.ring.state_dict(), "transitions": self.transitions}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.ring.load_state_dict(saved["ring"])
        self.transitions, self._spanning_length = saved["transitions"], None

    def _draw(
        self, sizes: ndarray, count: int, rng: np.random.Generator
    ) -> tuple[ndarray, ndarray]:
        """Of `sizes` [envs] sequences: each draw's env, and how many of that env's are newer."""
        ends = sizes.cumsum()
        drawn = rng.integers(ends[-1], size=count)
        env = ends.searchsorted(drawn, "right")
        if not self.recency:
            return env, ends[env] - drawn - 1
        return env, (sizes[env] * rng.random(count) ** (1 + self.recency)).astype(int)

    def _index(self, rollout: Trajectory, start: ndarray) -> None:
        """Notes what sampling needs of a rollout whose columns begin at the rows `start`."""


class EpisodeReplay(Replay):
    """Whole episodes, running ones included, padded to the longest that is drawn.

    Of an episode that has outgrown the ring, what is left counts as an episode.
    """

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        env, start, length = self._episodes()
        sizes = np.bincount(env)
        env, age = self._draw(sizes, count, rng)
        drawn = sizes.cumsum()[env] - 1 - age
        start, length = start[drawn], length[drawn]
        return self.ring.read(env, start, start + length, max(length.max(), 2))

    def _episodes(self) -> tuple[ndarray, ndarray, ndarray]:
        """Each episode's env, first row, and number of rows; by env, and then oldest first."""
        ring, oldest = self.ring, self.ring.oldest
        begins = ring.arrays["first"].copy()
        begins[np.arange(ring.envs), oldest % ring.rows] = True
        env, place = np.divmod(np.flatnonzero(begins), ring.rows)
        in_order = np.sort(env * ring.rows + (place - oldest[env]) % ring.rows)
        start = oldest[env] + in_order % ring.rows
        stop = np.where(np.diff(env, append=-1) == 0, np.roll(start, -1), ring.newest[env] + 1)
        usable = stop - start >= min(2, (stop - start).max())  # a single row holds no step
        return env[usable], start[usable], (stop - start)[usable]


class WindowReplay(Replay):
    """Windows of `burn_in` + `length` + 1 rows, running on over episode ends, as `first` marks.

    An env's window w learns on `length` rows from row w * `spacing`. Given a `state` [1, ...]
    for its shapes, the replay keeps the actor's at the start of each window, and only there; a
    rollout must then bring the state before every row.
    """

    def __init__(
        self,
        capacity: int,
        envs: int,
        length: int,
        burn_in: int = 0,
        spacing: int = 1,
        state: State | None = None,
        recency: float = 0.0,
    ) -> None:
        super().__init__(capacity, envs, burn_in + length + spacing, recency)
        self.length, self.burn_in, self.spacing = length, burn_in, spacing
        self.slots = (self.ring.rows + burn_in) // spacing + 2  # window w's is w % slots
        self._state_like = {name: value.detach().cpu() for name, value in (state or {}).items()}
        self._states: State = {}  # each [envs, slots, ...]

    def sample(self, count: int, rng: np.random.Generator) -> Trajectory:
        return self.sample_windows(count, self.length, rng)

    def sample_windows(self, count: int, length: int, rng: np.random.Generator) -> Trajectory:
        """As `sample`, but with `length` rows to learn from after each window's start."""
        low, high = self._windows()
        env, age = self._draw(high - low, count, rng)
        return self._read(env, high[env] - 1 - age, length)

    def extra_bytes(self) -> int:
        return self.ring.envs * self.slots * sum(v.nbytes for v in self._state_like.values())

    def state_dict(self) -> dict[str, Any]:
        states = {name: value[:, : self._filled()] for name, value in self._states.items()}
        return super().state_dict() | {"states": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        for name, value in saved["states"].items():
            copy_into(self._stored(name)[:, : value.shape[1]], value)

    def _windows(self) -> tuple[ndarray, ndarray]:
        """Each env's first window that is not overwritten, and the first that has not begun."""
        oldest = self.ring.oldest
        low = np.where(oldest > 0, -(-(oldest + self.burn_in) // self.spacing), 0)
        return low, -(-self.ring.newest // self.spacing)

    def _filled(self) -> int:
        """How many slots have been in use."""
        return (int(self.ring.newest.max()) + self.burn_in) // self.spacing + 1

    def _read(self, env: ndarray, window: ndarray, length: int) -> Trajectory:
        start, rows = window * self.spacing - self.burn_in, self.burn_in + length + 1
        batch = self.ring.read(env, start, start + rows, rows)
        batch.valid[: self.burn_in] = batch.valid[-1] = False
        states = {name: v[env, window % self.slots][None] for name, v in self._states.items()}
        return replace(batch, states=states)

    def _index(self, rollout: Trajectory, start: ndarray) -> None:
        if not self._state_like:
            return
        row = start + np.arange(len(rollout.first) - 1)[:, None]
        window, offset = np.divmod(row + self.burn_in, self.spacing)
        t, env = np.nonzero((offset == 0) & (row >= self.ring.oldest) & (row < self.ring.newest))
        for name, value in rollout.states.items():
            self._stored(name)[env, window[t, env] % self.slots] = value[t, env].cpu()

    def _stored(self, name: str) -> Tensor:
        if name not in self._states:
            like = self._state_like[name]
            size = self.ring.envs, self.slots, like.nbytes
            zeros = torch.from_numpy(np.zeros(size, np.uint8))  # which take no memory until used
            self._states[name] = zeros.view(like.dtype).view(*size[:2], *like.shape[1:])
        return self._states[name]


class PrioritizedReplay(WindowReplay):
    """Draws window i with probability P(i) = p_i^exponent / sum (Schaul et al. 2016).

    A window that has gained rows gets the highest priority there is, so that they are soon seen.
    A sample's extras are "window", for `prioritize`, and "rarity", min P / P(i) within the sample.
    `recency` multiplies P, and is left out of the rarity, since that bias is wanted.
    """

    def __init__(self, *arguments: Any, exponent: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.exponent = exponent

    def sample_windows(self, count: int, length: int, rng: np.random.Generator) -> Trajectory:
        mass = self._mass[:, : self._filled()]
        ends = (mass * self._favor(mass.shape[1]) if self.recency else mass).cumsum()
        drawn = ends.searchsorted((1 - rng.random(count)) * ends[-1])
        env, slot = np.divmod(drawn, mass.shape[1])
        batch = self._read(env, self._window_in(slot, self._windows()[1][env]), length)
        rarity = torch.from_numpy(mass[env, slot].min() / mass[env, slot]).float()
        window = torch.from_numpy(env * self.slots + slot)
        shape = batch.valid.shape
        return batch.with_extras(
            **batch.extras | dict(window=window.expand(shape), rarity=rarity.expand(shape))
        )

    def prioritize(self, batch: Trajectory, priority: Tensor) -> None:
        """Gives the windows of the latest sample new priorities [B]."""
        mass = priority.numpy(force=True).astype(float) ** self.exponent
        # The floor keeps every window within reach.
        self._mass.flat[batch.extras["window"][0].numpy(force=True)] = mass.clip(min=1e-6)

    def extra_bytes(self) -> int:
        return super().extra_bytes() + 8 * self.ring.envs * self.slots

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mass": torch.from_numpy(self._mass[:, : self._filled()])}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._mass[:, : saved["mass"].shape[1]] = saved["mass"].numpy()

    @functools.cached_property
    def _mass(self) -> ndarray:
        """p^exponent [envs, slots]; 0 where there is no window."""
        return np.zeros((self.ring.envs, self.slots))

    def _favor(self, slots: int) -> ndarray:
        """How much likelier `recency` makes the window in each slot, [envs, slots]."""
        low, high = (bound[:, None] for bound in self._windows())
        age, size = high - 1 - self._window_in(np.arange(slots), high), (high - low).clip(min=1)
        power = 1 / (1 + self.recency)
        return size * (((age + 1) / size) ** power - (age / size) ** power)

    def _window_in(self, slot: ndarray, high: ndarray) -> ndarray:
        """The latest window before `high` that has this slot."""
        return high - 1 - (high - 1 - slot) % self.slots

    def _index(self, rollout: Trajectory, start: ndarray) -> None:
        super()._index(rollout, start)
        mass = self._mass[:, : self._filled()]
        low, high = (bound[:, None] for bound in self._windows())
        window = self._window_in(np.arange(mass.shape[1]), high)
        mass[window * self.spacing + self.length > start[:, None]] = mass.max() or 1.0
        mass[window < low] = 0
