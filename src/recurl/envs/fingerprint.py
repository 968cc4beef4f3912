"""Tells one env from another, and an env from its earlier self, by the data that it holds.

Only attributes are read, a few levels deep, and an object of unknown kind counts by its class.
"""

import dis
import functools
import itertools
import os
import re
import sys
import time
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from recurl import credentials
from recurl.envs.adapters.sb3 import FromVecEnv
from recurl.envs.compiled import CompiledEnv
from recurl.envs.layers import layers_of_first
from recurl.envs.randomness import generator_state

COMPARED = 4  # copies of an env, to find the attributes that differ between them anyway
_DEPTH = 5  # containers and objects within each other
_MOST_VALUES = 5_000  # under one attribute
_MOST_ITEMS = 500  # of a container, evenly spread
_MOST_ENTRIES = 2**17  # of an array, likewise
_PRINTED = ("datetime", "decimal", "fractions")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


def fingerprint(envs: Sequence[Any], recipe: object, kwargs: Mapping[str, Any]) -> str:
    """Of new `envs`, which are copies of each other. It is the same in every process.

    `recipe` is their id, or the function that made them. No credential enters it.
    """
    classes = [_Reader().of_class(type(layer)) for layer in layers_of_first(envs[0])]
    if isinstance(recipe, str):
        found = surroundings(envs[0]) | {"id": _Reader().read([recipe.rpartition(":")[2], kwargs])}
    else:
        first, *others = map(attributes, envs[:COMPARED])
        found = {k: v for k, v in first.items() if all(repr(o.get(k)) == repr(v) for o in others)}
        found = {k: v for k, v in found.items() if not _is_the_time(v)}
        if len(found) < len(first):  # the rest is drawn or counted, by rules that the code has
            found["code"] = _Reader().read(getattr(recipe, "__code__", None))
    # A credential is known by the last part of its name.
    named = [{name.rpartition(".")[2]: found[name]} for name in sorted(found)]
    text = repr(credentials.masked([classes, *named]))
    return f"{_checksum(credentials.without(credentials.found_in(kwargs), text)):08x}"


def attributes(env: Any, is_closed: bool = False) -> dict[str, Any]:
    """A summary of each attribute of `env` and its wrappers, and of its `surroundings`."""
    stack = layers_of_first(env)
    return surroundings(env, is_closed) | {
        f"{type(layer).__name__}.{name}": _Reader(stack, is_closed=is_closed).read(value)
        for layer in stack
        for name, value in _own_values(layer).items()
    }


def surroundings(env: Any, is_closed: bool = False) -> dict[str, Any]:
    """A summary of each global and class attribute that the user's env reads as it runs."""
    stack = layers_of_first(env)
    found: dict[str, Any] = {}
    for layer in stack:
        methods = [f for name, f in _methods(type(layer)).items() if name != "__init__"]
        names = {name for method in methods for name in method.__code__.co_names}
        for method in methods:
            found |= _inputs(method, False)
        for owner in filter(_is_users, reversed(type(layer).__mro__)):
            shared = {name: vars(owner)[name] for name in names & vars(owner).keys()}
            found |= {f"{owner.__name__}.{k}": v for k, v in shared.items() if _is_data(v)}
    return {name: _Reader(stack, is_closed=is_closed).read(value) for name, value in found.items()}


def position(env: Any) -> int:
    """Changes when `env` is stepped or reset."""
    stack = layers_of_first(env)
    resets = env.count_resets() if isinstance(env, FromVecEnv) else 0
    values = (value for layer in stack for value in _own_values(layer).values())
    return _checksum([resets, *(_Reader(stack, has_states=True).read(x, 0) for x in values)])


def inputs_checksum(*recipe: object, has_states: bool = False) -> int:
    """Of all that an env would be made from. `has_states` adds generators and iterators."""
    return _checksum([_Reader(has_states=has_states).read(part, 2 * _DEPTH) for part in recipe])


def checksums(summaries: Mapping[str, Any]) -> dict[str, int]:
    return {name: _checksum(summary) for name, summary in summaries.items()}


