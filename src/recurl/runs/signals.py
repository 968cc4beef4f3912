"""Ctrl-C and SIGTERM as requests, which are met between two updates."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class StopRequest:
    """Within `with`, `signal` is the one received, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._before: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked env worker, which its parent ends by SIGTERM
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.signal:
            self.signal = number
            with contextlib.suppress(OSError):  # not `print`, which we may have interrupted
                os.write(2, b"\nSaving after this update. Ctrl-C again stops without saving.\n")
