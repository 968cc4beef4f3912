"""Changes two habits of the process that cost small networks much of their speed.

`RECURL_CPU_TUNING=0` in the environment leaves both as they are.
"""

import contextlib
import contextvars
import functools
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

_WORK_FOR_THREADS = 150_000_000  # multiply-adds in a forward pass; measured on two cores
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 64  # updates between two trials of the slower way
_CLEARLY_FASTER = 0.9  # times vary by a tenth, and sharing on a busy machine loses far more
_SUDDENLY_SLOWER = 1.5
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags

_own_threads: contextvars.ContextVar[int] = contextvars.ContextVar("own_threads", default=0)


def thread_count() -> int:
    """How many threads the kernels use."""
    return 1 if _is_fork() else _own_threads.get() or torch.get_num_threads()


@contextlib.contextmanager
def one_thread(is_faster: bool = False) -> Iterator[None]:
    """Runs PyTorch on one thread if that `is_faster`, or if it would wait for ever for others."""
    allowed = torch.get_num_threads()
    if allowed == 1 or not (_is_fork() or (is_faster and _is_enabled())):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(allowed)


class Threads:
    """The threads of an update. If the network is small or all in kernels, waking one costs
    PyTorch's operators more than it saves, so they get one. The clock decides for the kernels.

    They gain from a core that is idle, but wait long for one that is busy. So the faster way is
    kept, and the other gets a trial now and then. The result is the same either way.
    """

    def __init__(self) -> None:
        self._shares = True
        self._recent: deque[float] = deque(maxlen=3)  # seconds of updates that went the kept way
        self._pause = self._until_trial = _SHORTEST_PAUSE

    @property
    def shares_next(self) -> bool:
        return self._shares if self._until_trial else not self._shares

    @contextlib.contextmanager
    def for_update(
        self, network: nn.Module, rows: int, is_compiled: Callable[[], bool]
    ) -> Iterator[None]:
        allowed, start = torch.get_num_threads(), time.perf_counter()
        with one_thread(
            allowed > 1 and (is_compiled() or _work(network, rows) < _WORK_FOR_THREADS)
        ):
            is_small = torch.get_num_threads() < allowed
            team = allowed if is_small and self.shares_next else 0
            token = _own_threads.set(team)
            try:
                yield
            finally:
                _own_threads.reset(token)
        if is_small:
            self.record(time.perf_counter() - start)

    def record(self, seconds: float) -> None:
        """Takes in the time of an update that went the way of `shares_next`."""
        usual = statistics.median(self._recent or [seconds])
        if self._until_trial:
            self._until_trial -= 1
            self._recent.append(seconds)
            if self._shares and statistics.median(self._recent) > _SUDDENLY_SLOWER * usual:
                self._until_trial = 0  # another process has come
            return
        if seconds < usual * (_CLEARLY_FASTER if self._shares else 1):
            self._shares, self._pause = not self._shares, _SHORTEST_PAUSE
            self._recent.clear()
        else:
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
        self._until_trial = self._pause


def keep_freed_memory() -> None:
    """Stops glibc from returning each batch's arrays to the system, to fault them in again.

    It keeps freed blocks up to the size of the largest it has seen. This one is never touched.
    """
    if _is_enabled():
        np.empty(30 * 2**20, np.uint8)


def _is_enabled() -> bool:
    return os.environ.get("RECURL_CPU_TUNING") != "0"


@functools.cache
def _is_fork() -> bool:
    """A forked child has lost the threads that GNU's OpenMP counts on; the other runtimes cope."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_is_fork.cache_clear)


def _work(network: nn.Module, rows: int) -> float:
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in network.modules()):
        return np.inf  # a convolution uses each weight many times
    return rows * sum(parameter.numel() for parameter in network.parameters())
