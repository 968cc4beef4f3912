"""What all pools share: jobs, their answers, and the loop that keeps the workers busy."""

import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from recurl.errors import RecurlError

POLL_SECONDS = 0.2

Report = Callable[[Any], None]


class Job(NamedTuple):
    """A worker calls `work(run, report)`. What that writes into the folder `run` ends up here."""

    key: Hashable
    work: Callable[[Any, Report], Any]
    run: Path | None = None


class Progress(NamedTuple):
    """What a job has passed to `report`."""

    value: Any


class Result(NamedTuple):
    value: Any


class Failure(NamedTuple):
    cause: str
    traceback: str = ""  # of an error that is not bad input
    lacks_a_file: bool = False


Event = Progress | Result | Failure


class Pool(ABC):
    @property
    @abstractmethod
    def size(self) -> int:
        """How many jobs may run at once."""

    def run(
        self, jobs: Iterable[Job], should_stop: Callable[[], object] = lambda: False
    ) -> Iterator[tuple[Any, Event]]:
        """Each job's key with its progress, and in the end with its result or failure.

        A job is taken only once a worker is free, so it can depend on the results so far.
        """
        waiting, running = iter(jobs), 0
        while True:
            if should_stop():
                self._interrupt()
            while not should_stop() and running < self.size and (job := next(waiting, None)):
                self._start(job)
                running += 1
            if not running:
                return
            for key, event in self._poll():
                running -= not isinstance(event, Progress)
                yield key, event

    @abstractmethod
    def close(self) -> None:
        """Ends the jobs that still run, and the workers."""

    @abstractmethod
    def _start(self, job: Job) -> None: ...

    @abstractmethod
    def _poll(self) -> Iterator[tuple[Any, Event]]:
        """The events so far, after waiting `POLL_SECONDS` at most."""

    @abstractmethod
    def _interrupt(self) -> None:
        """Has each running job end soon, with its run ready to be resumed."""


def pickled(work: object) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise RecurlError(
            f"The env or a setting cannot be sent to another process: {error}. "
            "Open files, connections and locks inside the env's function or constructor."
        ) from error


def attempt(work: bytes, run: Path | None, report: Report) -> Result | Failure:
    """A job, in its worker."""
    try:
        return Result(pickle.loads(work)(run, report))
    except RecurlError as error:
        return Failure(str(error))
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
        lacks_a_file = isinstance(error, FileNotFoundError | ModuleNotFoundError)
        return Failure(cause, traceback.format_exc(), lacks_a_file)
