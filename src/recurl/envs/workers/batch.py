"""A batch of envs that are divided among worker processes."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np
from numpy import ndarray

from recurl.envs.changes import Change, compacted
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector import action_log
from recurl.envs.vector.base import EnvBatch, Step
from recurl.envs.workers import watchdog
from recurl.envs.workers.process import STEP, Board, Parcel, logged_envs, serve
from recurl.envs.workers.waiting import Watch, cores
from recurl.errors import RecurlError

_SECONDS_TO_CLOSE = 5.0
_SECONDS_BETWEEN_CHECKS = 0.25  # that a silent worker is still alive


def divide(size: int, workers: int) -> list[slice]:
    bounds = [size * index // workers for index in range(workers + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class WorkerEnvs(EnvBatch):
    """Gives the same steps and state as `SerialEnvs`, for any number of workers.

    `makers[k]()` runs in worker k, and returns the envs of `divide(size, len(makers))[k]`.
    A copy holds copies of the envs, and starts workers of its own when it is first used.
    """

    uses_cores = True

    def __init__(
        self,
        makers: Sequence[Callable[[], list[gym.Env]]],
        size: int,
        spaces: Spaces,
        use_masks: bool,
        log_info: tuple[str, ...] = (),
    ) -> None:
        self.size, self._spaces, self._shares = size, spaces, divide(size, len(makers))
        self._parcels = [
            Parcel(partial(logged_envs, make, spaces, use_masks, rows.start, log_info))
            for make, rows in zip(makers, self._shares, strict=True)
        ]
        self._logged = len(log_info)
        self._names: list[str] = []  # of the observations' arrays; none until a reset
        self._changes: list[Change] = []  # that the parcels' envs lack
        self._crew: _Crew | None = None
        self._running()

    def reset(self, seed: int) -> Arrays:
        crew = self._running()
        self._names = list(dict.fromkeys(itertools.chain(*crew.ask("reset", seed))))
        return {name: crew.arrays[name].copy() for name in self._names}

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        crew = self._in_episodes()
        arrays = crew.arrays
        arrays["action"][...] = actions
        arrays["waiting"][:] = False if waiting is None else waiting
        crew.step()
        return Step(
            {name: arrays[name].copy() for name in self._names},
            arrays["reward"].copy(),
            arrays["terminated"].copy(),
            arrays["truncated"].copy(),
            arrays["report"].copy()
            if self._logged or not np.isnan(arrays["report"]).all()
            else None,
        )

    def surroundings(self) -> list[dict[str, int]]:
        """For each worker, checksums of the globals and class attributes that its envs read."""
        return self._running().ask("surroundings")

    def close(self) -> None:
        if self._crew:
            self._crew.stop()

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        results = self._ask_envs("call", [(name, *arguments)] * len(self._shares), keywords)
        self._changes.append(Change(name, None, arguments, keywords))
        return results

    def get_attr(self, name: str) -> list[Any]:
        return self._ask_envs("get_attr", [(name,)] * len(self._shares))

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._ask_envs("set_attr", [(name, values[rows]) for rows in self._shares])
        self._changes = compacted([*self._changes, Change(name, tuple(values))])

    def restore_changes(self, changes: Sequence[Change]) -> None:
        self._send_changes(changes)
        self._changes += changes

    def state_dict(self) -> dict[str, Any]:
        return action_log.joined(self._in_episodes().ask("state_dict"))

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        action_log.check_replay(saved)
        names = [leaf.name for leaf in self._spaces.leaves if leaf.name in inputs]
        shares = [
            (action_log.share(saved, rows), {k: inputs[k][rows] for k in names}, returns[rows])
            for rows in self._shares
        ]
        answers = self._running().ask_each("replay", shares)
        self._names = list(dict.fromkeys(itertools.chain(*answers)))

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_crew": None}
        if self._crew and self._crew.is_running:
            return state | {"_parcels": list(map(Parcel, self._crew.ask("pack"))), "_changes": []}
        return state | {"_names": []} if self._crew else state

    def _running(self) -> "_Crew":
        if not (self._crew and self._crew.is_running):
            if self._crew:  # these will be new envs
                self._names = []
            self._crew = _Crew(
                self._parcels, self._shares, Board(self._spaces, self.size, self._logged)
            )
            if self._changes:
                self._send_changes(self._changes)
        return self._crew

    def _send_changes(self, changes: Sequence[Change]) -> None:
        shares = [([change.share(rows) for change in changes],) for rows in self._shares]
        self._ask_envs("restore_changes", shares)

    def _ask_envs(
        self, method: str, arguments: Sequence[tuple[Any, ...]], keywords: Any = None
    ) -> list[Any]:
        """Calls a method of each worker's batch, and joins the lists that they return."""
        try:
            requests = [(method, cloudpickle.dumps((own, keywords or {}))) for own in arguments]
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RecurlError(f"That cannot be sent to the envs' workers: {error}.") from error
        answers = self._running().ask_each("forward", requests)
        return [result for answer in answers for result in pickle.loads(answer) or ()]

    def _in_episodes(self) -> "_Crew":
        if not self._names or (self._crew and not self._crew.is_running):
            raise RecurlError(
                "The envs' workers have been closed, or belong to the process that this one was "
                "forked from. Train again to start new workers, on new episodes."
            )
        return self._running()


