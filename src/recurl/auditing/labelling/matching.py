"""Finds recorded rows by their values."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.trace import Call, Network, Row, close

Steps = int
"""A set of steps, as the bits of an integer: the step after each is one shift away."""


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
