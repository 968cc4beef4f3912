"""Keeps a copy of a run's folder on another machine, ready to be resumed at any moment."""

import shutil
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from recurl.runs import folder
from recurl.storage.files import rename, write_atomically, writing


class Changes(NamedTuple):
    written: dict[str, bytes]
    removed: list[str]

    def apply(self, run: Path) -> None:
        """A checkpoint appears whole and after its logs, and only then do older ones go."""
        checkpoints: dict[Path, dict[str, bytes]] = defaultdict(dict)
        with writing(run):
            for name in sorted(self.written, key=lambda name: name.endswith(".json")):  # see trees
                path = run / name
                if PurePosixPath(name).parts[0] == folder.CHECKPOINTS:
                    checkpoints[path.parent][path.name] = self.written[name]
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, self.written[name])
            for checkpoint, files in checkpoints.items():
                partial = checkpoint.with_name(f"{checkpoint.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                for name, data in files.items():
                    write_atomically(partial / name, data)
                shutil.rmtree(checkpoint, ignore_errors=True)  # a damaged one had this name
                rename(partial, checkpoint)
            for name in self.removed:
                if PurePosixPath(name).parts[0] == folder.CHECKPOINTS:
                    shutil.rmtree((run / name).parent, ignore_errors=True)
                else:
                    (run / name).unlink(missing_ok=True)


class Original:
    """The folder that is copied. Ask for `changes` only while nothing writes to it."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._checkpoints: list[Path] = []

    @property
    def has_new_checkpoint(self) -> bool:
        return folder.checkpoints(self._run) != self._checkpoints

    def changes(self) -> Changes:
        """Since the last call; at first, all its files."""
        before, self._stamps = self._stamps, {}
        self._checkpoints = folder.checkpoints(self._run)
        for path in self._run.rglob("*"):
            name = path.relative_to(self._run).as_posix()
            if path.is_file() and not path.name.startswith(".") and ".partial" not in name:
                status = path.stat()
                self._stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns
        changed = [name for name, stamp in self._stamps.items() if before.get(name) != stamp]
        written = {name: (self._run / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._stamps])
