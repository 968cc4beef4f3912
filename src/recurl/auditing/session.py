"""One audit: fits the probes, decides when enough has been seen, and writes the report."""

import contextlib
import signal
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from recurl.auditing.checks.actors import episodes_acted
from recurl.auditing.checks.parameters import check_parameters
from recurl.auditing.checks.verdict import check_memory
from recurl.auditing.findings import Finding
from recurl.auditing.probes import agents, children
from recurl.auditing.probes.backward import BackwardProbe
from recurl.auditing.probes.cores import CoreProbe
from recurl.auditing.probes.encoders import FirstLayers
from recurl.auditing.probes.envs import EnvProbe
from recurl.auditing.probes.finiteness import Finiteness
from recurl.auditing.probes.graph import Gates
from recurl.auditing.probes.masks import BlankRows
from recurl.auditing.probes.operations import OperationProbe
from recurl.auditing.probes.packing import Packing
from recurl.auditing.probes.patches import Patches
from recurl.auditing.probes.unknown_memory import UnknownMemory
from recurl.auditing.probes.weights import Weights
from recurl.auditing.report import Report
from recurl.auditing.trace import Trace
from recurl.errors import RecurlError

ROUNDS = 3
"""A first rollout starts from zeros, which hides most faults."""
REAL_UPDATES = 5
SHARE_FOR_RUNNING = 0.8
"""Of the time allowed; the checks need the rest."""
_watching = threading.Lock()


class Enough(BaseException):
    """Unwinds the audited program. Not an `Exception`, so that its own handlers let it pass."""


@dataclass(frozen=True)
class Limits:
    updates: int = 20
    episodes: int = 10
    seconds: float = 60.0
    trial_episodes: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not 0 < value < 1e9:
                raise RecurlError(f"The audit's {name} must be a positive number; got {value!r}.")


@contextlib.contextmanager
def audit_training(
    *,
    updates: int = 20,
    episodes: int = 10,
    seconds: float = 60.0,
    trial_episodes: int = 1,
    cells: Collection[type | str] = (),
) -> Iterator[Report]:
    """Audits the training that runs inside the block. The report is filled in when it ends.

        with recurl.audit_training() as report:
            train()
        assert report.verdict == "clean", report

    The block is stopped once `updates` updates and `episodes` episode ends have been seen, or
    after `seconds`. Most of its updates to the memory's weights are undone. `trial_episodes`
    declares memory that lasts that many episodes, and `cells` names hand-written cells. An error
    in the block is raised as usual, unless a finding explains it.
    """
    with Session(Limits(updates, episodes, seconds, trial_episodes), cells) as session:
        yield session.report


