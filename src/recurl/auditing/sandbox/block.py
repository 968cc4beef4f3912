"""Skips the body of a `with` statement, which has run in the sandbox instead.

Python has no way to say so (PEP 377 was rejected), but a trace function may raise an error.
"""

import dis
import inspect
import sys
from types import FrameType
from typing import Any


class Skipped(BaseException):
    """For the statement's `__exit__` to swallow."""


class Block:
    """The `with` statement that `frame` is entering."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        code = [i for i in dis.get_instructions(frame.f_code) if i.opname != "EXTENDED_ARG"]
        at = sum(instruction.offset <= frame.f_lasti for instruction in code)
        self._binding = binding = code[at]
        is_with = code[at - 1].opname == "BEFORE_WITH" or code[at - 2].opname == "LOAD_SPECIAL"
        names = ("POP_TOP", "STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")
        yields = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        self.can_be_skipped = is_with and binding.opname.startswith(names) and not yields

    def skip(self, value: object) -> None:
        """Raises `Skipped` at the `as`, since the next instruction may be inside a `try`."""

        def interrupt(frame: FrameType, *_: Any) -> None:
            if (name := self._binding.argval) is not None:
                is_global = self._binding.opname == "STORE_GLOBAL"
                scope = frame.f_globals if is_global else frame.f_locals
                scope[name[0] if isinstance(name, tuple) else name] = value
            raise Skipped

        frame = self._frame
        self._tracing = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes
        frame.f_trace, frame.f_trace_opcodes = interrupt, True
        sys.settrace(lambda *_: None)

    def resume(self) -> None:
        """Gives a debugger its hooks back."""
        tracer, self._frame.f_trace, self._frame.f_trace_opcodes = self._tracing
        sys.settrace(tracer)
