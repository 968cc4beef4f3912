"""Everything that an env's functions read from outside: helpers, globals and closures.

Compiling freezes these, so code is reused only while they are the same.
"""

import builtins
import dis
import hashlib
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names}
_LARGEST_FROZEN = 10**6  # bytes; Numba reads larger arrays, and strided ones, where they lie
_MISSING = object()


class Sources:
    """`functions` are the given ones and all their helpers; equal `digest`s mean equal code."""

    def __init__(self, *roots: FunctionType) -> None:
        self.functions: list[FunctionType] = []
        self._roots = roots
        self._callees: dict[FunctionType, set[FunctionType]] = {}
        self._callers: list[FunctionType] = []
        self._readings: list[tuple[Callable[[], Any], Any]] = []
        self._arrays: list[tuple[ndarray, bytes]] = []
        self.digest = hashlib.sha256(repr(self._describe(roots, ())).encode()).hexdigest()

    def have_changed(self) -> bool:
        return any(read() is not value for read, value in self._readings) or any(
            array.tobytes() != content for array, content in self._arrays
        )

    def is_recursive(self, function: FunctionType) -> bool:
        """Whether it may come to call itself."""
        reached = set(self._callees[function])
        for _ in self.functions:
            reached = reached.union(*(self._callees[callee] for callee in reached))
        return function in reached

    def rebuilt(self, compile_: Callable[[FunctionType, int], Any]) -> list[Any]:
        """The given functions, with each function replaced by `compile_(a copy of it, index)`."""
        copies = [_unbound_copy(function) for function in self.functions]
        compiled = [compile_(copy, index) for index, copy in enumerate(copies)]

        def replaced(value: Any, names: tuple[str, ...]) -> Any:
            if function := _own_function(value):
                return compiled[self.functions.index(function)]
            if not _is_own_module(value):
                return value
            module = ModuleType(value.__name__)
            for name in set(names) & set(vars(value)):
                others = tuple(other for other in names if other != name)
                setattr(module, name, replaced(vars(value)[name], others))
            return module

        for function, copy in zip(self.functions, copies, strict=True):
            globals_, names = _names(function.__code__)
            for name in set(globals_) & set(function.__globals__):
                copy.__globals__[name] = replaced(function.__globals__[name], names)
            for old, new in zip(function.__closure__ or (), copy.__closure__ or (), strict=True):
                new.cell_contents = replaced(old.cell_contents, names)
        return [replaced(root, ()) for root in self._roots]

    def _read(self, read: Callable[[], Any], names: tuple[str, ...]) -> Any:
        self._readings.append((read, value := read()))
        return None if value is _MISSING else self._describe(value, names)

    def _describe(self, value: Any, names: tuple[str, ...]) -> Any:
        """`names` are the attributes that the reading function uses, perhaps of a module."""
        if function := _own_function(value):
            return self._describe_function(function)
        if _is_own_module(value):
            return [
                (name, self._read(partial(getattr, value, name), names[:at] + names[at + 1 :]))
                for at, name in enumerate(names)
                if name in vars(value)
            ]
        if isinstance(value, CodeType):
            constants = self._describe(value.co_consts, ())
            place = value.co_filename, list(value.co_lines()), value.co_exceptiontable
            return value.co_code, constants, value.co_names, value.co_varnames, place
        if isinstance(value, tuple):
            return getattr(value, "_fields", ()), [self._describe(part, names) for part in value]
        if isinstance(value, ndarray):
            if value.nbytes > _LARGEST_FROZEN or not value.flags.forc:
                return value.__array_interface__
            self._arrays.append((value, content := value.tobytes()))
            return value.dtype, value.shape, value.strides, hashlib.sha256(content).digest()
        if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
            return type(value), value
        if isinstance(value, ModuleType):
            return value.__name__
        return id(value)  # `_readings` keeps it alive

    def _describe_function(self, function: FunctionType) -> Any:
        if self._callers:
            self._callees[self._callers[-1]].add(function)
        if function in self.functions:
            return self.functions.index(function)
        self.functions.append(function)
        self._callees[function] = set()
        self._callers.append(function)
        globals_, names = _names(function.__code__)
        reads: list[Callable[[], Any]] = [
            partial(getattr, function, "__code__"),
            partial(getattr, function, "__defaults__"),
            *(partial(function.__globals__.get, name, _MISSING) for name in globals_),
            *(partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()),
        ]
        described = [self._read(read, names) for read in reads]
        self._callers.pop()
        return described


def with_neighbours(*roots: FunctionType) -> list[FunctionType]:
    """`roots`, and the functions of their own modules that they call, directly or not."""
    found = list(roots)
    for function in found:
        read = [function.__globals__.get(name) for name in _names(function.__code__)[0]]
        helpers = filter(None, map(_own_function, read))
        found += [f for f in helpers if f.__globals__ is function.__globals__ and f not in found]
    return found


@lru_cache
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals, and the attributes, that `code` and the functions within it read."""
    steps = list(dis.get_instructions(code))
    globals_ = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for inner in (_names(value) for value in code.co_consts if isinstance(value, CodeType)):
        globals_.update(inner[0])
        attributes.update(inner[1])
    return tuple(sorted(globals_)), tuple(sorted(attributes))


def _own_function(value: Any) -> FunctionType | None:
    """The Python function behind `value`, unless Numba brings its own version of it."""
    if type(value).__module__.startswith("numba."):  # it is compiled anew, with bounds checked
        value = getattr(value, "py_func", None)
    is_own = isinstance(value, FunctionType) and not _is_library(value.__module__ or "")
    return value if is_own else None


def _is_own_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not _is_library(value.__name__)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _unbound_copy(function: FunctionType) -> FunctionType:
    """With globals and a closure of its own, both empty."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    namespace = {"__name__": __name__, "__builtins__": vars(builtins)}
    return FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