class _Reader:
    """Turns a value into plain data. It skips the `known` objects, and those that it has seen.

    An env that `is_closed` may hold arrays whose memory its simulator has freed.
    """

    def __init__(
        self, known: Sequence[object] = (), has_states: bool = False, is_closed: bool = False
    ) -> None:
        self._seen = {id(value): value for value in known}
        self._has_states, self._is_closed, self._left = has_states, is_closed, _MOST_VALUES

    def read(self, value: Any, depth: int = _DEPTH) -> Any:
        self._left -= 1
        if isinstance(value, str | bytes | int | float | range | None):
            return value
        if id(value) in self._seen or self._left < 0:
            return None
        try:
            if (leaf := self._leaf(value)) is not None or depth <= 0:
                return leaf
            if not isinstance(value, tuple):  # equal tuples may or may not be one object
                self._seen[id(value)] = value
            return [type(value).__name__, self._parts(value, depth - 1)]
        except Exception:  # any object may lie here, and it is not the env's fault
            return type(value).__name__

    def of_class(self, kind: type) -> Any:
        return [kind.__name__, *(self.read(method.__code__) for method in _methods(kind).values())]

    def _leaf(self, value: Any) -> Any:
        package = _package(type(value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            is_unsafe = self._is_closed and not _owns_memory(value)
            return value.shape if is_unsafe else _sampled(value)
        if package == "torch" and hasattr(value, "is_cpu"):
            if self._is_closed and value.is_shared():  # workers see what is written to it
                return tuple(value.shape)
            return _sampled((value if value.is_cpu else value.sum()).detach().float().cpu().numpy())
        if isinstance(value, np.generic | os.PathLike) or package in _PRINTED:
            return str(value)
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            return value.__name__
        if isinstance(value, itertools.count):
            return self._has_states and repr(value)
        return (self._has_states and state) if (state := generator_state(value)) else None

    def _parts(self, value: Any, depth: int) -> Any:
        read, package = functools.partial(self.read, depth=depth), _package(type(value))
        if isinstance(value, dict):
            keys = _spread(list(value))
            return len(value), {
                k if type(k) is str else repr(read(k)): read(value[k]) for k in keys
            }
        if isinstance(value, list | tuple | deque | np.ndarray):
            return len(value), [read(item) for item in _spread(list(value))]
        if isinstance(value, set | frozenset):
            return len(value), [read(item) for item in _spread(sorted(value, key=repr))]
        if isinstance(value, types.CodeType):
            return value.co_code.hex(), read(value.co_consts, depth=_DEPTH), value.co_names
        if isinstance(value, types.FunctionType):
            code = value.__code__ if _is_users(value) else value.__qualname__
            return read(code), read(_inputs(value, self._has_states))
        if isinstance(value, types.MethodType):
            return read(value.__func__), read(value.__self__)
        if isinstance(value, functools.partial):
            return read(value.func), read(value.args), read(value.keywords)
        if isinstance(value, type):
            owners = filter(_is_users, value.__mro__)
            data = {k: v for owner in owners for k, v in vars(owner).items() if _is_data(v)}
            shared = {name: item for name, item in data.items() if not name.startswith("__")}
            return value.__name__, read(shared), read(_methods(value))
        if isinstance(value, Iterator):
            if not self._has_states:
                return None
            frame = getattr(value, "gi_frame", None)
            return read(dict(frame.f_locals) if frame else value.__reduce__()[1:])
        if isinstance(value, Space):  # which makes its generator when it first samples
            return read({k: v for k, v in vars(value).items() if k != "_np_random"})
        if package in ("pandas", "polars") and hasattr(value, "shape"):
            return read(np.asarray(value))
        if hasattr(type(value), "named_parameters"):
            return read(dict(value.named_parameters()))
        is_standard = package in sys.stdlib_module_names  # a pipe or a lock differs every time
        is_open = not is_standard or type(value).__name__.endswith("Namespace")
        return read(vars(value)) if is_open else None


def _inputs(function: types.FunctionType, with_own: bool) -> dict[str, Any]:
    """What `function` reads from outside: of `args.size`, only that attribute of `args`.

    Globals that it assigns itself count only `with_own`; those of installed packages never do.
    """
    scope = dict(function.__globals__) if _is_users(function) else {}
    found: dict[str, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType() and name != "__class__":
            scope[name] = cell.cell_contents
    loads, stores = _names_in(function.__code__)
    for name, attribute in loads:
        if name in scope and (with_own or name not in stores):
            value = scope[name]
            held = vars(value) if type(value).__dictoffset__ else {}
            if attribute in held and (_is_users(value) or not isinstance(value, types.ModuleType)):
                found[f"{name}.{attribute}"] = held[attribute]
            else:
                found[name] = value
    defaults = function.__defaults__ or function.__kwdefaults__
    own = {f"the defaults of {function.__name__}": (function.__defaults__, function.__kwdefaults__)}
    return found | own if defaults else found


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[list[tuple[str, str | None]], set[str]]:
    """The outer names that `code` loads, each with the attribute taken of it; and those stored."""
    loads: list[tuple[str, str | None]] = []
    stores = set()
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if this.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loads.append(
                (this.argval, following.argval if following.opname == "LOAD_ATTR" else None)
            )
        elif this.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            stores.add(this.argval)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        loads, stores = loads + _names_in(inner)[0], stores | _names_in(inner)[1]
    return loads, stores


def _methods(kind: type) -> dict[str, types.FunctionType]:
    """Those that the user wrote."""
    return {
        name if owner is kind or name == "__init__" else f"{owner.__name__}.{name}": method
        for owner in filter(_is_users, reversed(kind.__mro__))
        for name, value in vars(owner).items()
        for method in [getattr(value, "__func__", None) or getattr(value, "fget", value)]
        if isinstance(method, types.FunctionType)
    }


def _own_values(layer: Any) -> dict[str, Any]:
    declared = layer._declared if isinstance(layer, CompiledEnv) else ()
    own = {name: value for name, value in vars(layer).items() if name != "_cached_spec"}
    return own | {name: getattr(layer, name, None) for name in declared}


def _is_users(thing: Any) -> bool:
    """Whether a module, class or function is neither recurl's nor an installed package's."""
    name = (
        thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", "")
    )
    package, file = str(name).partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
    is_installed = package in sys.stdlib_module_names or _INSTALLED.search(str(file))
    return package != "recurl" and not is_installed


def _is_the_time(value: object) -> bool:
    return isinstance(value, float) and abs(value - time.time()) < 3600


def _is_data(value: object) -> bool:
    return not hasattr(type(value), "__get__")


def _package(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]  # SWIG's types have none


def _owns_memory(array: np.ndarray) -> bool:
    return array.base is None or (isinstance(array.base, np.ndarray) and _owns_memory(array.base))


def _sampled(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, zlib.crc32(array.flat[:: 1 + array.size // _MOST_ENTRIES].tobytes())


def _spread(items: list[Any]) -> list[Any]:
    return items[:: 1 + len(items) // _MOST_ITEMS]


def _checksum(summary: object) -> int:
    return zlib.crc32(repr(summary).encode(errors="replace"))
