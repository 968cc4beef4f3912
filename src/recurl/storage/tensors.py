"""Safetensors files, written and read piece by piece: a replay must not be in memory twice."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

_PIECE = 16 * 2**20  # bytes


def write(file: IO[bytes], tensors: dict[str, Tensor]) -> str:
    """Writes a safetensors file, and returns its checksum.

    The library's own writer needs a contiguous copy of each tensor, and makes a private file.
    """
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so all align
    names = {dtype: _name_of(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
    entries, end = {}, 0
    for key, tensor in tensors.items():
        offsets = end, (end := end + tensor.nbytes)
        entries[key] = dict(dtype=names[tensor.dtype], shape=tensor.shape, data_offsets=offsets)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    pieces = (_bytes(tensor[index]) for tensor in tensors.values() for index in _pieces(tensor))
    digest = hashlib.sha256()
    for data in itertools.chain([len(header).to_bytes(8, "little"), header], pieces):
        file.write(data)
        digest.update(data)
    return digest.hexdigest()


def mapped(path: Path) -> dict[str, Tensor]:
    """A file's tensors, read only as they are used. `copy_into` knows where each came from."""
    tensors = load_file(path)
    for name, tensor in tensors.items():
        vars(tensor)["origin"] = path, name
    return tensors


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target[:] = source`. Of a `mapped` source, one piece at a time is in memory."""
    origin = vars(source).get("origin")
    if origin is None or source.shape != target.shape:
        target[:] = source
        return
    for index in _pieces(source):
        with safe_open(origin[0], "pt") as file:  # what was read leaves memory with this mapping
            target[index] = file.get_tensor(origin[1])[index]


def _pieces(tensor: Tensor) -> Iterator[tuple[Any, ...]]:
    """Indices that cover `tensor` in order, each of `_PIECE` bytes at most."""
    if tensor.nbytes <= _PIECE:
        yield (...,)
        return
    shape = tensor.shape
    sizes = [math.prod(shape[axis + 1 :]) * tensor.itemsize for axis in range(len(shape))]
    axis = next(axis for axis, size in enumerate(sizes) if size <= _PIECE)
    rows = _PIECE // sizes[axis]
    for outer in itertools.product(*map(range, shape[:axis])):
        yield from ((*outer, slice(row, row + rows)) for row in range(0, shape[axis], rows))


def _bytes(tensor: Tensor) -> Any:
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype)
    copy.view(tensor.shape).copy_(tensor)
    return copy.view(torch.uint8).numpy().data if len(copy) else b""


def _name_of(dtype: torch.dtype) -> str:
    """As the installed safetensors spells it; so only what that can read is written."""
    sample = save({"x": torch.zeros(1, dtype=dtype)})
    return json.loads(sample[8 : -dtype.itemsize])["x"]["dtype"]
