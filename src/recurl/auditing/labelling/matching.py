"""Finds recorded rows by their values, and tells whether they can be consecutive steps.

Observations repeat, so a row stands for a set of steps, and the sets are intersected along a
sequence. A sequence is wrong only if no reading of it is right.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.trace import Call, Network, Row, close

Steps = int
"""A set of steps, as the bits of an integer: the step after each is one shift away."""
DISCRETE = 0.3
"""With this share of repeats among the rows seen, any row may also be one that was not seen."""


def as_steps(indices: Iterable[int] | ndarray) -> Steps:
    indices = np.fromiter(indices, int) if not isinstance(indices, ndarray) else indices
    if len(indices) < 8:
        return sum(1 << index for index in set(indices.tolist()))
    flags = np.zeros(indices.max() + 1, bool)
    flags[indices] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def earliest(steps: Steps) -> int:
    return (steps & -steps).bit_length() - 1


class Table:
    """Which steps have a given row? Discrete observations repeat, so the answer is a set."""

    def __init__(self, rows: dict[int, ndarray], tolerance: float = 1e-4) -> None:
        values = np.array(list(rows.values()), np.float32) if rows else np.zeros((0, 0))
        keys = _keys(values)
        order = np.argsort(keys)
        self._values, self._keys = values[order], keys[order]
        self._steps = np.fromiter(rows, int)[order]
        self._tolerance = tolerance
        self._cached = functools.lru_cache(maxsize=4096)(self._search)
        self.width = values.shape[1]
        self.steps = as_steps(self._steps)
        self.repeats = float((np.diff(self._keys) == 0).mean()) if len(rows) > 1 else 0.0
        """The share of rows that equal another."""

    def find(self, row: ndarray) -> Steps:
        return self._cached(row.astype(np.float32).tobytes()) if len(row) == self.width else 0

    def _search(self, packed: bytes) -> Steps:
        row = np.frombuffer(packed, np.float32)
        key, slack = _keys(row), self._tolerance * np.abs(row).max() + 1e-7
        near = slice(*np.searchsorted(self._keys, (key - slack, key + slack)))
        return as_steps(self._steps[near][close(self._values[near], row, self._tolerance)])


def inputs_of(network: Network, timeline: Timeline) -> Table:
    """What `network` was given at each step at which it acted."""
    rows = ((step.index, step.rows[network]) for step in timeline.steps if network in step.rows)
    return Table({index: call.last_input(column) for index, (call, column) in rows})


class Producers:
    """Which earlier call returned exactly this state?"""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._number = {call: number for number, call in enumerate(calls)}
        keys = np.concatenate([_keys(call.end) for call in calls])
        self._offsets = np.cumsum([0] + [call.width for call in calls])
        self._rows = np.argsort(keys, kind="stable")
        self._keys = keys[self._rows]

    def of(self, call: Call, column: int) -> Row | None:
        """The latest row, before `call`, whose last state `call` starts from in `column`."""
        key = _keys(call.start[column : column + 1])[0]
        equal = self._rows[self._keys.searchsorted(key) : self._keys.searchsorted(key, "right")]
        earlier = equal[: equal.searchsorted(self._offsets[self._number[call]])]
        if not len(earlier):
            return None
        number = int(self._offsets.searchsorted(earlier[-1], "right")) - 1
        return self._calls[number], int(earlier[-1] - self._offsets[number])

    def usual_start(self) -> ndarray | None:
        """The state that most sequences start from and no call returned: a learned initial one."""
        rows = ((call, column) for call in self._calls for column in range(call.width))
        given = (call.start[column] for call, column in rows if self.of(call, column) is None)
        starts = np.array(list(itertools.islice(given, 200)))
        values, counts = np.unique(starts, axis=0, return_counts=True)
        return values[counts.argmax()] if counts.max(initial=0) > max(len(starts) / 2, 1) else None


def _keys(rows: ndarray) -> ndarray:
    """One number a row. Two keys differ by no more than their rows' largest difference."""
    return (rows * _weights(rows.shape[-1])).sum(-1)


@functools.cache
def _weights(size: int) -> ndarray:
    weights = np.random.default_rng(0).uniform(0.5, 1.5, size)
    return weights / max(weights.sum(), 1.0)


@dataclass(frozen=True)
class Progress:
    """How far rows could be followed."""

    in_order: int
    across_episodes: int
    """The same, if an episode's end may be followed by any episode's start."""
    at: Steps
    """Where the last row in order can be."""


class Order:
    def __init__(self, timeline: Timeline, table: Table) -> None:
        steps = timeline.steps
        self.table = table
        self.firsts = as_steps(step.index for step in steps if step.first)
        self.finals = as_steps(step.index for step in steps if step.final)
        self.ends = as_steps(step.index for step in steps if step.last) | self.finals
        everything = (1 << len(steps)) - 1
        self.unseen = everything & ~table.steps
        lane_starts = as_steps(lane.steps[0].index for lane in timeline.lanes)
        self._continuing = everything & ~self.firsts & ~lane_starts
        self._skippable = (self.unseen | self.finals) & self._continuing

    def candidates(self, row: ndarray) -> Steps:
        """The steps known to have this row, and those of which nobody knows the row."""
        found = self.table.find(row)
        if found and not found & (found - 1) and self.table.repeats < DISCRETE:
            return found
        return found | self.unseen

    def is_certain(self, row: ndarray) -> bool:
        return self.table.find(row).bit_count() == 1 and self.table.repeats < DISCRETE

    def follow(
        self, rows: ndarray, start: Steps = -1, rejoin: Callable[[int], Steps] = lambda i: 0
    ) -> Progress:
        """Follows `rows` from the steps in `start`. `rejoin(i)` may vouch for steps at row i."""
        clean, crossed = self.candidates(rows[0]) & start, 0
        in_order, at = int(bool(clean)), clean
        for i in range(1, len(rows) if clean else 0):
            here = self.candidates(rows[i])
            # A row that is only known not to be another step is too little to convict on.
            ended = (clean | crossed) & self.ends & (self.table.steps if i == 1 else -1)
            crossed = (self._next(crossed) | (self.firsts if ended else 0)) & here
            if in_order == i:
                clean = self._next(clean) & here or rejoin(i) & here
                in_order, at = (i + 1, clean) if clean else (in_order, at)
            if not clean and not crossed:
                return Progress(in_order, i, at)
        return Progress(in_order, len(rows) if in_order else 0, at)

    def _next(self, steps: Steps) -> Steps:
        following = (steps << 1) & self._continuing
        # Adding carries a bit to the end of a run of steps that the learner may leave out.
        past_gaps = (self._skippable + (following & self._skippable)) & ~self._skippable
        return following | (past_gaps & self._continuing)