class _Crew:
    """The processes. They stop when this is collected, and when the interpreter exits."""

    def __init__(self, parcels: list[Parcel], shares: list[slice], board: Board) -> None:
        self.arrays, self._board, self._shares = board.arrays(), board, shares
        self.arrays["action_mask"][...] = True  # for workers whose envs have none
        self._pipes: list[Connection] = []
        self._watches: list[Watch] = []
        self._processes: list[Any] = []
        watchdogs: list[subprocess.Popen[bytes]] = []
        self._owner, self._serial = os.getpid(), 0
        # Unlike `atexit`, this runs before multiprocessing waits for its children, in them too.
        self.stop = multiprocessing.util.Finalize(
            self, _stop, (self._pipes, self._processes, watchdogs), exitpriority=10
        )
        try:
            for parcel, rows in zip(parcels, shares, strict=True):
                self._start(parcel, rows, may_spin=len(shares) <= cores() and rows != shares[-1])
            watchdogs.append(_watchdog([process.pid for process in self._processes]))
            self.ask("open")
        except BaseException:
            self.stop()
            raise

    @property
    def is_running(self) -> bool:
        return self._owner == os.getpid() and self.stop.still_active()

    def step(self) -> None:
        for index in range(len(self._pipes)):
            self._send(index, STEP)
        last = self._receive(len(self._pipes) - 1)
        for index in range(len(self._pipes) - 1):
            _raise_failure(self._receive(index))
        _raise_failure(last)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return self.ask_each(method, [arguments] * len(self._pipes))

    def ask_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each worker's result. Answers to a step that an error or Ctrl-C cut short are dropped."""
        self._serial += 1
        try:
            for index, own in enumerate(arguments):
                self._send(index, pickle.dumps((self._serial, method, own)))
            answers = [self._answer(index) for index in range(len(self._pipes))]
        except BaseException:  # half a message may lie in a pipe
            self.stop()
            raise
        for _, failure in answers:
            if failure:
                raise failure.error()
        return [result for result, _ in answers]

    def _start(self, parcel: Parcel, rows: slice, may_spin: bool) -> None:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.util.register_after_fork(ours, type(ours).close)  # or it would never end
        self._pipes.append(ours)
        self._watches.append(Watch(ours, may_spin))
        # Not a daemon, so that envs may start processes of their own.
        process = multiprocessing.Process(
            target=serve,
            args=(parcel, self._board, rows, theirs, may_spin),
            name="recurl",
            daemon=False,
        )
        try:
            with theirs, _allowed_children():
                process.start()
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RecurlError(
                f"The env cannot be sent to a worker: {error}. Open such things inside the env "
                "function, or set workers=0."
            ) from error
        self._processes.append(process)

    def _answer(self, index: int) -> tuple[Any, Any]:
        while True:
            serial, *answer = pickle.loads(raw) if (raw := self._receive(index)) else (None,)
            if serial == self._serial:
                return answer[0], answer[1]

    def _send(self, index: int, message: bytes) -> None:
        try:
            self._pipes[index].send_bytes(message)
        except ConnectionError:
            self._report_death(index)

    def _receive(self, index: int) -> bytes:
        try:
            while not self._watches[index].wait(_SECONDS_BETWEEN_CHECKS):
                if not self._processes[index].is_alive():  # its own children hold the pipe open
                    raise EOFError
            return self._pipes[index].recv_bytes()
        except (EOFError, ConnectionError):
            self._report_death(index)

    def _report_death(self, index: int) -> NoReturn:
        process, rows = self._processes[index], self._shares[index]
        self.stop()
        envs = f"envs {rows.start} to {rows.stop - 1}"
        advice = "Set workers=0 to see why; -9 often means that memory ran out."
        if self._serial == 1 and multiprocessing.get_start_method() != "fork":
            advice = "A script must start workers under `if __name__ == '__main__':`."
        raise RecurlError(
            f"The worker of {envs if rows.stop - rows.start > 1 else f'env {rows.start}'} "
            f"died with exit code {process.exitcode}. {advice}"
        ) from None


def _raise_failure(answer: bytes) -> None:
    if answer != STEP:
        raise pickle.loads(answer)[2].error()


def _watchdog(workers: list[int]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-I", "-S", watchdog.__file__, *map(str, [os.getpid(), *workers])]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )


def _stop(pipes: list[Connection], processes: list[Any], watchdogs: list[Any]) -> None:
    """Lets the workers close their envs, and kills those that take too long."""
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    try:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()
        for process in watchdogs:
            with process:
                process.kill()


@contextlib.contextmanager
def _allowed_children() -> Iterator[None]:
    """A pool's process may have none, lest they be orphaned; ours exit with their parent."""
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon
