"""A private, copy-on-write view of all files, for one process and its children.

Every file system gets an overlay in a mount namespace, and the changes go to memory. The kernel
does this, so it holds for C libraries too. It takes Linux 5.12, and no privilege where users may
make user namespaces.
"""

import builtins
import contextlib
import ctypes
import errno
import functools
import io
import itertools
import os
import re
import shutil
import stat
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from recurl.errors import RecurlError

COPIED_BYTES = 256 * 2**20
"""The most that is copied in advance, of files that the kernel cannot copy on a write."""
SEARCHED_FOLDERS = 2000
_STAGE = Path("/proc/fs")
"""Layers are kept on a mount over this folder, so that none has to be made on a disk."""
_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RBIND, _MS_RPRIVATE, _MS_UNBINDABLE = 0x5000, 0x44000, 0x20000
_MOUNT_SETATTR, _AT_RECURSIVE = 442, 0x8000
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT, _NO_NEW_PRIVS = 444, 445, 446, 38

_view: "_View | None" = None


class NoSandbox(RecurlError):
    """This system gives no private view of the files."""


def enter(folders: Iterable[Path] = (), but: Iterable[Path] = ()) -> None:
    """From now on, what this process writes is seen by it and its children alone.

    Call it in a fresh fork, which has one thread. Inside a view it branches off, with the files as
    they are now. `folders` are where the program is likely to write, beside the usual places.
    `but` names folders that stay the real ones.
    """
    global _view
    try:
        here = Path.cwd()
        if _view is None:
            usual = map(Path, (os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp")))
            _view = _View([path.resolve() for path in (here, *folders, *usual)], but)
        else:
            _view.branch()
        os.chroot(_view.root)
        os.chdir(here)
    except OSError as error:
        raise NoSandbox(f"Linux gave it no mount namespace with overlays ({error})") from error


def make_read_only(reason: NoSandbox, but: Iterable[str | Path] = ()) -> None:
    """Where there is no view: Landlock, which containers allow as a rule, denies every change.

    `but` names folders that stay writable. Without Landlock, it raises the `reason` again.
    """
    try:
        version = _call("syscall", _LANDLOCK_CREATE, None, 0, 1)
        write, remove_and_make = 0x2 | 0x4000 * (version >= 3), 0x1FF0 | 0x2000 * (version >= 2)
        handled = struct.pack("Q", write | remove_and_make)
        rules = _call("syscall", _LANDLOCK_CREATE, handled, len(handled), 0)
        for path, rights in {
            os.devnull: write,
            **dict.fromkeys(but, write | remove_and_make),
        }.items():
            allowed = struct.pack("=Qi", rights, os.open(path, os.O_RDONLY))
            _call("syscall", _LANDLOCK_ADD, rules, 1, allowed, 0)
        _call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    except OSError:
        raise reason from None
    _skip_saving()


def _skip_saving() -> None:
    """The usual ways to save do nothing where they are denied, so that a program can go on."""
    real_open, real_save, skipped = io.open, torch.save, set()

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = None if isinstance(file, int) else os.path.abspath(file)
        if "r" in mode and path in skipped:  # it would get an older file than it has written
            raise PermissionError(errno.EACCES, "The audit has not let this be written", path)
        try:
            return real_open(file, mode, *args, **kwargs)
        except OSError as error:  # its folder may be one that was not made
            if set(mode) & set("r+") or error.errno not in (errno.EACCES, errno.ENOENT):
                raise
        skipped.add(path)
        return real_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)

    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        is_path = isinstance(f, str | os.PathLike)
        with open_(f, "wb") if is_path else contextlib.nullcontext(f) as file:
            real_save(obj, file, *args, **kwargs)

    def attempt(change: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            return change(path, *args, **kwargs)
        skipped.update(os.path.abspath(to) for to in args if isinstance(to, str | os.PathLike))

    builtins.open, io.open, torch.save = open_, open_, save
    for name in ("mkdir", "rename", "replace", "remove", "unlink"):
        setattr(os, name, functools.partial(attempt, getattr(os, name)))


class _View:
    """A tree of overlays under `root`. Each branch stands on the changes of those before it."""

    def __init__(self, folders: list[Path], real: Iterable[Path]) -> None:
        self._real = [path.resolve() for path in real]
        self._folders, self._budget, self._depth = folders, COPIED_BYTES, 0
        self._plan: dict[Path, Path | None] = {}
        """The mounts in order, each with the folder beneath its overlay, if it has one."""
        is_privileged = _unshare()
        _mount("none", "/", None, _MS_RPRIVATE)
        self._mounts = _mount_points()
        _mount("tmpfs", _STAGE, "tmpfs", 0)
        self.root.mkdir(parents=True)
        self._cover(Path("/"))
        if not is_privileged:
            self._adopt_foreign_files()
        self._mount_all()

    @property
    def root(self) -> Path:
        return _STAGE / str(self._depth) / "root"

    def branch(self) -> None:
        with open("/proc/self/ns/mnt") as namespace:
            _call("setns", namespace.fileno(), _CLONE_NEWNS)  # back to the real root
        _call("unshare", _CLONE_NEWNS)
        self._mount_all()

    def _mount_all(self) -> None:
        """On a copy of the changes so far, since the process that made them goes on."""
        changes = self.root.with_name("upper")
        self._depth += 1
        self.root.parent.mkdir(exist_ok=True)
        _mount("tmpfs", self.root.parent, "tmpfs", 0)
        self.root.mkdir()
        # `cp` keeps holes, and the marks of deleted files. A file may vanish while it works.
        subprocess.run(["cp", "-a", changes, self.root.with_name("frozen")], capture_output=True)
        for number, (path, lower) in enumerate(self._plan.items()):
            if lower is None:
                self._bind(path)
            else:
                self._overlay(path, lower, number)
        for path in self._real:
            _mount(path, self._inside(path), None, _MS_RBIND)

    def _cover(self, path: Path) -> None:
        """Plans the mounts for `path` and all below it, by trying them."""
        below = [mount for mount in self._mounts if path in mount.parents]
        if path in _KERNELS_OWN:
            self._plan[path] = None
            below = [mount for mount in below if mount == Path("/dev/shm")]
        elif os.path.isdir(path) and self._try_overlay(path, path):
            below = [mount for mount in below if set(below).isdisjoint(mount.parents)]
        elif below:
            below = self._rebuild(path)
        elif os.path.exists(path):
            self._plan[path] = None
        for child in below:
            self._cover(child)

    def _rebuild(self, folder: Path) -> list[Path]:
        """Without privilege, no overlay may hide a mount. So each entry is covered by itself."""
        known = (path for path in (*self._mounts, *self._folders) if folder in path.parents)
        names = {path.relative_to(folder).parts[0] for path in known}
        with contextlib.suppress(OSError):
            names.update(os.listdir(folder))
        (copy := _STAGE / "rebuilt" / str(len(self._plan))).mkdir(parents=True)
        entries = []
        for name in sorted(names):
            with contextlib.suppress(OSError):
                if (entry := folder / name).is_symlink():
                    (copy / name).symlink_to(entry.readlink())
                elif not self._copy_if_writable(entry, copy / name):
                    entry.stat()
                    (copy / name).mkdir() if entry.is_dir() else (copy / name).touch()
                    entries.append(entry)
        if not self._try_overlay(folder, copy):
            raise OSError("overlays cannot be mounted")
        return entries

    def _adopt_foreign_files(self) -> None:
        """In a user namespace, the kernel cannot copy what has another owner or group."""

        def is_foreign(path: Path) -> bool:
            return (found := path.lstat()).st_uid != os.getuid() or found.st_gid != os.getgid()

        def in_upper(path: Path) -> Path:
            mount = next(above for above in (path, *path.parents) if above in self._plan)
            layer = _STAGE / "0" / "upper" / str(list(self._plan).index(mount))
            return layer / path.relative_to(mount)

        walk = itertools.islice(os.walk(self._folders[0]), SEARCHED_FOLDERS)
        found = (Path(folder, name) for folder, inner, files in walk for name in inner + files)
        for folder in self._folders:
            with contextlib.suppress(OSError):
                in_upper(folder).mkdir(parents=True, exist_ok=True)
        for path in itertools.islice(found, 10 * SEARCHED_FOLDERS):
            with contextlib.suppress(OSError):
                if is_foreign(path) and not path.is_symlink() and os.access(path, os.W_OK):
                    copy = in_upper(path)
                    (copy if path.is_dir() else copy.parent).mkdir(parents=True, exist_ok=True)
                    self._copy_if_writable(path, copy)

    def _copy_if_writable(self, path: Path, copy: Path) -> bool:
        if not (path.is_file() and os.access(path, os.W_OK) and path.stat().st_size < self._budget):
            return False
        self._budget -= path.stat().st_size
        shutil.copy2(path, copy)
        return True

    def _try_overlay(self, path: Path, lower: Path) -> bool:
        try:
            self._overlay(path, lower, len(self._plan), at=self.root)
        except OSError:
            return False
        _call("umount", self.root)
        self._plan[path] = lower
        return True

    def _overlay(self, path: Path, lower: Path, number: int, at: Path | None = None) -> None:
        upper, work = (self.root.with_name(name) / str(number) for name in ("upper", "work"))
        for folder in (upper, work):
            folder.mkdir(parents=True, exist_ok=True)
        upper.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU)
        frozen = [f"{_STAGE}/{depth}/frozen/{number}" for depth in range(self._depth, 0, -1)]
        descriptor = os.open(lower, os.O_RDONLY)  # its name may hold commas and colons
        try:
            layers = ":".join([*frozen, f"/proc/self/fd/{descriptor}"])
            options = f"userxattr,lowerdir={layers},upperdir={upper},workdir={work}"
            _mount("overlay", at or self._inside(path), "overlay", 0, options)
        finally:
            os.close(descriptor)

    def _bind(self, path: Path) -> None:
        """What takes no overlay is read-only, but for devices and the kernel's own files."""
        _mount("none", _STAGE, None, _MS_UNBINDABLE)  # it stays out of sight
        _mount(path, self._inside(path), None, _MS_RBIND)
        _mount("none", _STAGE, None, _MS_RPRIVATE)
        if path not in _KERNELS_OWN:
            read_only = struct.pack("4Q", 1, 0, 0, 0)
            _call("syscall", _MOUNT_SETATTR, -100, self._inside(path), _AT_RECURSIVE, read_only, 32)

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")


def _unshare() -> bool:
    """Enters a mount namespace. Returns whether that took no user namespace."""
    with contextlib.suppress(PermissionError):
        _call("unshare", _CLONE_NEWNS)
        return True
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return False


def _mount_points() -> list[Path]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), n) for n in escaped)
    return sorted({Path(os.fsdecode(name)) for name in names})


def _mount(source: Any, target: Any, kind: str | None, flags: int, options: Any = None) -> None:
    _call("mount", source, target, kind, flags, options)


def _call(function: str, *args: Any) -> int:
    def as_c(arg: Any) -> Any:
        if isinstance(arg, int):
            return ctypes.c_long(arg)
        return None if arg is None else os.fsencode(arg)

    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(as_c, args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result
