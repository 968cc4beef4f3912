"""A forked copy of the program that stands still, and forks a replay for each experiment."""

import contextlib
import io
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

import torch

from recurl.auditing.counterfactual import isolation
from recurl.auditing.counterfactual.replay import Replay
from recurl.auditing.probes.tape import Tape
from recurl.auditing.trace import Trace


class ForkServer:
    """The audited process's end. `position` is where on the tape the copy stands."""

    def __init__(self, pid: int, pipe: Connection, position: int) -> None:
        self._pid, self._pipe, self.position = pid, pipe, position

    def load(self, shared: object) -> str:
        """Sends what every replay needs, to have its `prepare` called. Returns any error."""
        self._pipe.send_bytes(pickle.dumps(shared))
        return self._pipe.recv_bytes().decode()

    def run(self, job: object, seconds: float) -> list[Any]:
        """What a replay sent before it ended, or was killed after `seconds`."""
        self._pipe.send_bytes(pickle.dumps((job, seconds)))
        return list(_messages(io.BytesIO(self._pipe.recv_bytes())))

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(OSError):  # the program may have waited for all of its children
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def fork(position: int) -> ForkServer | tuple[Any, Any, BinaryIO]:
    """Returns once here, and once in each replay: with what was loaded, its job, and its outlet."""
    ours, theirs = Pipe()
    numbers = random.getstate()  # Python seeds a child anew
    if pid := _fork():
        theirs.close()
        server = ForkServer(pid, ours, position)
        if problem := ours.recv_bytes().decode():  # until then, shared memory must not change
            server.close()
            raise OSError(problem)
        return server
    try:
        replay = _serve(theirs)
    except BaseException:  # the audit has ended; this copy must never run on
        os._exit(0)
    random.setstate(numbers)
    return replay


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
        warnings.simplefilter("ignore", DeprecationWarning)  # a replay that hangs is killed
        return os.fork()


def _messages(stream: BinaryIO) -> Iterator[Any]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


class Launcher:
    """One fork server stands at the first env step, and one at the first after an update.

    The second spares each replay the program's start-up. The first sees a replay's warm-up.
    """

    def __init__(self, trace: Trace, tape: Tape, in_replay: Callable[[], None]) -> None:
        self._trace, self._tape, self._in_replay = trace, tape, in_replay
        self._servers: list[ForkServer] = []
        self.replay: Replay | None = None
        """Set in a replay."""
        self.problem = ""

    def after_env_step(self) -> None:
        is_due = len(self._servers) <= min(self._trace.backwards, 1) and self._trace.recording
        if not is_due or self.problem or self._tape.problem:
            return
        if sys.platform != "linux":
            self.problem = "a replay needs Linux's fork"
        elif torch.cuda.is_initialized():
            self.problem = "a replay cannot use CUDA; audit on the CPU"
        elif threading.current_thread() is not threading.main_thread():
            self.problem = "a replay needs the main thread"
        else:
            self._fork()

    def best_server(self) -> ForkServer | None:
        """The later one, unless it has missed much of what was played."""
        late = [found for found in self._servers if found.position < 0.4 * len(self._tape)]
        return late[-1] if late else next(iter(self._servers), None)

    def forget(self) -> None:
        """In a forked child: the parent's fork servers are not the child's to use or end."""
        self._servers = []

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()

    def _fork(self) -> None:
        try:
            forked = fork(len(self._tape))
        except (OSError, EOFError) as error:
            self.problem = f"the program could not be forked: {error}"
            return
        if isinstance(forked, ForkServer):
            self._servers.append(forked)
        else:
            self.replay = Replay(*forked)
            self._tape.play_back(set(forked[0].calls), self.replay.answer)
            self._in_replay()
