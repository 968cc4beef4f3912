"""Keeps a forked copy of the program from acting on the world, or on the program itself."""

import builtins
import contextlib
import ctypes
import gc
import io
import mmap
import multiprocessing.queues
import os
import queue
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from recurl.auditing import sandbox

LARGEST_SHARED = 2**30
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_FORBIDDEN = (
    *("os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill", "subprocess."),
    *("socket.connect", "socket.bind", "socket.send"),
)


class Isolation:
    """Made in the fork server, while the program waits. All descriptors but `keep` are cut off."""

    def __init__(self, keep: int) -> None:
        gc.freeze()  # collecting the program's garbage could unmap a region that is being copied
        torch.set_num_threads(1)  # a fork has no thread pool
        self._files = _detach_descriptors(keep)
        try:
            sandbox.enter()
            self._has_sandbox = True
        except sandbox.NoSandbox as reason:
            self._has_sandbox = False
            try:
                sandbox.forbid_writing()
            except OSError:
                raise OSError(f"its files could not be protected: {reason}") from None
        _make_memory_private()

    def enter(self) -> None:
        """In each replay: gives it the files as they were at the fork, for itself alone."""
        if self._has_sandbox:
            sandbox.enter()
        else:
            _skip_saving()
        for descriptor, path, flags, offset in self._files:
            with contextlib.suppress(OSError):
                os.dup2(os.open(path, flags), descriptor)
                os.lseek(descriptor, offset, os.SEEK_SET)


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


def _detach_descriptors(keep: int) -> list[tuple[int, str, int, int]]:
    """Points all at the null device. Returns the readable files: number, path, flags, offset."""
    import fcntl

    null, files = os.open(os.devnull, os.O_RDWR), []
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {keep, null}:
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor > 2 and os.path.isfile(path) and not flags & os.O_WRONLY:
                files.append((descriptor, path, flags, os.lseek(descriptor, 0, os.SEEK_CUR)))
        os.dup2(null, descriptor)
    return files


def _make_memory_private() -> None:
    """A mapped file is mapped again, copy-on-write. Of other shared memory, used pages are kept."""
    libc, page, copied = ctypes.CDLL(None), mmap.PAGESIZE, 0

    def remap(start: int, size: int, descriptor: int = -1, offset: int = 0) -> None:
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        flags |= mmap.MAP_ANONYMOUS * (descriptor < 0)
        place = ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(*place, flags, descriptor, ctypes.c_long(offset)) == -1:
            raise MemoryError("its shared memory could not be made private")

    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, mode, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if mode != "rw-s":
            continue
        if path and os.path.isfile(path[0]):
            with open(path[0], "rb") as file:
                remap(start, end - start, file.fileno(), int(offset, 16))
            continue
        flags = ctypes.create_string_buffer(b"\1" * ((end - start) // page))
        libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), flags)
        used = (start + page * np.flatnonzero(np.frombuffer(flags.raw, np.uint8) & 1)).tolist()
        if (copied := copied + page * len(used)) > LARGEST_SHARED:
            raise MemoryError("it uses more than 1 GB of shared memory")
        contents = [ctypes.string_at(address, page) for address in used]
        remap(start, end - start)
        for address, content in zip(used, contents, strict=True):
            ctypes.memmove(address, content, page)


def _skip_saving() -> None:
    """Where writing is forbidden, the usual ways to save do nothing, and so do not fail."""
    real_open = io.open

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(os.devnull if set(mode) & set("wax+") else file, mode, *args, **kwargs)

    builtins.open = io.open = open_
    torch.save = _nothing
    for name in ("mkdir", "rename", "replace", "remove", "unlink"):
        setattr(os, name, _nothing)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