class Session:
    """A context manager. On exit `report` is complete, even if the program raised an error."""

    def __init__(
        self, limits: Limits, cells: Collection[type | str] = (), whole_run: bool = False
    ) -> None:
        self.report = Report()
        self.trace = Trace(whole_run=whole_run)
        self._limits = limits
        self._cells = [cell if isinstance(cell, str) else cell.__name__ for cell in cells]
        self._patches = Patches(self.trace)
        self._stop_at: int | None = None
        self._look_again_at = 0.0
        self._deadline: float | None = None
        self.crash: BaseException | None = None
        """The program's own error, if no finding explains it."""

    def __enter__(self) -> "Session":
        if not _watching.acquire(blocking=False):
            raise RecurlError("An audit is already running in this process; they cannot be nested.")
        self._patches.callback(_watching.release)
        try:
            self._fit_probes()
        except BaseException:
            self._patches.close()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> bool:
        self._deadline = None
        self._weights.settle(finishing=True)
        self._patches.close()
        if isinstance(error, KeyboardInterrupt):
            return False
        expected = error is None or isinstance(error, Enough) or error is self._backward.crash
        self.crash = None if expected else error
        self._write_report(self.crash)
        return expected

    def _fit_probes(self) -> None:
        trace, patches, gates = self.trace, self._patches, Gates()
        self._started = time.monotonic()
        self._deadline = self._started + SHARE_FOR_RUNNING * self._limits.seconds
        children.end_with(patches)
        self._run_eagerly()
        operations = OperationProbe(trace, patches)
        self._cores = CoreProbe(trace, patches, gates, self._cells)
        self._weights = Weights(
            trace, patches, operations, self._cores.networks, self._check_progress
        )
        values, packing, first_layers = Finiteness(), Packing(trace), FirstLayers(trace)
        self._unknown = UnknownMemory(trace, self._cores.networks)
        self._cores.on_packed, self._cores.on_call = packing.from_module, first_layers.on_call
        operations.observers += [self._weights.usage, values, packing, first_layers, self._unknown]
        operations.observers.append(BlankRows(trace))
        self._backward = BackwardProbe(trace, patches, gates, self._weights, values, _stop)
        agents.fit(trace, patches, self._cores)
        # Whatever `step` a network runs in is a trainer's, and no wrapper of the env.
        self._cores.before_call = EnvProbe(trace, patches, self._before_env_step).count
        patches.enter_context(operations)
        self._set_alarm()

    def _run_eagerly(self) -> None:
        """Compiled code would hide its calls."""

        def unchanged(original: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
            return (lambda function: function) if model is None else model

        for module, name in ((torch, "compile"), (torch.jit, "script"), (torch.jit, "trace")):
            self._patches.wrap(module, name, unchanged)

    def _set_alarm(self) -> None:
        """Stops a program that neither steps nor learns. It rings again if it is swallowed."""
        main = threading.current_thread() is threading.main_thread()
        if main and hasattr(signal, "setitimer") and not any(signal.getitimer(signal.ITIMER_REAL)):
            handler = signal.signal(signal.SIGALRM, lambda *_: self._check_time())
            self._patches.callback(signal.signal, signal.SIGALRM, handler)
            self._patches.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, SHARE_FOR_RUNNING * self._limits.seconds, 0.5)

    def _before_env_step(self) -> None:
        self._weights.settle()
        self._check_time()

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise Enough

    def _check_progress(self) -> None:
        """After each update: records until enough is seen, then lets a few real updates pass."""
        trace, limits = self.trace, self._limits
        if self._stop_at is None:
            seen = trace.updates >= limits.updates and trace.episodes >= limits.episodes
            late = time.monotonic() - self._started > 0.6 * limits.seconds
            taught = trace.rewarded or any(o.moved for o in self._weights.owned.values())
            seen = seen and taught and trace.rounds >= ROUNDS and self._has_seen_the_actor()
            if seen or (late and trace.episodes and trace.rounds > 1):
                trace.recording = False
                self._stop_at = trace.updates + REAL_UPDATES * bool(self._cores.networks)
        if self._stop_at is not None and trace.updates >= self._stop_at:
            raise Enough
        self._check_time()

    def _has_seen_the_actor(self) -> bool:
        """Reads the whole trace, so it looks again only once that has grown by a quarter."""
        events = self.trace.events
        if not self._cores.networks:
            return True
        if len(events) < self._look_again_at:
            return False
        self._look_again_at = 1.25 * len(events)
        return episodes_acted(events) >= self._limits.episodes / 2

    def _write_report(self, crash: BaseException | None) -> None:
        trace, report = self.trace, self.report
        report.env_steps, report.episodes, report.updates = (
            trace.env_steps,
            trace.episodes,
            trace.updates,
        )
        report.findings += trace.findings.values()
        if crash is not None:
            report.unchecked.append(_describe(crash))
        if not trace.ticks:
            report.unchecked.append(
                "No env was seen: no object's `step` returned (obs, reward, done, ...)."
            )
        if not trace.updates and not report.faults:
            report.unchecked.append("No update was seen in this process and thread.")
        report.unchecked += [
            f"No module of class {name} was called." for name in sorted(self._cores.unseen_cells)
        ]
        report.unchecked += [*trace.blind, *filter(None, [self._unknown.reason()])]
        check_memory(trace, report, self._limits.trial_episodes)
        if not {"nan-loss", "stale-graph", "no-gradient"} & set(trace.findings):
            findings, unchecked, idle = check_parameters(self._weights, trace.rewarded)
            report.findings += findings
            report.unchecked += unchecked
            report.parameters_without_gradient = idle
        # An actor and a critic that share a line share its fault.
        report.unchecked = list(dict.fromkeys(report.unchecked))
        distinct: dict[object, Finding] = {}
        for found in report.findings:
            distinct.setdefault((found.code, found.file, found.line), found)
        report.findings = sorted(distinct.values(), key=lambda found: found.severity != "fault")


def _stop() -> None:
    raise Enough


def _describe(crash: BaseException) -> str:
    if isinstance(crash, SystemExit):
        return f"The script exited early, with status {crash.code}."
    first_line = str(crash).partition("\n")[0]
    return f"The script stopped with {type(crash).__name__}: {first_line}"
