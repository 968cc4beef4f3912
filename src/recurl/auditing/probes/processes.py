"""The program's child processes: the audit goes on in one that learns, and ends them all."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from recurl.auditing.probes.patches import Patches

Audit = Callable[[], AbstractContextManager[Any]]


class Forks:
    """The first child to reach a backward pass is audited, and its report is the parent's.

    Other children wait at theirs: they would change the weights that the audit holds still.
    """

    def __init__(self, patches: Patches, audit: Audit) -> None:
        self._audit, self._parent = audit, os.getpid()
        self._folder = Path(patches.enter_context(tempfile.TemporaryDirectory()))
        self._claim, self._result = self._folder / "claim", self._folder / "result"
        self.is_child = self._has_claim = self.started_others = False
        patches.wrap(BaseProcess, "start", self._start)

    def claim(self) -> None:
        if self.is_child and not self._has_claim:
            try:
                self._claim.touch(exist_ok=False)
            except FileExistsError:
                threading.Event().wait()
            self._has_claim = True

    def deliver(self, report: object, wake: bool) -> None:
        if self._has_claim:
            (draft := self._folder / "draft").write_bytes(pickle.dumps(report))
            draft.rename(self._result)
            if wake:
                os.kill(self._parent, signal.SIGALRM)

    @property
    def has_result(self) -> bool:
        return not self.is_child and self._result.exists()

    def result(self, deadline: float) -> Any:
        """The child's report, if one is being audited and is done by `deadline`."""
        while self._claim.exists() and not self.has_result and time.monotonic() < deadline:
            if not multiprocessing.active_children():
                break
            time.sleep(0.05)
        return pickle.loads(self._result.read_bytes()) if self.has_result else None

    def _start(self, start: Any, process: Any) -> None:
        method = process._start_method or multiprocessing.get_start_method()
        self.started_others |= method != "fork"
        if method != "fork" or self.is_child:
            return start(process)
        process.run = functools.partial(self._run, process.run)
        try:
            return start(process)
        finally:
            del process.run

    def _run(self, run: Callable[[], None]) -> None:
        self.is_child = True
        with self._audit():
            run()


def end_with(patches: Patches) -> None:
    """When `patches` closes, ends every child process started from now on."""
    older = set(multiprocessing.active_children())
    started: list[subprocess.Popen[Any]] = []

    def remember(original: Any, process: Any, /, *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        started.append(process)

    def end() -> None:
        workers = set(multiprocessing.active_children()) - older
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        for process in started:
            with contextlib.suppress(OSError):
                process.kill()
                process.wait()

    patches.callback(end)
    patches.wrap(subprocess.Popen, "__init__", remember)
