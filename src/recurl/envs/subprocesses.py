"""The processes of an `AsyncVectorEnv`, or of Stable-Baselines3's `SubprocVecEnv`.

Neither library lets a caller seed a worker, shield it from Ctrl-C, or recover from a call that was
cut short. All that reaches past their interfaces for that is here.
"""

import contextlib
import functools
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from recurl.envs.layers import layers, members
from recurl.errors import RecurlError

_SLOT = "recurl_request"  # the attribute of a worker's env through which requests pass


def in_subprocesses(env: Any) -> Any:
    """The layer of `env` that has its envs in other processes; None if there is none."""
    *_, inner = layers(env)
    return inner if isinstance(inner, AsyncVectorEnv) or "remotes" in vars(inner) else None


def for_each_env(env: Any, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`function(member, index, *arguments)` for each env of a vector env, in the env's process."""
    if (batch := in_subprocesses(env)) is None:
        return [function(member, index, *arguments) for index, member in enumerate(members(env))]
    calls = [functools.partial(_run, function, i, arguments) for i in range(batch.num_envs)]
    if isinstance(batch, AsyncVectorEnv):
        batch.set_attr(_SLOT, calls)
        answers: Sequence[Any] = batch.call(_SLOT)
    else:
        for index, call in enumerate(calls):
            batch.set_attr(_SLOT, call, index)
        answers = batch.env_method(_SLOT)
    for error in (answer for answer in answers if isinstance(answer, RecurlError)):
        raise error
    return list(answers)


def guard(env: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Keeps interrupts from breaking the workers of `env`, if any. Call `env` in the result."""
    if (batch := in_subprocesses(env)) is None:
        return contextlib.nullcontext
    for_each_env(env, _leave_ctrl_c_to_the_parent)  # a terminal sends it to the workers too
    return _Guard(batch)


class _Guard:
    def __init__(self, batch: Any) -> None:
        self._batch, self._was_cut_short = batch, False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with _holding_ctrl_c():
            if self._was_cut_short:
                self._drop_answers()
            self._was_cut_short = True
            yield
            self._was_cut_short = False

    def _drop_answers(self) -> None:
        """Reads each pipe up to the echo of a token: earlier answers would spoil every call."""
        batch, token = self._batch, secrets.token_hex()
        is_gymnasiums = isinstance(batch, AsyncVectorEnv)
        requests: list[Any] = [("set_attr", (_SLOT, token)), ("get_attr", _SLOT)]
        if is_gymnasiums:
            requests = [("_setattr", (_SLOT, token)), ("_call", (_SLOT, (), {}))]
        try:
            for pipe in batch.parent_pipes if is_gymnasiums else batch.remotes:
                for request in requests:
                    pipe.send(request)
                while not _is_echo(pipe.recv(), token):
                    pass
        except Exception as error:
            raise RecurlError(
                "The vector env's workers did not survive the error or interrupt. Save the agent, "
                "and carry on with recurl.load(path, env=...) on a new one."
            ) from error
        vars(batch).update({"_state": AsyncState.DEFAULT} if is_gymnasiums else {"waiting": False})


def _is_echo(answer: object, token: str) -> bool:
    value = answer[0] if isinstance(answer, tuple) and answer else answer
    return isinstance(value, str) and value == token


def _run(function: Callable[..., Any], index: int, arguments: tuple[Any, ...]) -> Any:
    env = sys._getframe(1).f_locals.get("env")  # the worker calls its env's attribute without it
    try:
        return function(env, index, *arguments)
    except RecurlError as error:  # which would end the worker
        return error


def _leave_ctrl_c_to_the_parent(env: Any, index: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to an env's own children


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Holds one Ctrl-C back to the end, so that no message is left half read."""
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
