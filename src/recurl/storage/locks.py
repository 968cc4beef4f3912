"""One writer at a time, among processes and among threads."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool) -> Iterator[bool]:
    """Locks the file `path`; gives False if another holds it and we do not `wait`.

    The system lifts the lock if the process is killed. The holder may delete the file.
    """
    # A "soft" lock, which is only a file, would outlive a kill.
    lock, is_ours = FileLock(path, thread_local=False, fallback_to_soft=False), True
    try:
        lock.acquire(blocking=wait, poll_interval=0.005)
    except Timeout:
        is_ours = False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield is_ours
    finally:
        lock.release()
