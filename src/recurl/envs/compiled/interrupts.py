"""Lets Ctrl-C end a loop in machine code, on any thread, while Python cannot run its handler.

A C handler counts the presses, and passes each on to Python's. Every loop reads that count.
"""

import contextlib
import ctypes
import functools
import signal
import threading
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

CAUSE = "KeyboardInterrupt"

_WORD, _NEVER = ir.IntType(64), 2**62
_presses_left, _pythons_handler = ctypes.c_int64(_NEVER), ctypes.c_int64()
binding.add_symbol("recurl_presses_left", ctypes.addressof(_presses_left))
binding.add_symbol("recurl_pythons_handler", ctypes.addressof(_pythons_handler))
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Listening:
    """Within `with`, loops end at the Ctrl-C that would raise `KeyboardInterrupt`.

    That is the first. A handler of the program's own, such as that of a run, may let one pass.
    """

    _presses = _NEVER

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        # `signal.signal` puts Python's C handler back, so this notices any change.
        counting, before = _counting_handler().address, _get_handler(signal.SIGINT)
        if before != counting:
            if not callable(handler := signal.getsignal(signal.SIGINT)):
                return
            Listening._presses = 1 if handler is signal.default_int_handler else 2
            _pythons_handler.value = before
            _set_handler(signal.SIGINT, counting)
        _presses_left.value = self._presses

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            left, _presses_left.value = (
                _presses_left.value,
                _NEVER,
            )  # the handler now only passes on
            if left <= 0:  # Python may be slow to notice a signal that another thread has taken
                ctypes.pythonapi.PyErr_CheckSignals()


def may_go_on(builder: Any) -> Any:
    left = builder.load_atomic(_symbol(builder, "recurl_presses_left"), "monotonic", 8)
    return builder.icmp_signed(">", left, _WORD(0))


def _symbol(builder: Any, name: str) -> Any:
    return builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _WORD, name)


@intrinsic
def _count_and_pass_on(_: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        handler = builder.load(_symbol(builder, "recurl_pythons_handler"))
        kind = ir.FunctionType(ir.VoidType(), [arguments[0].type])
        builder.call(builder.inttoptr(handler, kind.as_pointer()), arguments)
        builder.atomic_rmw("sub", _symbol(builder, "recurl_presses_left"), _WORD(1), "seq_cst")

    return types.none(number), generate


def _handle(number: int) -> None:
    _count_and_pass_on(number)


@functools.cache
def _counting_handler() -> Any:
    with contextlib.suppress(Exception):  # no folder can be written, or a file is damaged
        return numba.cfunc("void(intc)", cache=True)(_handle)
    return numba.cfunc("void(intc)")(_handle)
