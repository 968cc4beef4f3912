"""Follows values through all of an env's functions, to learn what Numba's types do not say.

Numba has one int64 and one boolean, where the Python form has Python's numbers and NumPy's. Two of
Python's flags add up to 2, and two of NumPy's to True; `cells[0] + 1` stays as narrow as the array.
So each variable gets a set of *kinds*, which grows until nothing changes:

- a class, such as `int` or `np.uint8`, for a number;
- `(index, kind)` for an item of a tuple, or with the index None for any item;
- `OBSERVATION` for `obs` and its parts.

A variable with no kind is unknown, and is left to `replay`.
"""

import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.np.numpy_support import as_dtype

from recurl.envs.compiled.checks import REAL, Typed, operation
from recurl.envs.compiled.env import place, refuse_rebinding
from recurl.envs.compiled.lowering import RandomType
from recurl.errors import RecurlError

OBSERVATION = "obs"
_PYTHONS = {types.Boolean: bool, types.Integer: int, types.Float: float}

Kinds = set[Any]
Compiled = tuple[FunctionType, tuple[Any, ...]]  # a function and its argument types


class Flow:
    """`roots` has the index of the argument `obs` for each of `reset` and `step`."""

    def __init__(self, roots: dict[Compiled, int]) -> None:
        self._scopes: dict[Compiled, _Scope] = {}
        for root, observation in roots.items():
            given = self._scope(root).given
            for index, type_ in enumerate(root[1]):
                given[index] |= {OBSERVATION} if index == observation else _pythons(type_)
        known = -1
        while known < (known := sum(scope.size() for scope in self._scopes.values())):
            for scope in list(self._scopes.values()):
                scope.spread()

    def narrow(self) -> dict[int, dict[Any, dict[int, np.dtype]]]:
        """`Unit.narrow` by the function's index. It refuses what can only be a mistake."""
        found: dict[int, Any] = defaultdict(dict)
        for (function, arguments), scope in self._scopes.items():
            scope.check_observation()
            dtypes = enumerate(map(scope.narrow, scope.typed.operations()))
            if narrow := {index: dtype for index, dtype in dtypes if dtype is not None}:
                found[function.unit.index][arguments] = narrow  # type: ignore[attr-defined]
        return found

    def _scope(self, compiled: Compiled) -> "_Scope":
        if compiled not in self._scopes:
            self._scopes[compiled] = _Scope(self, *compiled)
        return self._scopes[compiled]


