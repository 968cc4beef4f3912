"""Waiting without sleep: waking an idle core can take longer than a step, above all in a VM.

With N workers, exactly N processes should be running. So the last worker sleeps between steps and
takes turns on its core with the parent, which stays awake only once that worker has answered.
"""

import os
import select
import sys
import time
from multiprocessing.connection import Connection

_SECONDS_AWAKE = 0.003
_DISPLACED = 0.001  # seconds; a longer gap means that another process wants this core
_LONGEST_PAUSE = 64  # waits that are spent asleep after that


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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
