"""Compiles the C function that steps a range of envs."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import warnings
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import callconv, errors
from numba.extending import intrinsic

from recurl.envs.compiled import interrupts
from recurl.envs.compiled.checks import LINES_PER_FUNCTION, REAL, Failure, Unit
from recurl.envs.compiled.env import RETURNS, place
from recurl.envs.compiled.flow import Compiled, Flow
from recurl.envs.compiled.layout import Layout, Number
from recurl.envs.compiled.lowering import WORD, GroupType, clear, row_at, type_of
from recurl.envs.compiled.passes import Pipeline, prepare
from recurl.envs.compiled.sources import Sources
from recurl.errors import RecurlError

logger = logging.getLogger("recurl")

_SIGNATURE = "int64(int64, int64, int64)"
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
_PROGRAMS: dict[str, "Program"] = {}  # never emptied: a caller may still hold an address


class Program:
    """`entry(table, start, stop)` steps those rows. It returns 1 if a function raised."""

    def __init__(self, sources: Sources, layout: Layout, key: str) -> None:
        self._sources, self._layout, self._key = sources, layout, key
        # Only the built-in tasks are known to read nothing that differs between processes.
        is_built_in = all(f.__module__.startswith("recurl.tasks.") for f in sources.functions)
        entry = None
        if is_built_in:
            with contextlib.suppress(Exception):  # no folder can be written, or a file is damaged
                entry = self._compile(cache=True)
        self._entry = entry or self._compile(cache=False)
        self.address: int = self._entry.address
        self.call = self._entry.ctypes

    listening = interrupts.Listening()

    def error(self, env: int, failure: int, noted_line: int) -> BaseException:
        """What an env has raised, and where."""
        cause = "it raised an exception"
        try:
            if failure != -1:
                _raiser()(failure)
        except Failure as error:
            cause, noted_line = error.args
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        index, line = divmod(noted_line, LINES_PER_FUNCTION)
        where = place(self._sources.functions[index].__code__, line)
        if cause == interrupts.CAUSE:
            return KeyboardInterrupt(f"Env {env} was interrupted here:\n{where}")
        return RecurlError(f"Env {env} failed with {cause}\n{where}")

    def _compile(self, cache: bool) -> Any:
        row, (reset, step) = self._layout.row, self._jitted({})
        with warnings.catch_warnings(action="ignore", category=errors.NumbaWarning):
            if not cache:
                logger.info("Compiling the env.")
                roots = {
                    self._check("reset", reset, "env", "obs", "rng"): 1,
                    self._check("step", step, "env", "action", "obs", "rng"): 2,
                }
                # A helper is compiled before its callers, which decide what it gets.
                if narrow := Flow(roots).narrow():
                    reset, step = self._jitted(narrow)
            names = {"_reset": reset, "_step": step, "_ROW": GroupType(row)}
            names["_BYTES"] = 8 * self._layout.words
            names["_IS_CHOICE"] = isinstance(row["action"], Number)
            names["_advance"] = numba.njit(self._bound(_advance, names), **_INNER)
            return numba.cfunc(_SIGNATURE, cache=cache)(self._bound(_entry, names))

    def _jitted(self, narrow: dict[int, Any]) -> list[Any]:
        def jit(function: Any, index: int) -> Any:
            is_recursive = self._sources.is_recursive(self._sources.functions[index])
            prepare(function, Unit(index, is_recursive, narrow.get(index, {})))
            function.__qualname__ += f"_{self._key}"  # machine code is linked by name
            return numba.njit(function, boundscheck=True, pipeline_class=Pipeline, **_INNER)

        return self._sources.rebuilt(jit)

    def _bound(self, template: Any, names: dict[str, Any]) -> FunctionType:
        function = FunctionType(template.__code__, globals() | names)
        function.__qualname__ += f"_{self._key}"  # which also names its files in the cache
        return function

    def _check(self, role: str, function: Any, *parts: str) -> Compiled:
        """Compiles one of the user's functions alone, so that an error is about it alone."""
        given = tuple(type_of(self._layout.row[part]) for part in parts)
        arguments = function.fold_argument_types(given, {})[1]
        try:
            function.compile(arguments)
        except Exception as error:
            raise RecurlError(self._refusal(str(error), function.py_func)) from None
        result = function.overloads[arguments].signature.return_type
        if role == "reset":
            is_right = result == types.none
        else:
            kinds = list(result) if isinstance(result, types.BaseTuple) else []
            is_right = len(kinds) == 3 and all(isinstance(kind, REAL) for kind in kinds)
        if not is_right:
            raise RecurlError(f"{RETURNS[role]}\n{place(function.py_func.__code__)}")
        return function.py_func, tuple(arguments)

    def _refusal(self, message: str, root: FunctionType) -> str:
        """Numba's message names the innermost place first, which may be in a helper."""
        message = re.sub(r"\x1b\[[0-9;]*m|Failed in nopython mode pipeline.*", "", message).strip()
        where = place(root.__code__)
        pattern = r'File "(.+?)", line (\d+)|Raised from (\S+) \((\d+)'
        for match in reversed(list(re.finditer(pattern, message))):
            file, line = filter(None, match.groups())
            for function in self._sources.functions:
                if os.path.abspath(function.__code__.co_filename) == os.path.abspath(file):
                    where = place(function.__code__, int(line))
        cause = re.split(r"\n\s*(?:File \"|During: |There are \d+ candidate)", message)[0]
        return (
            f"The env cannot be compiled: {' '.join(cause.split())[:400]}\n{where}\n"
            "Its functions may use numbers, arrays, tuples, rng, math, most of NumPy, and other "
            "such functions. To run it uncompiled, wrap it: gymnasium.Wrapper(env)."
        )


