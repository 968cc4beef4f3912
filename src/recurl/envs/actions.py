"""Any action space of fixed size, as one row of numbers."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from numpy import ndarray

from recurl.envs.leaves import Leaf, Path, codes, leaves, nest
from recurl.errors import BadValue, RecurlError

STAND_IN = 1e10  # a bound this far out means that there is none
_MOST_CHOICES = 256  # an integer Box with more values is continuous, and rounded


class Part(NamedTuple):
    """One array of an action, and where it lies in the row."""

    leaf: Leaf
    columns: slice
    flags: int  # that it has in an action mask; 0 if it is continuous


class ActionCoding:
    """Inside recurl an action is [..., K]: first choices counted from 0, then `floats` floats.

    A float's bounds are at -1 and 1. Where it lacks one, it is in the env's own units.
    `choices` (None if there are none) and `start` describe the choices; `center`, `radius`, `low`,
    `high`, `is_open` and `is_whole` the floats.
    """

    def __init__(self, action: Space, finds_stand_ins: bool) -> None:
        self.action, self.is_nested = action, isinstance(action, Dict | Tuple)
        found = [(leaf, _codes(leaf.space)) for leaf in leaves(action, "action")]
        columns, end = {}, 0
        for leaf, _ in sorted(found, key=lambda pair: pair[1] is None):
            columns[leaf.name] = slice(end, end := end + int(np.prod(leaf.shape)))
        if not end:
            raise RecurlError(f"The action space {action} is empty.")
        self.action_size = end
        self.parts = [
            Part(leaf, columns[leaf.name], int(coded[0].sum()) if coded else 0)
            for leaf, coded in found
        ]

        counts, self.start = (_joined([c[k] for _, c in found if c], np.int64) for k in (0, 1))
        self.choices = counts if len(counts) else None
        self.floats = self.action_size - len(counts)
        boxes: list[Any] = [leaf.space for leaf, coded in found if not coded]
        self._scale(boxes, finds_stand_ins)
        self.is_unit_box = self.choices is None and not self.is_open.any()
        is_integer_box = isinstance(action, Box) and np.dtype(action.dtype).kind != "f"
        self.is_plain = not (self.is_nested or is_integer_box)
        """One array, which is a Box if and only if it is continuous. Kernels take no other."""

    def no_action(self, batch: int) -> ndarray:
        return np.zeros((batch, self.action_size), np.float32 if self.floats else np.int64)

    def to_env(self, actions: ndarray) -> Any:
        """[B, K] -> arrays [B, ...] in the action space's own ranges, dtypes and nesting."""
        return self.unpacked(self.packed(actions))

    def from_env(self, arrays: list[ndarray], clips: bool = False) -> ndarray:
        """An array [N, ...] for each of `parts` -> [N, K]; a `BadValue` if outside the space.

        With `clips`, a continuous entry may lie beyond its bounds, and counts as on them.
        """
        values, chosen = np.empty((len(arrays[0]), self.action_size)), len(self.start)
        for part, array in zip(self.parts, arrays, strict=True):
            values[:, part.columns] = array.reshape(values[:, part.columns].shape)
        codes, floats = values[:, :chosen] - self.start, values[:, chosen:]
        counts = 0 if self.choices is None else self.choices
        slack = np.inf if clips else 1e-4 * self.radius
        is_inside = np.isfinite(values) & np.hstack(
            [
                (codes >= 0) & (codes < counts) & (codes == codes.round()),
                (floats >= self.low - slack) & (floats <= self.high + slack),
            ]
        )
        if not is_inside.all():
            row, column = np.argwhere(~is_inside)[0]
            leaf = next(p.leaf for p in self.parts if p.columns.start <= column < p.columns.stop)
            value = values[row, column]
            hint = ". Clip it, as the env would" * bool(column >= chosen and np.isfinite(value))
            raise BadValue(f"{leaf.name} holds {value:g}, outside {leaf.space!s:.80}{hint}", row)
        floats = (floats.clip(self.low, self.high) - self.center) / np.where(
            self.radius, self.radius, 1
        )
        return np.hstack([codes, floats]).astype(self.no_action(0).dtype)

    def packed(self, actions: ndarray) -> ndarray:
        """`to_env` as one array, to store and send: for a Dict or Tuple it stays [B, K]."""
        if not self.floats:
            values = actions + self.start
        elif self.choices is None:
            values = self._scaled(actions)
        else:
            chosen, floats = np.split(actions, [len(self.choices)], 1)
            values = np.hstack([chosen.astype(np.int64) + self.start, self._scaled(floats)])
        return values if self.is_nested else _as_part(values, self.parts[0])

    def unpacked(self, packed: ndarray) -> Any:
        """The batch of actions as a vector env takes it."""
        return nest(self.action, iter(self._arrays(packed))) if self.is_nested else packed

    def one_by_one(self, packed: ndarray) -> Any:
        """The action of each env."""
        if not self.is_nested:
            return packed
        rows = zip(*self._arrays(packed), strict=True)
        if isinstance(self.action, Tuple) and not any(
            isinstance(x, Dict | Tuple) for x in self.action
        ):
            return list(rows)  # as a team's mostly is
        return [nest(self.action, iter(row)) for row in rows]

    def flags_under(self, path: Path = ()) -> int:
        """The size of the mask for this part of the action."""
        return sum(part.flags for part in self.parts if part.leaf.path[: len(path)] == path)

    def _scale(self, boxes: list[Box], finds_stand_ins: bool) -> None:
        low = self.low = _joined([box.low for box in boxes], float)
        high = self.high = _joined([box.high for box in boxes], float)
        self.is_whole = _joined([np.full(b.shape, b.low.dtype.kind != "f") for b in boxes], bool)
        far = np.where(self.is_whole, 2**31 - 1, STAND_IN if finds_stand_ins else np.inf)
        no_low, no_high = (low <= -far) & (high > low / 1e3), (high >= far) & (low < high / 1e3)
        self.is_open = no_low | no_high
        near_low, near_high = np.where(no_low, -np.inf, low), np.where(no_high, np.inf, high)
        low, high = (np.where(self.is_open, 0, bound) for bound in (low, high))
        inside = np.zeros(len(low)).clip(near_low + 1, near_high - 1)  # a step from a lone bound
        self.center = np.where(self.is_open, inside, high / 2 + low / 2)
        self.radius = np.where(self.is_open, 1, high / 2 - low / 2)
        self._rounds = bool(self.is_whole.any())

    def _scaled(self, floats: ndarray) -> ndarray:
        values = (self.center + self.radius * floats).clip(self.low, self.high)
        return np.where(self.is_whole, values.round(), values) if self._rounds else values

    def _arrays(self, packed: ndarray) -> list[ndarray]:
        return [_as_part(packed[:, part.columns].copy(), part) for part in self.parts]


def _codes(space: Any) -> tuple[ndarray, ndarray] | None:
    if not isinstance(space, Box):
        return codes(space)
    if space.low.dtype.kind == "f":
        return None
    counts = space.high.ravel().astype(float) - space.low.ravel() + 1
    is_few = (counts <= _MOST_CHOICES).all()
    return (counts.astype(np.int64), space.low.ravel().astype(np.int64)) if is_few else None


def _joined(arrays: list[ndarray], dtype: type) -> ndarray:
    return np.concatenate([np.zeros(0, dtype), *(a.ravel().astype(dtype) for a in arrays)])


def _as_part(values: ndarray, part: Part) -> ndarray:
    return values.astype(part.leaf.space.dtype, copy=False).reshape(len(values), *part.leaf.shape)
