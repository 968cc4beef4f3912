"""Waiting without sleep: waking an idle core can take longer than a step, above all in a VM.

With N workers, exactly N processes should be running. So the last worker sleeps between steps and
takes turns on its core with the parent, which stays awake only once that worker has answered.
"""

import os
import sys
import time
from multiprocessing.connection import Connection

_SECONDS_AWAKE = 0.005
_DISPLACED = 0.001  # seconds; a longer gap means that another process wants this core
_WAITS_ASLEEP = 16  # after that


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Vigil:
    """Polls a pipe for a few milliseconds, unless the machine has better uses for the core."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted, self._waits_to_skip = is_wanted and sys.platform != "win32", 0

    def keep(self, pipe: Connection) -> None:
        if self._waits_to_skip:
            self._waits_to_skip -= 1
        elif self._is_wanted:
            start = now = time.perf_counter()
            while now - start < _SECONDS_AWAKE and not pipe.poll():
                os.sched_yield()
                before, now = now, time.perf_counter()
                if now - before > _DISPLACED:
                    self._waits_to_skip = _WAITS_ASLEEP
                    return
