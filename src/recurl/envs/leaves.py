"""The arrays that a space is made of."""

import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy import ndarray

from recurl.errors import RecurlError

Arrays = dict[str, ndarray]
LeafSpace = Box | Discrete | MultiDiscrete | MultiBinary
Path = tuple[str | int, ...]


class Words(MultiBinary):
    """A text of up to `most` words. Each takes 16 flags: the low bits of its CRC-32.

    So there is no vocabulary to keep, and no word is unknown.
    """

    BITS = 16

    def __init__(self, most: int) -> None:
        super().__init__(most * self.BITS)

    @staticmethod
    def split(text: object) -> list[str]:
        return re.findall(r"\w+", (text.decode() if isinstance(text, bytes) else str(text)).lower())

    def encode(self, texts: Any) -> Any:
        """A text, or an array [...] of texts -> flags [..., 16 * most]. Flags stay as they are."""
        if isinstance(texts, str):
            return _flags(texts, self.shape[0])
        array = np.asarray(texts)
        if array.dtype.kind not in "USO":
            return texts
        rows = [_flags(text, self.shape[0]) for text in array.flat]
        return np.reshape(rows, (*array.shape, self.shape[0]))


@functools.lru_cache(1024)
def _flags(text: object, size: int) -> ndarray:
    words = Words.split(text)
    if len(words) * Words.BITS > size:
        raise RecurlError(f"{text!r} has more words than its space, {size // Words.BITS}.")
    codes = np.zeros(size // Words.BITS, "<u2")
    codes[: len(words)] = [zlib.crc32(word.encode()) % 2**Words.BITS for word in words]
    return np.unpackbits(codes.view(np.uint8), bitorder="little").view(np.int8)


@dataclass(frozen=True)
class Leaf:
    """One array of an observation or action. `name` spells its `path`, such as `obs['goal'][0]`."""

    name: str
    path: Path
    space: LeafSpace
    shape: tuple[int, ...]
    dtype: np.dtype

    def pick(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise RecurlError(f"The observation has no {self.name}, as its space has.") from None
        return self.space.encode(observation) if type(self.space) is Words else observation

    def read(self, value: Any, shape: tuple[int, ...]) -> ndarray:
        """A copy of `value` in the leaf's dtype; an error unless it is numbers of that shape."""
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                raise TypeError
        except (TypeError, ValueError):
            raise RecurlError(f"{self.name} must be numbers, not {value!r:.80}.") from None
        if array.shape != shape:
            raise RecurlError(f"{self.name} must have shape {shape}, not {array.shape}.")
        if self.dtype.kind == "f" or array.dtype == self.dtype:
            return array.astype(self.dtype, order="C")
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype, order="C")
        if (lost := cast != array).any():
            found = "NaN" if np.isnan(array[lost][0]) else array[lost][0]
            raise RecurlError(f"{self.name} holds {found}, but its space has dtype {self.dtype}.")
        return cast


def codes(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[ndarray, ndarray]:
    """How many values each entry of a discrete space has, and its lowest; both flat."""
    if isinstance(space, MultiBinary):
        size = int(np.prod(space.shape))
        return np.full(size, 2, np.int64), np.zeros(size, np.int64)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(np.int64), np.ravel(space.start).astype(np.int64)


def leaves(space: Space, root: str, path: Path = ()) -> Iterator[Leaf]:
    """The arrays of a space, in its own order. Their names begin with `root`."""
    name = root + "".join(f"[{key!r}]" for key in path)
    if isinstance(space, Dict | Tuple):
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            if not isinstance(key, str | int):
                raise RecurlError(f"The keys of {name} must be strings, unlike {key!r}.")
            yield from leaves(child, root, (*path, key))
    elif isinstance(space, LeafSpace):
        dtype: np.dtype = np.dtype(space.dtype)
        if dtype.itemsize > 8 or (dtype.kind == "u" and dtype.itemsize > 1):  # torch lacks these
            dtype = np.promote_types(dtype, np.int8) if dtype.kind == "u" else np.dtype(float)
        yield Leaf(name, path, space, tuple(space.shape or ()), dtype)
    else:
        raise RecurlError(
            f"The space of {name}, {space}, is not supported. Wrap the env so that it has Box, "
            "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )


def nest(space: Space, values: Iterator[Any]) -> Any:
    """A value for each leaf, put into the dicts and tuples of the space."""
    if isinstance(space, Dict):
        return {key: nest(child, values) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(nest(child, values) for child in space)
    return next(values)
