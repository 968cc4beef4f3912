"""A forked copy of the program that stands still, and forks a twin for each experiment."""

import contextlib
import io
import os
import pickle
import random
import signal
import warnings
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

from recurl.auditing.twins import isolation


class Nursery:
    """The audited process's end. `position` is where on the tape the copy stands."""

    def __init__(self, pid: int, pipe: Connection, position: int) -> None:
        self._pid, self._pipe, self.position = pid, pipe, position

    def load(self, shared: object) -> str:
        """Sends what every twin needs, to have its `prepare` called. Returns that call's error."""
        self._pipe.send_bytes(pickle.dumps(shared))
        return self._pipe.recv_bytes().decode()

    def run(self, job: object, seconds: float) -> list[Any]:
        """What a twin sent before it ended, or was killed after `seconds`."""
        self._pipe.send_bytes(pickle.dumps((job, seconds)))
        return list(_messages(io.BytesIO(self._pipe.recv_bytes())))

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(OSError):  # the program may have waited for all of its children
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def fork(position: int) -> Nursery | tuple[Any, Any, BinaryIO]:
    """Returns once here, and once in each twin: with what was loaded, its job, and its outlet."""
    ours, theirs = Pipe()
    numbers = random.getstate()  # Python seeds a child anew
    if pid := _fork():
        theirs.close()
        nursery = Nursery(pid, ours, position)
        if problem := ours.recv_bytes().decode():  # until then, shared memory must not change
            nursery.close()
            raise OSError(problem)
        return nursery
    try:
        twin = _serve(theirs)
    except BaseException:  # the audit has ended; this copy must never run on
        os._exit(0)
    random.setstate(numbers)
    return twin


def _serve(pipe: Connection) -> tuple[Any, Any, BinaryIO]:
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    try:
        isolated = isolation.Isolation(keep=pipe.fileno())
    except (OSError, MemoryError) as error:
        pipe.send_bytes(str(error).encode())
        raise
    pipe.send_bytes(b"")
    shared = pickle.loads(pipe.recv_bytes())
    try:
        shared.prepare()
    except Exception as error:
        pipe.send_bytes(f"{type(error).__name__}: {error}".encode())
        raise
    pipe.send_bytes(b"")
    while True:
        job, seconds = pickle.loads(pipe.recv_bytes())
        inlet, outlet = os.pipe()
        if not (pid := _fork()):
            pipe.close()
            signal.setitimer(signal.ITIMER_REAL, seconds)
            isolated.enter()
            return shared, job, open(outlet, "wb")
        os.close(outlet)
        with open(inlet, "rb") as sent:
            pipe.send_bytes(sent.read())
        os.waitpid(pid, 0)


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # a twin that hangs is killed
        return os.fork()


def _messages(stream: BinaryIO) -> Iterator[Any]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