class _Scope:
    """The kinds in one function, over all of its calls."""

    def __init__(self, flow: Flow, function: Any, arguments: tuple[Any, ...]) -> None:
        self._flow, self._function = flow, function
        self.typed: Typed = function.unit.typed[arguments]
        self.given: dict[int, Kinds] = defaultdict(set)
        self.returned: Kinds = set()
        self._kinds: dict[str, Kinds] = defaultdict(set)

    def size(self) -> int:
        return 1 + sum(map(len, [*self.given.values(), *self._kinds.values(), self.returned]))

    def spread(self) -> None:
        for assignment in self.typed.assignments():
            target = assignment.target
            self._kinds[target.name] |= self._evaluate(assignment.value, self._type(target))
        for end in self._returns():
            self.returned |= self._of(end.value)

    def check_observation(self) -> None:
        """A helper that returns a value may work on a copy of what it was given."""
        if all(self._type(end.value) == types.none for end in self._returns()):
            code = self._function.__code__
            for index, kinds in self.given.items():
                if OBSERVATION in kinds:
                    refuse_rebinding(code, code.co_varnames[index])

    def narrow(self, expression: Any) -> np.dtype | None:
        """The dtype in which NumPy may compute this, if Numba's would give another result."""
        function, operands = operation(expression)  # type: ignore[misc]
        numbas = self.typed.calltypes[expression].return_type
        if not (isinstance(numbas, REAL) and (samples := self._samples(operands))):
            return None
        results = _results(function, samples)
        where = place(self._function.__code__, expression.loc.line)
        if not results:
            raise RecurlError(
                "NumPy cannot subtract or negate its flags, which comparing an array's entry "
                f"gives. Convert each with int(...) first.\n{where}"
            )
        if function is operator.invert and {type(x) for (x,) in samples} == {bool}:
            raise RecurlError(f"In Python, ~True is -2. Write `not`.\n{where}")
        dtypes = {np.dtype(kind) for kind in results if issubclass(kind, np.integer | np.bool_)}
        if dtypes := dtypes - {np.dtype(np.int64), as_dtype(numbas)}:
            return min(dtypes, key=lambda dtype: (dtype.kind != "b", dtype.itemsize, dtype.kind))
        is_single = len(operands) == 2 and _results(operator.mul, samples) == {np.float32}
        is_wider = any(self._type(operand) != types.float32 for operand in operands)
        return np.dtype(np.float32) if is_single and is_wider and numbas != types.float32 else None

    def _evaluate(self, value: Any, type_: Any) -> Kinds:
        if isinstance(value, ir.Var):
            return self._of(value)
        if isinstance(value, ir.Arg):
            return self.given[value.index]
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return _of_constant(value.value)
        if found := operation(value):
            if isinstance(type_, REAL):
                return _results(found[0], self._samples(found[1]))
            return self._of(found[1][0]) if value.op == "inplace_binop" else set()
        match getattr(value, "op", None):
            case "cast" | "iternext":
                return self._of(value.value)
            case "exhaust_iter" if isinstance(self._type(value.value), types.BaseTuple):
                return self._of(value.value)
            case "getiter" | "exhaust_iter":
                return _at(None, self._items(value.value))
            case "pair_first":
                return self._items(value.value)
            case "getitem" | "static_getitem":
                is_part = OBSERVATION in self._of(value.value) and not isinstance(type_, REAL)
                return {OBSERVATION} if is_part else self._items(value.value, value.index)
            case "build_tuple":
                return _tupled(map(self._of, value.items))
            case "build_list":
                return _at(None, set().union(*map(self._of, value.items)))
            case "getattr":
                fields = getattr(self._type(value.value), "fields", ())
                if value.attr in fields:
                    return self._items(value.value, list(fields).index(value.attr))
                return _pythons(type_)
            case "call":
                return self._call(value, type_)
        return set()

    def _call(self, call: Any, type_: Any) -> Kinds:
        callee, arguments = self._type(call.func), call.args
        dispatcher = getattr(getattr(callee, "dispatcher_type", callee), "dispatcher", None)
        if dispatcher is not None:
            return self._call_helper(dispatcher.py_func, call)
        function = getattr(callee, "typing_key", None)
        if function in (min, max, abs):
            is_sequence = not isinstance(self._type(arguments[0]), REAL)
            return set().union(*map(self._items if is_sequence else self._of, arguments))
        if function is enumerate:
            return _at(None, _tupled([{int}, self._items(arguments[0])]))
        if function is zip:
            return _at(None, _tupled(map(self._items, arguments)))
        if isinstance(callee, types.BoundFunction):
            method = str(function)
            if isinstance(callee.this, RandomType):
                return _numpys(type_) if "'integers'" in method else _pythons(type_)
            is_array = isinstance(callee.this, types.Array)
            return _pythons(type_) if "item" in method else _numpys(type_) if is_array else set()
        module = getattr(function, "__module__", None) or ""
        if function in (int, float, bool, len, round) or module == "math":
            return _pythons(type_)
        is_numpys = isinstance(callee, types.NumberClass) or isinstance(function, np.ufunc)
        return _numpys(type_) if is_numpys or module.startswith("numpy") else set()

    def _call_helper(self, function: Any, call: Any) -> Kinds:
        arguments = tuple(self.typed.calltypes[call].args)
        if not hasattr(function, "unit") or arguments not in function.unit.typed:
            return set()  # it is defined within a function, and Numba compiles it by itself
        scope = self._flow._scope((function, arguments))
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            given = dict(zip(parameters, call.args, strict=False)) | dict(call.kws)
            for index, (name, parameter) in enumerate(parameters.items()):
                kinds = self._of(given[name]) if name in given else _of_constant(parameter.default)
                scope.given[index] |= kinds
        return scope.returned

    def _items(self, variable: Any, index: Any = None) -> Kinds:
        type_ = self._type(variable)
        if isinstance(type_, types.Array):
            return _numpys(type_.dtype)
        if isinstance(type_, types.RangeType):
            return {int}
        is_known = isinstance(index, int) and isinstance(type_, types.BaseTuple)
        items = (kind for kind in self._of(variable) if isinstance(kind, tuple))
        return {kind for at, kind in items if not is_known or at in (None, index % len(type_))}

    def _samples(self, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
        """A number of each class that each operand may have, in all combinations."""
        if not all(isinstance(self._type(operand), REAL) for operand in operands):
            return []
        ones = ([k(1) for k in self._of(x) if isinstance(k, type)] for x in operands)
        return list(itertools.product(*ones))

    def _returns(self) -> list[Any]:
        ends = (block.terminator for block in self.typed.blocks.values())
        return [end for end in ends if isinstance(end, ir.Return)]

    def _of(self, variable: Any) -> Kinds:
        return self._kinds[variable.name]

    def _type(self, variable: Any) -> Any:
        return self.typed.typemap[variable.name]


def _results(function: Any, samples: Iterable[tuple[Any, ...]]) -> Kinds:
    """The installed NumPy is asked, since its rules have changed."""
    results = set()
    for operands in samples:
        if function is operator.invert and type(operands[0]) is bool:  # which Python warns of
            operands = (1,)
        try:
            with np.errstate(all="ignore"):
                results.add(type(function(*operands)))
        except TypeError:
            continue
    return results


def _pythons(type_: Any) -> Kinds:
    if isinstance(type_, types.BaseTuple):
        return _tupled(map(_pythons, type_))
    return {kind for numbas, kind in _PYTHONS.items() if isinstance(type_, numbas)}


def _numpys(type_: Any) -> Kinds:
    return {as_dtype(type_).type} if isinstance(type_, REAL) else set()


def _of_constant(value: Any) -> Kinds:
    if isinstance(value, tuple):
        return _tupled(map(_of_constant, value))
    is_number = type(value) in _PYTHONS.values() or isinstance(value, np.number | np.bool_)
    return {type(value)} if is_number else set()


def _at(index: int | None, kinds: Kinds) -> Kinds:
    return {(index, kind) for kind in kinds}


def _tupled(items: Iterable[Kinds]) -> Kinds:
    return set().union(*itertools.starmap(_at, enumerate(items)))
