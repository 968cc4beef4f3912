"""Writes that a crash cannot leave half done."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from recurl.errors import RecurlError


class CannotWrite(RecurlError):
    """The disk is full, or not ours to write on."""


def partial_name(path: Path) -> Path:
    """Where to write `path` until it is whole; no other process or thread gets the same."""
    return path.with_name(f"{path.name}.{secrets.randbelow(10**12)}.partial")


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces `path` with `data`, flushed to the disk; or leaves it as it was."""
    partial = partial_name(path)
    try:
        partial.write_bytes(data)
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def commit(partial: Path, path: Path) -> None:
    """Flushes a finished file to the disk, and only then gives it its name."""
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    rename(partial, path)


def rename(old: Path, new: Path) -> None:
    """Renames a file or folder in one step, and flushes the new name to the disk."""
    old.replace(new)
    with contextlib.suppress(OSError):  # not every system can flush a folder
        folder = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise CannotWrite(
            f"Cannot write {path}: {error.strerror or error}. What was saved before stands."
        ) from error


def require_writable(path: Path, *, or_stream: bool = False) -> None:
    """Before long work: an error unless `path` can name a new or plain file, or else a stream."""
    with writing(path):
        is_unfit = path.is_dir() if or_stream else path.exists() and not path.is_file()
        if is_unfit or not path.absolute().parent.is_dir():
            raise RecurlError(f"Cannot write {path}: name a file in a folder that exists.")
