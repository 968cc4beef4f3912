"""The fork in which an audit runs, and the question that is asked where there can be none."""

import contextlib
import ctypes
import functools
import gc
import io
import os
import pickle
import queue
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable
from multiprocessing import Pipe, forkserver
from pathlib import Path
from typing import NoReturn

import torch

from recurl.auditing.probes.patches import all_classes
from recurl.auditing.report import Report
from recurl.auditing.sandbox import inherited, view
from recurl.auditing.sandbox.view import NoSandbox
from recurl.errors import RecurlError

GRACE_SECONDS = 180
"""A process that is still there so long after twice its time limit is stuck in C code."""
CONSENT = "pass --no-sandbox, or sandbox=False in Python"
_READ_ONLY = (
    "This system gives the audit no copy of the files, so they were read-only. If that is the "
    f"cause, {CONSENT}."
)
_SET_PARENT_DEATH_SIGNAL = 1


def run(
    audit: Callable[[], Report],
    seconds: float,
    folders: Iterable[Path] = (),
    but: Collection[Path] = (),
) -> Report:
    """Calls `audit` in a sandbox, or else here if the user agrees to that."""
    try:
        process = Sandboxed(folders, but)
    except NoSandbox as reason:
        ask_to_go_without(reason)
    else:
        if process.is_parent:
            return process.report(seconds)
        try:
            process.deliver(audit())
        except BaseException as error:
            process.deliver(error)
    return audit()


