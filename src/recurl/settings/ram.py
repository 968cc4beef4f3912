"""Refuses at the start what cannot fit in memory."""

import contextlib
import math
import os
from pathlib import Path

from recurl.errors import RecurlError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(size: float, what: str, fix: str) -> None:
    """An error unless `size` bytes fit in this machine's, or this container's, memory."""
    if size > (limit := _limit()):
        raise RecurlError(
            f"{what} needs about {size / 2**30:,.1f} GiB, and this machine has "
            f"{limit / 2**30:,.1f} GiB. {fix}"
        )


def _limit() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
