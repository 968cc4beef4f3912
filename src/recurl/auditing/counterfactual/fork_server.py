"""A forked copy of the program that stands still, and forks a replay for each experiment."""

import contextlib
import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

import torch

from recurl.auditing.counterfactual import isolation
from recurl.auditing.counterfactual.replay import Job, Playback, Replay
from recurl.auditing.probes.tape import Tape
from recurl.auditing.sandbox import process
from recurl.auditing.sandbox.view import NoSandbox
from recurl.auditing.trace import Trace

SIDE_BY_SIDE = 4


class ForkServer:
    """The audited process's end. `position` is where on the tape the copy stands."""

    def __init__(self, pid: int, pipe: Connection, position: int) -> None:
        self._pid, self._pipe, self.position = pid, pipe, position

    def load(self, playback: Playback) -> None:
        self._pipe.send_bytes(pickle.dumps(playback))

    def run(self, jobs: list[Job], seconds: float) -> list[list[Any]]:
        """What each replay sent before it ended, or was killed after `seconds` in all."""
        self._pipe.send_bytes(pickle.dumps((jobs, seconds)))
        return [list(_messages(io.BytesIO(self._pipe.recv_bytes()))) for _ in jobs]

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(OSError):  # the program may have waited for all of its children
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def fork(position: int) -> ForkServer | tuple[Playback, Job, BinaryIO]:
    """Returns once here, and once in each replay: with the playback, its job, and its outlet."""
    ours, theirs = Pipe()
    if pid := process.fork():
        theirs.close()
        server = ForkServer(pid, ours, position)
        if problem := ours.recv_bytes().decode():  # until then, shared memory must not change
            server.close()
            raise OSError(problem)
        return server
    try:
        return _serve(theirs)
    except BaseException:  # the audit has ended; this copy must never run on
        os._exit(0)


def _serve(pipe: Connection) -> tuple[Playback, Job, BinaryIO]:
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    try:
        isolated = isolation.Isolation(keep=pipe.fileno())
    except (OSError, MemoryError, NoSandbox) as error:
        pipe.send_bytes(str(error).encode())
        raise
    pipe.send_bytes(b"")
    playback = pickle.loads(pipe.recv_bytes())
    playback.prepare()
    width = min(len(os.sched_getaffinity(0)), SIDE_BY_SIDE)
    while True:
        jobs, seconds = pickle.loads(pipe.recv_bytes())
        deadline = time.monotonic() + seconds
        for first in range(0, len(jobs), width):
            running = []
            for job in jobs[first : first + width]:
                outlet = os.memfd_create("replay")
                if not (pid := process.fork()):
                    pipe.close()
                    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
                    isolated.enter()
                    return playback, job, open(outlet, "wb")
                running.append((pid, outlet))
            for pid, outlet in running:
                os.waitpid(pid, 0)
                with open(outlet, "rb") as sent:
                    sent.seek(0)
                    pipe.send_bytes(sent.read())


def _messages(stream: BinaryIO) -> Iterator[Any]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


class Launcher:
    """One fork server stands at the first env step, and one at the first after an update.

    The second spares each replay the program's start-up. The first sees a buffer's warm-up.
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
        if self._servers and torch.cuda.device_count() and not torch.cuda.is_initialized():
            return  # beside a GPU, PyTorch refuses autograd in a fork made after a backward pass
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
