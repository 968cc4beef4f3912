"""Audits a script by running it as `python script.py ARGS` would, but in a sandbox."""

import contextlib
import ctypes
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from recurl.auditing import sandbox
from recurl.auditing.probes.patches import Patches
from recurl.auditing.report import Report
from recurl.auditing.session import Limits, Session

GRACE_SECONDS = 60
"""A process that is still there so long after twice its time limit is stuck in C code."""
_SET_PARENT_DEATH_SIGNAL = 1


def audit_script(path: Path, args: Sequence[str], limits: Limits, cells: Collection[str]) -> Report:
    """In a forked process that can change no file. Raises `NoSandbox` before anything has run."""
    if sys.platform != "linux":
        raise sandbox.NoSandbox("it needs Linux")
    ours, theirs = Pipe(duplex=False)
    _flush()
    if not (pid := os.fork()):
        _in_sandbox(theirs, path, args, limits, cells)
    deadline = time.monotonic() + 2 * limits.seconds + GRACE_SECONDS
    try:
        while not ours.poll(0.1) and not _has_ended(pid) and time.monotonic() < deadline:
            pass
        result = ours.recv() if ours.poll() else None
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGINT)
        ours.poll(5)  # it ends the script's children
        raise
    finally:
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if isinstance(result, BaseException):
        raise result
    how = f"ended with status {status}" if time.monotonic() < deadline else "did not stop in time"
    return result or Report(str(path), unchecked=[f"The script's process {how}."])


def audit_in_this_process(
    path: Path, args: Sequence[str], limits: Limits, cells: Collection[str], sandboxed: bool = False
) -> Report:
    session = Session(limits, cells, whole_run=True, guarded=sandboxed)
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


def _in_sandbox(
    pipe: Connection, path: Path, args: Sequence[str], limits: Limits, cells: Collection[str]
) -> NoReturn:
    own = os.getpid()
    result: Report | BaseException
    try:
        named = [Path(os.path.abspath(arg.rpartition("=")[2])) for arg in args]
        folders = (next(filter(os.path.isdir, (name, *name.parents))) for name in named)
        sandbox.enter([path.parent, *folders])
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGINT)
        result = audit_in_this_process(path, args, limits, cells, sandboxed=True)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    try:
        _flush()
        if os.getpid() == own:  # the script may have forked
            pipe.send(result)
    finally:
        os._exit(0)


def _has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()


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
