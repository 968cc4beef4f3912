"""Keeps a forked copy of the program from acting on the world, or on the program itself."""

import gc
import multiprocessing.queues
import queue
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from recurl.auditing.sandbox import inherited, view

_FORBIDDEN = (
    *("os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill", "subprocess."),
    *("socket.connect", "socket.bind", "socket.send"),
)


class Isolation:
    """Made in the fork server, while the program waits. All descriptors but `keep` are cut off."""

    def __init__(self, keep: int) -> None:
        gc.freeze()  # collecting the program's garbage could unmap a region that is being copied
        torch.set_num_threads(1)  # a fork has no thread pool
        self._files = inherited.open_files()
        for descriptor in inherited.descriptors() - {keep}:
            inherited.detach(descriptor)
        try:
            view.enter()
            self._has_view = True
        except view.NoSandbox as reason:
            self._has_view = False
            view.make_read_only(view.NoSandbox(f"its files could not be protected: {reason}"))
        inherited.make_memory_private()

    def enter(self) -> None:
        """In each replay: gives it the files as they were at the fork, for itself alone."""
        if self._has_view:
            view.enter()
        for file in self._files:
            file.reopen()


def confine(stop: Callable[[str], NoReturn]) -> None:
    """Nothing waits, and any attempt to reach another process or the network calls `stop`."""
    put = queue.Queue.put

    def forbid(event: str, args: tuple[Any, ...]) -> None:
        if event.startswith(_FORBIDDEN):
            stop(f"it calls {event}, which a replay may not")

    replacements = [
        (time, "sleep", _nothing),
        # The threads that would empty a logger's queue were not forked.
        (queue.Queue, "put", lambda self, *args, **kwargs: self.full() or put(self, args[0])),
        *((queue.Queue, "join", _nothing), (multiprocessing.queues.Queue, "put", _nothing)),
        # Where NumPy gets the seed of a generator that was given none.
        (random, "_urandom", random.Random(0).randbytes),
    ]
    for owner, name, value in replacements:
        setattr(owner, name, value)
    sys.addaudithook(forbid)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
