"""Catches the values that would ruin training silently."""

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray

from recurl.envs.spaces import Arrays, Spaces, codes
from recurl.errors import RecurlError


class BadValue(RecurlError):
    """Something wrong in row `index` of a batch; the caller knows which env and step that is."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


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


def read_mask(mask: object, spaces: Spaces, may_be_empty: ndarray) -> ndarray:
    """An action mask as booleans [B, sum(choices)]: one flag for each value of each entry.

    A row that allows nothing is an error, unless nobody acts on it; then it allows everything.
    """
    flags, choices, batch = np.array(mask, bool), spaces.choices, len(may_be_empty)
    if choices is None:
        raise BadValue("an action mask needs discrete actions")
    if flags.size != batch * choices.sum():
        raise BadValue(
            f"the action mask must have {choices.sum()} flags, not {flags.size // batch}"
        )
    flags = flags.reshape(batch, -1)
    empty = ~np.logical_or.reduceat(flags, choices.cumsum() - choices, axis=1).all(1)
    if (empty & ~may_be_empty).any():
        raise BadValue("the action mask allows no action", (empty & ~may_be_empty).argmax())
    flags[empty] = True
    return flags