def ask_to_go_without(reason: NoSandbox) -> None:
    """Returns only if the user says yes, at a terminal or in a notebook."""
    risk = (
        f"The audit cannot run in its sandbox: {reason}. Without it, your code may overwrite "
        "your checkpoints and logs."
    )
    question, answer = f"{risk}\nRun it all the same? [y/N] ", None
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        print(question, end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
    elif "ipykernel" in sys.modules:
        with contextlib.suppress(NotImplementedError, EOFError):  # the notebook runs unattended
            answer = input(question)
    if answer is None or answer.strip().lower() not in ("y", "yes"):
        said = risk if answer is None else "Nothing was run."
        raise RecurlError(f"{said} To consent, {CONSENT}.") from None


class Sandboxed:
    """Forks. The child is to `deliver`, and the parent to wait for the `report`.

    Raises `NoSandbox`, in the parent alone, before any of the user's code has run. `folders` are
    where it is likely to write, and `but` are those that it may really change.
    """

    def __init__(self, folders: Iterable[Path] = (), but: Collection[Path] = ()) -> None:
        if sys.platform != "linux":
            raise NoSandbox("it needs Linux")
        gc.collect()  # in the fork, a destructor could wait for ever for threads that are not there
        _flush()
        self._classes, self._keeps_threads = all_classes(), _release_openmp()
        _require_training()
        self._is_read_only = False
        try:
            self._start(lambda: view.enter(folders, but))
        except NoSandbox as reason:  # in a new fork, as a namespace that failed cannot be left
            self._is_read_only = True
            self._start(functools.partial(self._make_read_only, reason, but))

    def _start(self, protect: Callable[[], None]) -> None:
        self._scratch = tempfile.mkdtemp()
        self._ours, self._theirs = Pipe(duplex=False)
        self._pid = fork()
        self.is_parent = bool(self._pid)
        if not self.is_parent:
            self._pid = os.getpid()
            try:
                self._enter(protect)
                self._theirs.send(None)
            except BaseException as error:
                self._theirs.send(str(error) or repr(error))
                os._exit(0)
            return
        self._theirs.close()
        try:
            if (problem := self._ours.recv()) is not None:
                raise NoSandbox(problem)
        except BaseException:
            self._end()
            raise

    def _make_read_only(self, reason: NoSandbox, but: Collection[Path]) -> None:
        view.make_read_only(reason, [*but, self._scratch, "/dev"])
        tempfile.tempdir = os.environ["TMPDIR"] = self._scratch

    def _enter(self, protect: Callable[[], None]) -> None:
        files = inherited.open_files()
        inherited.make_memory_private(files_only=True)
        protect()
        for file in files:
            if not file.path.startswith("/dev/shm/"):
                is_large = os.fstat(file.descriptor).st_size > view.COPIED_BYTES
                file._replace(flags=file.flags & ~(os.O_RDWR * is_large)).reopen()
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGINT)
        # Threads are not forked: none empties a logger's queue. A fork server is outside.
        for found in gc.get_objects():
            if queue.Queue in type(found).__mro__:
                found.maxsize, found.join = 0, lambda: None
        vars(forkserver._forkserver)["_forkserver_pid"] = None
        if not self._keeps_threads:
            torch.set_num_threads(1)

    def deliver(self, result: Report | BaseException) -> NoReturn:
        try:
            _flush()
            if os.getpid() == self._pid:  # the program may have forked
                self._theirs.send_bytes(self._pickled(result))
        finally:
            os._exit(0)

    def report(self, seconds: float) -> Report:
        """Raises the child's error, if it had one."""
        deadline, sent = time.monotonic() + 2 * seconds + GRACE_SECONDS, None
        try:
            while not self._ours.poll(0.1) and self._is_running() and time.monotonic() < deadline:
                pass
            with contextlib.suppress(EOFError):
                sent = self._ours.recv_bytes() if self._ours.poll() else None
        except KeyboardInterrupt:
            os.kill(self._pid, signal.SIGINT)
            self._ours.poll(5)  # it ends the program's children
            raise
        finally:
            status = self._end()
        if sent is None:
            is_late = time.monotonic() >= deadline
            how = "did not stop in time" if is_late else f"ended with status {status}"
            advice = f"If it needs a thread or a device that was started before it, {CONSENT}."
            return Report(unchecked=[f"The audit's process {how}. {advice}"])
        if isinstance(result := self._unpickled(sent), BaseException):
            raise result
        return result

    def _pickled(self, result: Report | BaseException) -> bytes:
        if isinstance(result, Report):
            result.unchecked += [_READ_ONLY] * (self._is_read_only and result.crashed)
            return pickle.dumps(result)
        where = "".join(traceback.format_exception(result))
        result.add_note(f"In the audit's process:\n{where}{_READ_ONLY * self._is_read_only}")
        # A class from before the fork is sent by its id, as pickle cannot name a local one.
        pickler = _Pickler(file := io.BytesIO(), self._classes)
        with contextlib.suppress(Exception):
            pickler.dump(result)
            if self._classes.get(id(type(result))) and self._unpickled(file.getvalue()):
                return file.getvalue()
        stand_in = RuntimeError(f"{type(result).__name__}: {result}")
        stand_in.__notes__ = result.__notes__
        return pickle.dumps(stand_in)

    def _unpickled(self, sent: bytes) -> Report | BaseException:
        return _Unpickler(io.BytesIO(sent), self._classes).load()

    def _is_running(self) -> bool:
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def _end(self) -> int:
        os.kill(self._pid, signal.SIGKILL)
        status = os.waitpid(self._pid, 0)[1]
        self._ours.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return os.waitstatus_to_exitcode(status)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, classes: dict[int, type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_id(self, value: object) -> int | None:
        return id(value) if id(value) in self._classes else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, classes: dict[int, type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, key: int) -> type:
        return self._classes[key]


def fork() -> int:
    """`os.fork`, but the child keeps Python's random numbers."""
    numbers = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads: a hang is ended
        pid = os.fork()
    random.setstate(numbers)
    return pid


def _require_training() -> None:
    """With a GPU in the machine, a fork cannot train once its parent has, even on the CPU.

    The trial has a fork of its own, since it would have that effect too.
    """
    if not torch.cuda.device_count():
        return
    if not (pid := fork()):
        try:
            torch.ones(1, requires_grad=True).sum().backward()
            torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise NoSandbox(
            "on a machine with a GPU, PyTorch cannot train in a fork of a process that has used "
            "it (`recurl audit` starts a new one)"
        )


def _release_openmp() -> bool:
    """Ends OpenMP's idle threads, which a fork would wait for. They start again when needed."""
    release = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return release is not None and release(1) == 0


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            stream.flush()
