"""What an env is, as far as can be seen from outside: to name it, and to tell it from another."""

import functools
import os
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_MOST_VALUES = 20_000  # that a checksum visits, the nearest first
_MOST_ITEMS = 500  # of a container, evenly spread
_MOST_ENTRIES = 10**6  # of an array, likewise
_NAMESPACES = ("SimpleNamespace", "Namespace")
_PRINTED = ("datetime", "decimal", "fractions")


class Outline(NamedTuple):
    name: str  # its id, or else its class
    checksum: int  # of its classes and what it held when it was new; 0 for an id
    package: str
    statistics: tuple[str, ...]  # the wrappers that keep running statistics


def outline(env: Any, is_by_id: bool = False) -> Outline:
    chain = list(layers(env))
    inner = chain[-1]
    return Outline(
        getattr(vars(inner).get("spec"), "id", None) or type(inner).__name__,
        0 if is_by_id else checksum(env),
        type(inner).__module__.partition(".")[0],
        tuple(dict.fromkeys(type(layer).__name__ for layer in chain if _keeps_statistics(layer))),
    )


def layers(env: Any) -> Iterator[Any]:
    """`env` and what it wraps; of a vector env in this process, the first."""
    while hasattr(env, "step") and hasattr(env, "__dict__"):
        yield env
        members = vars(env).get("envs")
        env = members[0] if isinstance(members, list) and members else wrapped(env)


def wrapped(env: Any) -> Any:
    """What a wrapper holds, be it Gymnasium's or PettingZoo's; None for any other env."""
    return vars(env).get("env", vars(env).get("aec_env"))


def checksum(thing: object) -> int:
    """Of the classes, code, text and numbers that `thing` holds, the same in every process."""
    total, waiting, seen = 0, deque([thing]), {}
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        value = waiting.popleft()
        if isinstance(value, str | bytes | int | float | range | np.generic | None):
            total = zlib.crc32(repr(value).encode(errors="replace"), total)
        elif id(value) not in seen:
            seen[id(value)] = value
            total = zlib.crc32(type(value).__name__.encode(), total)
            waiting.extend(_contents(value))
    return total


def _contents(value: Any) -> Iterable[Any]:
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, np.ndarray):
        entries = value.flat[:: 1 + value.size // _MOST_ENTRIES]
        return value.shape, list(entries) if value.dtype.hasobject else zlib.crc32(
            entries.tobytes()
        )
    if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        items = items[:: 1 + len(items) // _MOST_ITEMS]
        return len(value), *items, *(map(value.get, items) if isinstance(value, Mapping) else ())
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return (value.__name__,)
    if isinstance(value, os.PathLike) or package in _PRINTED:
        return (str(value),)
    if package in ("pandas", "polars", "torch") and hasattr(value, "shape"):
        return (value.detach().cpu().double().numpy() if package == "torch" else np.asarray(value),)
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    if is_standard and type(value).__name__ not in _NAMESPACES:
        return ()  # a pipe or a process differs every time
    return getattr(value, "__dict__", {}).values()


def _function_contents(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            continue


def _keeps_statistics(layer: Any) -> bool:
    is_frozen = not vars(layer).get("_update_running_mean", True)
    names = (type(value).__name__ for value in vars(layer).values())
    return not is_frozen and any(name.startswith("RunningMean") for name in names)
