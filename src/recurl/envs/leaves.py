"""The arrays that a space is made of."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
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


class Entities(Box):
    """A `Sequence` of up to `most` elements, as that many rows.

    A row is 1 and then the element's numbers, with its discrete values one-hot; or else all 0.
    """

    def __init__(self, sequence: Sequence, most: int) -> None:
        self.sequence, self.parts = sequence, list(leaves(sequence.feature_space, "element"))
        self.widths = [
            math.prod(part.shape) if _is_flat(part) else int(codes(part.space)[0].sum())  # type: ignore[arg-type]
            for part in self.parts
        ]
        if not 0 < most * sum(self.widths) <= 2**24:
            raise RecurlError(f"{most} elements of {sequence} have no numbers, or too many.")
        boxes = [isinstance(part.space, Box) for part in self.parts]
        self.is_number = np.repeat([False, *boxes], [1, *self.widths])  # by column
        dtypes = (part.dtype for part in self.parts if isinstance(part.space, Box))
        dtype = np.result_type(np.float32, *dtypes).type
        element = sequence.feature_space
        self._is_table = isinstance(element, Box) and len(element.shape) == 1
        super().__init__(-np.inf, np.inf, (most, len(self.is_number)), dtype)

    def __repr__(self) -> str:
        return f"{self.sequence} of up to {self.shape[0]}"

    def encode(self, value: Any) -> Any:
        """A list, or several -> rows [..., most, 1 + F]. Rows stay as they are."""
        if isinstance(value, ndarray) and value.shape[-2:] == self.shape:
            return value
        is_plain = self._is_table and type(value) is ndarray and value.dtype == self.dtype
        if is_plain and value.shape[1:] == self.parts[0].shape and len(value) <= self.shape[0]:
            rows = np.zeros(self.shape, self.dtype)  # the usual case, with fewer calls
            rows[: len(value), 0], rows[: len(value), 1:] = 1, value
            return rows
        try:
            arrays = self._arrays(value)
        except RecurlError as error:
            try:
                batch = [self._arrays(one) for one in value]
            except (RecurlError, TypeError):
                batch = []
            if not batch:
                raise error from None
            return np.stack(list(map(self._rows, batch)))
        return self._rows(arrays)

    def decode(self, rows: ndarray) -> Any:
        """The list that `encode` made these rows of."""
        rows, arrays = rows[rows[:, 0] > 0, 1:], []
        for part, block in zip(self.parts, np.hsplit(rows, np.cumsum(self.widths)), strict=False):
            if not _is_flat(part):
                counts, start = codes(part.space)  # type: ignore[arg-type]
                block = (
                    block.nonzero()[1].reshape(-1, len(counts)) + start + counts - counts.cumsum()
                )
            arrays.append(block.reshape(len(rows), *part.shape).astype(part.space.dtype))
        element = self.sequence.feature_space
        if self.sequence.stack:
            return nest(element, iter(arrays))
        return tuple(nest(element, iter(values)) for values in zip(*arrays, strict=True))

    def _arrays(self, value: Any) -> list[ndarray]:
        """For each part of the elements, its values [count, *part.shape]."""
        is_stacked = self.sequence.stack or not self.parts[0].path
        try:
            found = [
                part.pick(value) if is_stacked else [part.pick(element) for element in value]
                for part in self.parts
            ]
            count = len(found[0])
        except TypeError:
            raise RecurlError(f"This is no list of {self.sequence}: {value!r:.80}.") from None
        return [
            part.read(values if count else np.zeros((0, *part.shape)), (count, *part.shape))
            for part, values in zip(self.parts, found, strict=True)
        ]

    def _rows(self, arrays: list[ndarray]) -> ndarray:
        if (count := len(arrays[0])) > self.shape[0]:
            raise RecurlError(
                f"A list has {count} elements, but max_entities is {self.shape[0]}. Train with a "
                "higher one, or have the env leave out the elements that matter least."
            )
        rows, at = np.zeros(self.shape, self.dtype), 1
        rows[:count, 0] = 1
        for part, array, width in zip(self.parts, arrays, self.widths, strict=True):
            block, at = rows[:count, at : at + width], at + width
            array = array.reshape(count, math.prod(part.shape))
            if _is_flat(part):
                block[...] = array
                continue
            counts, start = codes(part.space)  # type: ignore[arg-type]
            if ((array < start) | (array >= start + counts)).any():
                raise RecurlError(f"A list's {part.name} lies outside its space, {part.space}.")
            np.put_along_axis(block, array - start + counts.cumsum() - counts, 1, 1)
        return rows


_ENCODED = Words, Entities


def _is_flat(leaf: "Leaf") -> bool:
    return isinstance(leaf.space, Box | MultiBinary)


def with_entities(space: Space, most: int) -> Space:
    """`space` with `Entities` for each `Sequence`."""
    if isinstance(space, Dict):
        return Dict([(key, with_entities(child, most)) for key, child in space.items()])
    if isinstance(space, Tuple):
        return Tuple([with_entities(child, most) for child in space])
    return Entities(space, most) if isinstance(space, Sequence) else space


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
        return self.space.encode(observation) if isinstance(self.space, _ENCODED) else observation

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
    elif isinstance(space, Sequence) and root == "obs":
        raise RecurlError(
            f"{name} is a list, so pass max_entities: the most elements that it may have. "
            "That is for Gymnasium envs, and not yet for those of several agents."
        )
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
