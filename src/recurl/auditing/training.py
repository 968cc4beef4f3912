"""Audits the training that runs inside a `with` block."""

import sys
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from recurl.auditing.report import Report
from recurl.auditing.sandbox.block import Block, Skipped
from recurl.auditing.sandbox.process import Sandboxed, ask_to_go_without
from recurl.auditing.sandbox.view import NoSandbox
from recurl.auditing.session import Limits, Session


def audit_training(
    *,
    updates: int = 20,
    episodes: int = 10,
    seconds: float = 120.0,
    trial_episodes: int = 1,
    cells: Collection[type | str] = (),
    only: str | None = None,
    sandbox: bool = True,
) -> AbstractContextManager[Report]:
    """Audits the training that runs inside the block. The report is filled in when it ends.

        with recurl.audit_training() as report:
            train()
        assert report.verdict == "clean", report

    The block is stopped once `updates` updates and `episodes` episode ends have been seen, or
    after `seconds`. `trial_episodes` declares memory that lasts that many episodes, and `cells`
    names hand-written cells. With `only="state"`, rewards are not followed. An error in the block
    is raised as usual, unless a finding explains it.

    The block runs in a sandboxed copy of this process, so your files, variables and models stay as
    they were. Where there is no sandbox, it asks first. With `sandbox=False` it works on your own
    files and objects, and most of its updates to the memory's weights are undone.
    """
    limits = Limits(updates, episodes, seconds, trial_episodes, only)
    return _AuditedBlock(limits, cells, sandbox)


class _AuditedBlock(AbstractContextManager[Report]):
    def __init__(self, limits: Limits, cells: Collection[type | str], sandbox: bool) -> None:
        self._limits, self._cells, self._sandbox = limits, cells, sandbox
        self._process: Sandboxed | None = None

    def __enter__(self) -> Report:
        if self._sandbox:
            self._block = Block(sys._getframe(1))
            try:
                if not self._block.can_be_skipped:
                    raise NoSandbox(
                        "it needs a plain `with recurl.audit_training() as name:`, outside any "
                        "generator"
                    )
                self._process = Sandboxed()
            except NoSandbox as reason:
                ask_to_go_without(reason)
        if self._process is not None and self._process.is_parent:
            report = self._process.report(self._limits.seconds)
            self._block.skip(report)
            return report
        try:
            self._session = Session(self._limits, self._cells)
            return self._session.__enter__().report
        except BaseException as error:
            if self._process is None:
                raise
            self._process.deliver(error)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if self._process is None:
            return self._session.__exit__(kind, error, traceback)
        if self._process.is_parent:
            self._block.resume()
            return kind is Skipped
        try:
            is_expected = self._session.__exit__(kind, error, traceback)
            self._process.deliver(self._session.report if is_expected or error is None else error)
        except BaseException as failure:
            self._process.deliver(failure)
