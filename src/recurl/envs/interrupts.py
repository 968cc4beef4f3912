"""Keeps Ctrl-C from breaking an `AsyncVectorEnv`. A terminal sends it to the workers too."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv


def guard(env: VectorEnv) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Has the workers of `env`, if any, leave Ctrl-C to this process. Call `env` in the result."""
    if not isinstance(env.unwrapped, AsyncVectorEnv):
        return contextlib.nullcontext
    env.unwrapped.call("has_wrapper_attr", _InTheWorker())
    return _uninterrupted


class _InTheWorker:
    """A worker runs nothing but its env's methods, and whatever unpickles their arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _leave_ctrl_c_to_the_parent, ()


def _leave_ctrl_c_to_the_parent() -> str:
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to an env's own children
    return "unwrapped"


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds one Ctrl-C back to the end: answers left in the pipes would spoil every later call."""
    before = signal.getsignal(signal.SIGINT)
    waiting: list[FrameType | None] = []
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def hold(number: int, frame: FrameType | None) -> None:
        if waiting:  # a second one: the env may hang
            raise KeyboardInterrupt
        waiting.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if waiting:
            before(signal.SIGINT, waiting[0])
