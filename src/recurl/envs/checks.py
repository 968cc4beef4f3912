"""Catches the values that would ruin training silently."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from recurl.envs import masks
from recurl.envs.leaves import Arrays, codes
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue


class ValueChecker:
    def __init__(self, spaces: Spaces) -> None:
        self._floats = [leaf.name for leaf in spaces.leaves if leaf.dtype.kind == "f"]
        self._codes = [
            (leaf, *codes(leaf.space)) for leaf in spaces.leaves if not isinstance(leaf.space, Box)
        ]

    def check(self, observations: Arrays) -> None:
        """Floats must be finite, and discrete values within their space."""
        for name in self._floats:
            check_finite(f"the observation{name[3:]}", observations[name])
        for leaf, counts, start in self._codes:
            values = observations[leaf.name].reshape(-1, len(counts))
            inside = (values - start).view(np.uint64) < counts.view(np.uint64)
            if np.count_nonzero(inside) < inside.size:
                row, column = np.argwhere(~inside)[0]
                problem = f"{leaf.name} holds {values[row, column]}, outside {leaf.space!s:.80}"
                raise BadValue(problem, row)


def check_finite(name: str, values: ndarray) -> None:
    finite = np.isfinite(values)
    if np.count_nonzero(finite) < finite.size:  # `all` takes three times as long on a few values
        where = np.argwhere(~finite)[0]
        value = values[tuple(where)]
        raise BadValue(f"{name} is {'NaN' if np.isnan(value) else value}", where[0])


def scalars(name: str, values: Any, dtype: type) -> ndarray:
    """One number from each env, as an array [B]."""
    try:
        array: ndarray = np.array(values, dtype)
        return array if array.ndim == 1 else array.reshape(len(values))
    except (TypeError, ValueError):
        for index, value in enumerate(values):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise BadValue(f"{name} must be one number, not {value!r:.80}", index) from None
        return np.array([np.asarray(value).item() for value in values], dtype)


def read_mask(mask: object, spaces: Spaces, may_be_empty: ndarray) -> ndarray:
    """An action mask as booleans [B, sum(choices)]: one flag for each value of each entry.

    A row that allows nothing is an error, unless nobody acts on it; then it allows everything.
    """
    if (choices := spaces.choices) is None:
        raise BadValue("an action mask needs discrete actions")
    flags = masks.of_batch(mask, spaces, len(may_be_empty))
    empty = ~np.logical_or.reduceat(flags, choices.cumsum() - choices, axis=1).all(1)
    if (empty & ~may_be_empty).any():
        problem = "the action mask allows no action; it must have 1 for each that is allowed"
        raise BadValue(problem, (empty & ~may_be_empty).argmax())
    flags[empty] = True
    return flags


def check_observed_mask(inputs: Arrays, spaces: Spaces, may_be_empty: ndarray) -> None:
    """The mask in the observation must leave an action, with the "action_mask" if there is one."""
    if spaces.mask_leaves:
        flags = masks.observed(inputs, spaces.mask_leaves)
        read_mask(flags & inputs.get("action_mask", True), spaces, may_be_empty)