def program_for(sources: Sources, layout: Layout) -> Program:
    """Compiled once in a process, for as long as the functions and what they read are the same."""
    described = sources.digest, layout.row, _own_source(), numba.__version__, np.__version__
    key = hashlib.sha256(repr(described).encode()).hexdigest()[:24]
    if key not in _PROGRAMS:
        _PROGRAMS[key] = Program(sources, layout, key)
    return _PROGRAMS[key]


# Templates. `Program._compile` gives each copy of them its own values of these names.
_reset: Any
_step: Any
_ROW: Any
_BYTES: int
_IS_CHOICE: bool


def _entry(table: int, start: int, stop: int) -> int:
    for index in range(start, stop):
        row = row_at(_ROW, table + index * _BYTES)  # noqa: F821
        if not row.waiting:
            row.failure = _failure_of(_advance, row)
            if row.failure:
                return 1
    return 0


def _advance(row: Any) -> None:
    clear(row)
    if row.ended:
        row.elapsed, row.own_success = 0, row.first_success
        _reset(row.env, row.obs, row.rng)  # noqa: F821
        row.reward[0], row.terminated[0], row.truncated[0] = 0.0, False, False
    else:
        if _IS_CHOICE:  # noqa: F821
            row.action = row.given_action[0]
        else:
            for index in range(len(row.given_action)):
                row.wide_action[index] = row.given_action[index]
        reward, terminated, truncated = _step(row.env, row.action, row.obs, row.rng)  # noqa: F821
        row.elapsed += 1
        row.reward[0], row.terminated[0] = reward, terminated != 0
        row.truncated[0] = (truncated != 0) | (row.elapsed >= row.limit)
    row.ended = row.terminated[0] | row.truncated[0]
    row.success[0] = row.own_success > 0 if row.ended and row.own_success >= 0 else -1
    for index in range(len(row.action_mask)):
        row.action_mask[index] = row.own_mask[index]

    size = len(row.given_action)
    for index in range(size if row.steps * size < len(row.past_actions) else 0):
        row.past_actions[row.steps * size + index] = row.given_action[index]
    size = len(row.logged)
    for index in range(size if row.steps * size < len(row.past_logged) else 0):
        row.past_logged[row.steps * size + index] = row.words[row.logged[index]]
    row.steps += 1


@intrinsic
def _failure_of(_: Any, function: Any, row: Any) -> Any:
    """Calls `function(row)`: 0, or the address of Numba's record of what it raised, or -1."""
    function.dispatcher.compile((row,))
    callee = function.dispatcher.overloads[(row,)]

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        context.add_linking_libs([callee.library])
        status, _ = context.call_internal_no_propagate(
            builder, callee.fndesc, callee.signature, arguments[1:]
        )
        unrecorded = builder.sext(status.is_error, WORD)
        record = builder.ptrtoint(status.excinfoptr, WORD)
        return builder.select(status.is_user_exc, record, unrecorded)

    return types.int64(function, row), generate


@functools.cache
def _raiser() -> Any:
    """A function that raises, in Python, the exception that `_failure_of` has caught."""

    @intrinsic
    def propagate(_: Any, failure: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
            record = builder.inttoptr(arguments[0], callconv.excinfo_ptr_t)
            status = SimpleNamespace(code=callconv.RETCODE_USEREXC, excinfoptr=record)
            context.call_conv.return_status_propagate(builder, status)

        return types.none(failure), generate

    return numba.njit(lambda failure: propagate(failure))


@functools.cache
def _own_source() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
