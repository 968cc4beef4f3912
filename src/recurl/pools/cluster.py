"""A pool whose jobs are the tasks of a Ray cluster. It needs no disk in common with the nodes."""

import contextlib
import itertools
import logging
import math
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from recurl.errors import RecurlError, optional
from recurl.pools.base import (
    POLL_SECONDS,
    Event,
    Failure,
    Job,
    Pool,
    Progress,
    Result,
    attempt,
    pickled,
)
from recurl.pools.mirror import Changes, Original
from recurl.pools.shipping import Shipment
from recurl.runs import folder
from recurl.version import __version__
from recurl.wording import counted

logger = logging.getLogger("recurl")

ATTEMPTS = 3  # in a row without a new checkpoint
_SECONDS_TO_ANSWER = 10.0
_SECONDS_BETWEEN_REPORTS = 1.0
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


@dataclass
class _Task:
    job: Job
    reference: Any = None
    deaths: int = 0
    is_cancelled: bool = False
    lock: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class RayPool(Pool):
    """The `shipment` goes to every worker. A job takes one CPU, and on CUDA one GPU.

    A program that has called `ray.init` keeps its connection.
    """

    def __init__(self, address: str, size: int | None, shipment: Shipment, device: str) -> None:
        endpoint = _endpoint(address)
        gpu = device.lower().startswith("cuda")
        self._ray = ray = optional("ray", "ray")
        self._size, self._resource = size, "GPU" if gpu else "CPU"
        self._tasks: dict[int, _Task] = {}  # by ticket; a task that is run again gets a new one
        self._tickets = itertools.count()
        self._disconnects = not ray.is_initialized()
        if self._disconnects:
            _connect(ray, address, endpoint)
        if shipment.files:
            logger.info("Sending to the cluster: %s", ", ".join(shipment.names))
        self._shipment = ray.put(shipment)
        self._mailbox = optional("ray.util.queue", "ray").Queue(actor_options=_ON_THE_HEAD)
        # Ray keeps workers apart by their variables, so none has an older copy of a module.
        variables = {"env_vars": {"RECURL_SHIPMENT": shipment.digest}}
        self._remote = ray.remote(
            num_cpus=1, num_gpus=int(gpu), max_retries=0, runtime_env=variables
        )(_work)

    @property
    def size(self) -> int:
        return self._size or max(1, int(self._ray.cluster_resources().get(self._resource, 0)))

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the cluster may be gone
            self._interrupt()
            self._ray.kill(self._mailbox.actor)
        for task in self._tasks.values():
            task.lock.close()
        if self._disconnects:
            self._ray.shutdown()

    def _start(self, job: Job) -> None:
        task = _Task(job)
        if job.run and folder.checkpoints(job.run):
            task.lock.enter_context(folder.locked(job.run))
        self._submit(task)

    def _submit(self, task: _Task) -> None:
        run, ticket = task.job.run, next(self._tickets)
        files = run and Original(run).changes()
        task.reference = self._remote.remote(
            __version__, self._shipment, pickled(task.job.work), files, self._mailbox, ticket
        )
        self._tasks[ticket] = task

    def _poll(self) -> Iterator[tuple[Any, Event]]:
        tickets = {task.reference: ticket for ticket, task in self._tasks.items()}
        ended, _ = self._ray.wait(list(tickets), timeout=POLL_SECONDS)
        try:
            letters = self._mailbox.get_nowait_batch(self._mailbox.size())
        except self._ray.exceptions.RayError as error:
            raise RecurlError(f"The Ray cluster's head has stopped answering: {error}") from error
        for ticket, letter in letters:
            if task := self._tasks.get(ticket):
                if isinstance(letter, Progress):
                    yield task.job.key, letter
                else:
                    letter.apply(task.job.run)
                    task.deaths = 0
        for reference in ended:
            task = self._tasks.pop(tickets[reference])
            if outcome := self._outcome(task):
                task.lock.close()
                yield task.job.key, outcome

    def _outcome(self, task: _Task) -> Result | Failure | None:
        """None if its worker has died, and it now runs again."""
        errors = self._ray.exceptions
        try:
            return _explained(self._ray.get(task.reference))
        except errors.RayTaskError as error:
            raise RecurlError(
                f"A node cannot run recurl's tasks: {error.cause}. Install recurl {__version__} "
                "on each, in the environment that starts Ray."
            ) from error
        except errors.RayError as error:
            task.deaths += 1
            cause = type(error).__name__
        if task.deaths >= ATTEMPTS or task.is_cancelled:
            return Failure(f"Its worker died {counted(task.deaths, 'time')} ({cause}).")
        logger.warning("A worker has died (%s), so its task runs again.", cause)
        self._submit(task)
        return None

    def _interrupt(self) -> None:
        for task in self._tasks.values():
            task.is_cancelled = True
            self._ray.cancel(task.reference, force=True)


def _explained(outcome: Result | Failure) -> Result | Failure:
    if not (isinstance(outcome, Failure) and outcome.lacks_a_file):
        return outcome
    return outcome._replace(
        cause=f"{outcome.cause}. The cluster gets the files that env_kwargs name by a relative "
        "path, and the modules that the env imports or --allow-import names."
    )


def _endpoint(address: str) -> tuple[str, int] | None:
    if address == "auto":
        return None
    with contextlib.suppress(ValueError):
        url = urlsplit(address if "://" in str(address) else f"//{address}")
        if url.hostname and url.port and url.scheme in ("", "ray"):
            return url.hostname, url.port
    raise RecurlError(
        f"A Ray cluster's address is HOST:PORT, as `ray start --head` prints it, or auto; "
        f"not {address!r}."
    )


def _connect(ray: Any, address: str, endpoint: tuple[str, int] | None) -> None:
    try:
        if endpoint:  # Ray itself would keep trying for minutes
            socket.create_connection(endpoint, _SECONDS_TO_ANSWER).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise RecurlError(
            f"Cannot join a Ray cluster at {address!r}: {str(error).rstrip('.')}. Give the address "
            "that `ray start --head` printed, on a machine that is one of the cluster's nodes."
        ) from error


def _work(
    version: str, shipment: Shipment, work: bytes, files: Changes | None, mailbox: Any, ticket: int
) -> Result | Failure:
    """A task. It works on a copy of the run, and sends back each checkpoint."""
    if version != __version__:
        raise RecurlError(f"it has recurl {__version__}")
    shipment.unpack()
    if files is None:
        return attempt(work, None, lambda value: mailbox.put((ticket, Progress(value))))
    with tempfile.TemporaryDirectory(prefix="recurl-") as scratch:
        files.apply(run := Path(scratch, "run"))
        original, reported = Original(run), -math.inf
        original.changes()

        def report(value: Any) -> None:
            nonlocal reported
            is_saved = original.has_new_checkpoint
            if is_saved:
                mailbox.put((ticket, original.changes()))
            if is_saved or time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                mailbox.put((ticket, Progress(value)))
                reported = time.monotonic()

        outcome = attempt(work, run, report)
        if original.has_new_checkpoint:
            mailbox.put((ticket, original.changes()))
        return outcome
