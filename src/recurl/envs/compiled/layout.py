"""Where everything that one env needs lies in its row of a table of 8-byte words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy import ndarray

from recurl.envs.compiled.env import Variable, Variables
from recurl.envs.spaces import Spaces

_INT, _FLOAT, _BOOL = np.dtype(np.int64), np.dtype(float), np.dtype(bool)


@dataclass(frozen=True)
class Number:
    """A number in `word` itself: a float64, or else an int64."""

    word: int
    dtype: np.dtype = _INT
    is_writable: bool = True


@dataclass(frozen=True)
class Array:
    """A C-contiguous array whose address is in `word`. The lengths that are None follow it."""

    word: int
    dtype: np.dtype
    shape: tuple[int | None, ...]
    is_writable: bool = True


@dataclass(frozen=True)
class Random:
    """A NumPy generator. `word` holds the address of its `bitgen_t`, as in NumPy's C API."""

    word: int


@dataclass(frozen=True)
class Group:
    """Parts that are read by name: as attributes, or as the entries of a dict."""

    parts: tuple[tuple[str | int, "Part"], ...]
    is_dict: bool = False

    def __getitem__(self, name: str | int) -> Any:
        return dict(self.parts)[name]


Part = Number | Array | Random | Group | tuple["Part", ...]

LINE = "$line"
"""The part of `env` in which compiled code notes the line that it has reached."""


class Layout:
    """`row` has the parts that `program._advance` reads; `words` is its length."""

    def __init__(self, variables: Mapping[str, Variable], spaces: Spaces, use_masks: bool) -> None:
        self.words = 0
        self.variables = {name: self._variable(*variable) for name, variable in variables.items()}
        self.leaves = {leaf.name: self._array(leaf.dtype, leaf.shape) for leaf in spaces.leaves}
        space, size = spaces.action, spaces.action_size
        # The functions get actions in 64 bits, in which NumPy and Numba compute alike.
        wide = self._array(_FLOAT if isinstance(space, Box) else _INT, (size,))
        shaped = Array(wide.word, wide.dtype, space.shape or ())
        mask = self.variables.get("action_mask") if use_masks else None
        mask = mask or self._array(_BOOL, (0,))
        assert isinstance(mask, Array)
        success = self.variables.get("is_success") or self._number()
        parts: dict[str, Part] = {
            "env": Group((*self.variables.items(), (LINE, self._number()))),
            "obs": _grouped(spaces.nest(self.leaves)),
            "rng": Random(self._take()),
            "given_action": self._array(np.dtype(space.dtype), (size,)),
            "wide_action": wide,
            "action": self._number() if isinstance(space, Discrete) else shaped,
            "reward": self._array(_FLOAT, (1,)),
            "terminated": self._array(_BOOL, (1,)),
            "truncated": self._array(_BOOL, (1,)),
            "success": self._array(np.dtype(np.int8), (1,)),
            "action_mask": self._array(_BOOL, mask.shape),
            "own_mask": mask,
            "own_success": Number(success.word),
            "words": self._list(_INT),  # the row itself
            "logged": self._list(_INT),  # the words that `log_info` names
            # These two keep as many of the latest call's `steps` as they have room for.
            "past_logged": self._list(_INT),
            "past_actions": self._list(np.dtype(space.dtype)),
        }
        for name in ("first_success", "elapsed", "limit", "ended", "waiting", "failure", "steps"):
            parts[name] = self._number()
        self.row = Group(tuple(parts.items()))

    def _variable(
        self, dtype: np.dtype, shape: tuple[int | None, ...], is_state: bool
    ) -> Number | Array:
        if shape:
            return Array(self._take(1 + shape.count(None)), dtype, shape, is_state)
        return Number(self._take(), dtype, is_state)

    def _number(self) -> Number:
        return Number(self._take())

    def _array(self, dtype: np.dtype, shape: tuple[int | None, ...]) -> Array:
        return Array(self._take(), dtype, shape)

    def _list(self, dtype: np.dtype) -> Array:
        return Array(self._take(2), dtype, (None,))

    def _take(self, words: int = 1) -> int:
        self.words += words
        return self.words - words


class RowVariables:
    """An env's variables once they live in a row, so that Python and compiled code share them."""

    __slots__ = ("_arrays", "_parts", "_row")

    def __init__(self, row: ndarray, parts: Mapping[str, Number | Array], values: object) -> None:
        for name, value in (("_row", row), ("_parts", parts), ("_arrays", {})):
            object.__setattr__(self, name, value)
        for name in parts:
            setattr(self, name, getattr(values, name))

    def __getattr__(self, name: str) -> Any:
        if (part := self._parts.get(name)) is None:
            raise AttributeError(f"The env has no {name!r} in its state or constants.")
        if isinstance(part, Array):
            return self._arrays[name]
        value = numbers(self._row, part).item()
        return bool(value) if part.dtype == bool else value

    def __setattr__(self, name: str, value: Any) -> None:
        part = self._parts[name]
        if isinstance(part, Number):
            numbers(self._row, part)[...] = value
            return
        array = self._arrays[name] = np.require(value, part.dtype, ["C", "A"])  # kept alive
        if None in part.shape and array.ndim == len(part.shape):
            self._row[part.word + 1 :][: array.ndim] = array.shape
        elif array.shape != part.shape:
            raise ValueError(f"The env's {name} must keep its shape {part.shape}.")
        self._row[part.word] = array.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds plain values, and no addresses."""
        declared = {
            k: Variable(p.dtype, getattr(p, "shape", ()), True) for k, p in self._parts.items()
        }
        return Variables, (declared,), {name: getattr(self, name) for name in self._parts}


def numbers(table: ndarray, part: Number) -> ndarray:
    """A view of `part` in every row of `table`."""
    words = table[..., part.word]
    return words.view(float) if part.dtype == float else words


def _grouped(nested: Any) -> Part:
    if isinstance(nested, dict):
        return Group(tuple((key, _grouped(part)) for key, part in nested.items()), is_dict=True)
    return tuple(map(_grouped, nested)) if isinstance(nested, tuple) else nested
