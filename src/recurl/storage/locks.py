"""One writer at a time, among processes and among threads."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import fasteners

# The system's lock belongs to the whole process, so its threads take turns here first.
_holders: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool) -> Iterator[bool]:
    """Locks the file `path`; gives False if another holds it and we do not `wait`.

    The system lifts the lock if the process is killed. The holder may delete the file.
    """
    key, token = (os.getpid(), os.path.realpath(path)), object()
    with contextlib.ExitStack() as held:
        while _holders.setdefault(key, token) is not token:
            if not wait:
                yield False
                return
            time.sleep(0.005)
        held.callback(_holders.pop, key)
        yield _acquire(path, wait, held)


def _acquire(path: Path, wait: bool, held: contextlib.ExitStack) -> bool:
    while True:
        # This is lockf. Forked env workers would inherit a flock, and keep it when we are killed.
        lock = fasteners.InterProcessLock(path)
        try:
            if not lock.acquire(blocking=wait):
                return False
        except threading.ThreadError:  # a file system that has no locks
            return True
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.lockfile.fileno()), path.stat()):
                held.callback(lock.release)
                return True
        lock.release()  # the holder before us has deleted that file
