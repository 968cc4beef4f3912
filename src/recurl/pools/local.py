"""A pool of processes on this machine. Each takes one job after another."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from recurl.pools.base import POLL_SECONDS, Event, Failure, Job, Pool, Progress, attempt, pickled

_SECONDS_TO_END = 2.0
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


class LocalPool(Pool):
    """`may_fork` spares each worker its imports, and a script the guard for `__main__`."""

    def __init__(self, size: int, threads: int = 1, *, may_fork: bool = False) -> None:
        forks = may_fork and sys.platform == "linux" and not torch.cuda.is_initialized()
        self._context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._size, self._threads = size, threads
        self._workers: dict[Connection, Any] = {}
        self._keys: dict[Connection, Any] = {}  # of the jobs that run

    @property
    def size(self) -> int:
        return self._size

    def close(self) -> None:
        for worker in self._workers.values():
            worker.terminate()
        for pipe in list(self._workers):
            self._bury(pipe)

    def _start(self, job: Job) -> None:
        work = pickled(job.work)
        pipe = next((pipe for pipe in self._workers if pipe not in self._keys), None)
        if pipe is None:
            pipe, theirs = self._context.Pipe()
            worker = self._context.Process(target=_serve, args=(theirs, self._threads))
            worker.start()  # not a daemon, so that envs may start processes of their own
            theirs.close()
            self._workers[pipe] = worker
        self._keys[pipe] = job.key
        with contextlib.suppress(ConnectionError):  # `_poll` will find it dead
            pipe.send((work, job.run))

    def _poll(self) -> Iterator[tuple[Any, Event]]:
        wait(list(self._keys), POLL_SECONDS)
        for pipe, key in list(self._keys.items()):
            is_alive = self._workers[pipe].is_alive()  # its children may keep the pipe open
            if is_alive and not pipe.poll():
                continue
            event = None
            with contextlib.suppress(EOFError, OSError):
                event = pipe.recv() if pipe.poll() else None
            if not isinstance(event, Progress):
                del self._keys[pipe]
            yield key, event or Failure(f"Its process died, with exit code {self._bury(pipe)}.")

    def _interrupt(self) -> None:
        for pipe in self._keys:
            self._workers[pipe].terminate()

    def _bury(self, pipe: Connection) -> int:
        worker = self._workers.pop(pipe)
        worker.join(_SECONDS_TO_END)
        worker.kill()
        worker.join()
        pipe.close()
        return worker.exitcode


def _serve(pipe: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _end_with_parent()
    gc.freeze()  # searching the objects that a fork inherits would copy them all
    torch.set_num_threads(threads)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            work, run = pipe.recv()
            outcome = attempt(work, run, lambda value: pipe.send(Progress(value)))
            sys.stdout.flush()
            pipe.send(outcome)


def _end_with_parent() -> None:
    """A killed command leaves no process behind, to hold a run's lock or a simulator."""
    parent: Any = multiprocessing.parent_process()
    if sys.platform == "linux":  # the kernel does it, also while an env is stuck in C
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent.pid:
            os._exit(1)
    else:
        threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()
