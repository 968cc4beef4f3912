"""Puts back the files that a block of the caller's own process overwrites or deletes.

A process with threads cannot enter the sandbox, and none can leave it. So this stands in for it
where the audit is not a process of its own. It sees what Python and `torch.save` open.
"""

import builtins
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from recurl.auditing.probes.patches import Patches

_CACHES = (".nbi", ".nbc")  # Numba's, which other processes extend too


class Backups:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._copies = patches, dict[Path, Path | None]()
        self._folder = Path(patches.enter_context(tempfile.TemporaryDirectory()))
        patches.callback(self._restore)
        for module in (builtins, io):
            self._before(module, "open", self._on_open)
        self._before(os, "open", self._on_os_open)
        for name in ("remove", "unlink", "truncate"):
            self._before(os, name, lambda path, *_, dir_fd=None, **__: self._keep(path, dir_fd))
        for name in ("rename", "replace"):
            self._before(os, name, self._on_rename)
        self._before(torch.serialization, "_open_zipfile_writer", self._keep)

    def _before(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if self._patches.active:
                hook(*args, **kwargs)
            return original(*args, **kwargs)

        # A partial is not bound as a method where a class keeps it, and nor is the original.
        self._patches.replace(owner, name, functools.wraps(original)(functools.partial(hooked)))

    def _on_open(self, file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if set(mode) & set("wax+"):
            self._keep(file)

    def _on_os_open(self, path: Any, flags: int, mode: int = 0, dir_fd: Any = None) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._keep(path, dir_fd)

    def _on_rename(
        self, src: Any, dst: Any, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        for folder, _, names in os.walk(src):
            for name in names:
                self._keep(Path(folder, name))
        self._keep(src, src_dir_fd)
        self._keep(dst, dst_dir_fd)

    def _keep(self, name: Any, folder: int | None = None) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        within = "" if folder is None else f"/proc/self/fd/{folder}"
        given = Path(os.path.abspath(Path(within, os.fsdecode(name))))
        is_stream = folder is None and given.parts[1:2] in (("dev",), ("proc",))
        path = Path(os.path.realpath(given))
        if is_stream or path in self._copies or path.suffix in _CACHES:
            return
        self._copies[path] = None  # if it is new, later changes need no copy either
        if path.is_file():
            self._copies[copy := self._folder / str(len(self._copies))] = None
            self._copies[path] = Path(shutil.copy2(path, copy))

    def _restore(self) -> None:
        for path, copy in self._copies.items():
            if copy is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path)
