"""What a fork shares with its parent, and could change through that: open and mapped files."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

LARGEST_SHARED = 2**30
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    flags: int
    offset: int

    def reopen(self) -> None:
        """By its name, so in the sandbox. What is only written, as a log is, goes nowhere."""
        path = os.devnull if self.flags & os.O_WRONLY else self.path
        for flags in (self.flags, os.O_RDONLY):
            with contextlib.suppress(OSError):
                os.dup2(new := os.open(path, flags), self.descriptor)
                os.close(new)
                os.lseek(self.descriptor, self.offset, os.SEEK_SET)
                return
        detach(self.descriptor)


def descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/fd")}


def open_files() -> list[OpenFile]:
    """The regular files that have a name, without the standard streams."""
    import fcntl

    files = []
    for descriptor in descriptors() - {0, 1, 2}:
        with contextlib.suppress(OSError):
            if os.path.isfile(path := os.readlink(f"/proc/self/fd/{descriptor}")):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                files.append(
                    OpenFile(descriptor, path, flags, os.lseek(descriptor, 0, os.SEEK_CUR))
                )
    return files


def detach(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def make_memory_private(files_only: bool = False) -> None:
    """A mapped file is mapped again, copy-on-write. Of other shared memory, used pages are kept."""
    libc, page, copied = ctypes.CDLL(None), mmap.PAGESIZE, 0

    def remap(start: int, size: int, descriptor: int = -1, offset: int = 0) -> None:
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        flags |= mmap.MAP_ANONYMOUS * (descriptor < 0)
        place = ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(*place, flags, descriptor, ctypes.c_long(offset)) == -1:
            raise MemoryError("its shared memory could not be made private")

    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, mode, offset, _, _, *named = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        is_file = os.path.isfile(path := "".join(named))
        if mode != "rw-s" or (files_only and (not is_file or path.startswith("/dev/shm/"))):
            continue
        if is_file:
            with open(path, "rb") as file:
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
