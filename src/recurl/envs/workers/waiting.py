"""Waiting without sleep: waking an idle core can take longer than a step, above all in a VM.

With N workers, exactly N processes should be running. So the last worker sleeps between steps and
takes turns on its core with the parent, which stays awake only once that worker has answered.
"""

import contextlib
import math
import os
import select
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

_SECONDS_AWAKE = 0.003
_DISPLACED = 0.001  # seconds; a longer gap means that another process wants this core
_LONGEST_PAUSE = 64  # waits that are spent asleep after that
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """How many this process may keep busy: within its affinity, and its container's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), *_quotas(), math.inf)))


def _quotas() -> Iterator[float]:
    """In cores, of this process's control groups and those above them, in either version."""
    groups = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ["0::/"]
    for _, controllers, path in (line.split(":", 2) for line in groups):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / controllers / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


class Watch:
    """Waits for messages in one pipe; at first awake, if it `may_spin` and its core is free."""

    def __init__(self, pipe: Connection, may_spin: bool) -> None:
        self._pipe, self._may_spin = pipe, may_spin and sys.platform != "win32"
        self._pause = self._waits_asleep = 0
        if sys.platform != "win32":  # `Connection.poll` would set this up on each call
            self._poll = select.poll()
            self._poll.register(pipe, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the pipe's end, has come within `seconds`."""
        if sys.platform == "win32":
            return self._pipe.poll(seconds)
        if self._waits_asleep:
            self._waits_asleep -= 1
        elif self._may_spin and self._spin():
            return True
        return bool(self._poll.poll(1000 * seconds))

    def _spin(self) -> bool:
        start = now = time.perf_counter()
        while now - start < _SECONDS_AWAKE:
            if self._poll.poll(0):
                self._pause //= 2
                return True
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _DISPLACED:  # once is usual: the learner's threads have started
                self._waits_asleep = self._pause
                self._pause = min(4 * self._pause + 1, _LONGEST_PAUSE)
                break
        return False
