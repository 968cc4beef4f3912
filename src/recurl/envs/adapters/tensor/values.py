"""Tensors, alone or in nested dicts and TensorDicts."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from recurl.errors import RecurlError


def loaded_torch() -> Any:
    return sys.modules["torch"]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [tensor for part in value.values() for tensor in tensors_in(part)]
    return [value] if is_tensor(value) else []


def map_tensors(function: Callable[[Any], Any], value: Any, *also: type) -> Any:
    """`function` of each tensor, or each of the types `also`, in nested mappings and tuples."""
    if isinstance(value, Mapping):
        return {key: map_tensors(function, part, *also) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map_tensors(function, part, *also) for part in value)
    return function(value) if isinstance(value, also) or is_tensor(value) else value


def to_numpy(value: Any) -> Any:
    """With an array for each tensor, which may share its memory."""
    return map_tensors(_array, value)


def _array(tensor: Any) -> np.ndarray:
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_half else tensor).numpy(force=True)


def space_of(batch: Any, size: int, name: str = "obs") -> Space:
    """Of one env's part of a `batch` of observations. All but bytes are read as floats."""
    if isinstance(batch, Mapping):
        return Dict({k: space_of(part, size, f"{name}[{k!r}]") for k, part in batch.items()})
    shape = tuple(checked(name, batch).shape)
    if shape[:1] != (size,):
        raise RecurlError(f"{name} must have a row for each of {size} envs, not shape {shape}.")
    kind = str(batch.dtype).removeprefix("torch.")
    if kind == "uint8":
        return Box(0, 255, shape[1:], np.uint8)
    low, high = (0, 1) if kind == "bool" else (-np.inf, np.inf)
    return Box(low, high, shape[1:], np.float64 if kind == "float64" else np.float32)


def checked(name: str, value: Any) -> Any:
    if not is_tensor(value):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise RecurlError(
            f"A tensor env must give {name} as a torch tensor, not a {kind}. "
            "An env that works in NumPy should be a gymnasium.vector.VectorEnv."
        )
    return value
