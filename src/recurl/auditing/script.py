"""Audits a script by running it as `python script.py ARGS` would, but in a sandbox."""

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from recurl.auditing.probes.patches import Patches
from recurl.auditing.report import Report
from recurl.auditing.sandbox import process
from recurl.auditing.session import Limits, Session


def audit_script(path: Path, args: Sequence[str], limits: Limits, cells: Collection[str]) -> Report:
    named = [Path(os.path.abspath(arg.rpartition("=")[2])) for arg in args]
    folders = [next(filter(os.path.isdir, (name, *name.parents))) for name in named]
    report = process.run(
        lambda: audit_in_this_process(path, args, limits, cells),
        limits.seconds,
        [path.parent, *folders],
    )
    report.target = str(path)
    return report


def audit_in_this_process(
    path: Path, args: Sequence[str], limits: Limits, cells: Collection[str]
) -> Report:
    session = Session(limits, cells, whole_run=True)
    session.report.target = str(path)
    path, home = path.resolve(), os.getcwd()
    with Patches(session.trace) as patches:
        patches.callback(os.chdir, home)
        patches.replace(sys, "argv", [str(path), *args])
        patches.replace(sys, "path", [str(path.parent), *sys.path])
        patches.wrap(threading.Thread, "start", _start_as_daemon)
        try:
            with session:
                _run(path)
        except (Exception, SystemExit) as error:
            if error is not session.crash:
                raise
            traceback.print_exception(error)
    return session.report


def _run(path: Path) -> None:
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise


def _start_as_daemon(start: Any, thread: threading.Thread) -> None:
    """A stopped script never tells its threads to end, and they must not keep the audit alive."""
    thread.daemon = True
    start(thread)
