"""Keeps a forked copy of the program from acting on the world, or on the program itself."""

import builtins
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

import torch

LARGEST_SHARED = 2**30
_MAP_FIXED = 0x10
_FORBIDDEN = (
    *("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink", "os.chmod"),
    *("os.system", "os.exec", "os.posix_spawn", "os.fork", "os.kill", "subprocess.", "shutil."),
    *("socket.connect", "socket.bind", "socket.send", "sqlite3.connect"),
)


def detach(keep: int) -> None:
    """Points every open file but `keep` at the null device, and makes shared memory private."""
    gc.freeze()  # collecting the program's garbage could unmap a region while it is being copied
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {keep, null}:
        os.dup2(null, descriptor)
    regions = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [[int(n, 16) for n in at.split("-")] for at, mode, *_ in regions if mode == "rw-s"]
    if sum(end - start for start, end in shared) > LARGEST_SHARED:
        raise MemoryError("it has more than 1 GB of shared memory")
    libc = ctypes.CDLL(None)
    for start, end in shared:
        content, size = ctypes.string_at(start, end - start), ctypes.c_size_t(end - start)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(ctypes.c_void_p(start), size, access, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, content, len(content))
    torch.set_num_threads(1)  # a fork has no thread pool


def confine(stop: Callable[[str], NoReturn]) -> None:
    """Lets saving and logging do nothing. Any other attempt to change something calls `stop`."""
    real_open, put = io.open, queue.Queue.put

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(os.devnull if set(mode) & set("wax+") else file, mode, *args, **kwargs)

    def forbid(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull
        if writes or event.startswith(_FORBIDDEN):
            stop(f"it calls {event}, which a twin may not")

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    replacements = [
        *((module, "open", open_) for module in (builtins, io)),
        *((torch, "save", nothing), (os, "mkdir", nothing), (time, "sleep", nothing)),
        # The threads that would empty a logger's queue were not forked.
        (queue.Queue, "put", lambda self, *args, **kwargs: self.full() or put(self, args[0])),
        *((queue.Queue, "join", nothing), (multiprocessing.queues.Queue, "put", nothing)),
        # Where NumPy gets the seed of a generator that was given none.
        (random, "_urandom", random.Random(0).randbytes),
        (sys, "dont_write_bytecode", True),
    ]
    for owner, name, value in replacements:
        setattr(owner, name, value)
    sys.addaudithook(forbid)
