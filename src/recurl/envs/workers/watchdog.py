"""A script: `watchdog.py PARENT WORKER...` kills the workers soon after the parent has ended.

It is a process of its own, since no thread of a worker runs while an env hangs in C code.
"""

import contextlib
import os
import signal
import sys
import threading
import time

_SECONDS_TO_CLOSE = 2.0  # that an orphan's envs get


def main(parent: int, *workers: int) -> None:
    # The input ends with the parent, unless its forks hold it; Windows has neither those nor
    # a new parent for orphans.
    reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    reader.start()
    while reader.is_alive() and (sys.platform == "win32" or os.getppid() == parent):
        reader.join(0.25)
    time.sleep(_SECONDS_TO_CLOSE)
    for worker in workers:
        with contextlib.suppress(OSError):
            os.kill(worker, getattr(signal, "SIGKILL", signal.SIGTERM))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
