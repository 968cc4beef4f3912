"""One audit: fits the probes, decides when enough has been seen, and writes the report."""

import contextlib
import signal
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from recurl.auditing.conclusion import Evidence, conclude
from recurl.auditing.counterfactual.fork_server import Launcher
from recurl.auditing.labelling.actors import episodes_acted
from recurl.auditing.probes import agents, processes
from recurl.auditing.probes.backward import BackwardProbe
from recurl.auditing.probes.broadcasts import Broadcasts
from recurl.auditing.probes.cores import CoreProbe
from recurl.auditing.probes.encoders import FirstLayers
from recurl.auditing.probes.envs import EnvProbe
from recurl.auditing.probes.failures import Finiteness
from recurl.auditing.probes.gradients import BlankRows
from recurl.auditing.probes.graph import Gates
from recurl.auditing.probes.losses import LossTerms
from recurl.auditing.probes.operations import OperationProbe
from recurl.auditing.probes.packing import Packing
from recurl.auditing.probes.patches import Patches
from recurl.auditing.probes.processes import Forks
from recurl.auditing.probes.provenance import Provenance, UnknownMemory
from recurl.auditing.probes.tape import Tape
from recurl.auditing.probes.weights import Weights
from recurl.auditing.report import Report
from recurl.auditing.trace import Trace
from recurl.errors import RecurlError

ROUNDS = 3
"""A first rollout starts from zeros, which hides most faults. Without memory, one fewer."""
REAL_UPDATES = 5
SHARE_FOR_RUNNING = 0.8
"""Of the time allowed; the checks need the rest."""
SHARE_FOR_WAITING = 0.35
"""After this much of it, a program that has shown the least that is needed is stopped."""
UPDATES_WITHOUT_ENV = 10
"""Times the updates asked for. A program that has not even reset an env by then has none."""
_watching = threading.Lock()


class Enough(BaseException):
    """Unwinds the audited program. Not an `Exception`, so that its own handlers let it pass."""


@dataclass(frozen=True)
class Limits:
    updates: int = 20
    episodes: int = 10
    seconds: float = 120.0
    trial_episodes: int = 1
    only: str | None = None

    def __post_init__(self) -> None:
        if self.only not in (None, "state"):
            raise RecurlError(f"The audit's `only` must be 'state' or None; got {self.only!r}.")
        for name, value in vars(self).items():
            if name != "only" and (not isinstance(value, int | float) or not 0 < value < 1e9):
                raise RecurlError(f"The audit's {name} must be a positive number; got {value!r}.")


class Session:
    """A context manager. On exit `report` is complete, even if the program raised an error."""

    def __init__(
        self, limits: Limits, cells: Collection[type | str] = (), whole_run: bool = False
    ) -> None:
        self.report = Report(only=limits.only)
        self.trace = Trace(whole_run=whole_run)
        self._limits = limits
        self._cells = [cell if isinstance(cell, str) else cell.__name__ for cell in cells]
        self._patches = Patches(self.trace)
        self._env_patches = Patches(self.trace)
        """These stay active in a replay."""
        self._tape = Tape(self.trace)
        self._tape.problem = "no replays were asked for" * bool(limits.only)
        self._launcher = Launcher(self.trace, self._tape, self._env_patches.move_here)
        self._timed_out = self._has_alarm = self._is_dormant = False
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
            self._env_patches.close()
            self._patches.close()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> bool:
        if (replay := self._launcher.replay) is not None:
            replay.stop(f"it stopped with {type(error).__name__}: {error}" if error else "")
        self._deadline = None
        end = self._started + self._limits.seconds
        with contextlib.closing(self._launcher):
            with contextlib.closing(self._patches), contextlib.closing(self._env_patches):
                self._weights.settle(finishing=True)
                if isinstance(error, KeyboardInterrupt):
                    return False
                of_child = None if self.trace.updates else self._forks.result(end)
            expected = error is None or isinstance(error, Enough) or error is self._backward.crash
            self.crash = None if expected else error
            if of_child is None:
                self._conclude(end)
            else:
                vars(self.report).update(vars(of_child), target=self.report.target)
        return expected

    def _conclude(self, end: float) -> None:
        evidence = Evidence(
            trace=self.trace,
            weights=self._weights,
            unknown_memory=self._unknown,
            unseen_cells=self._cores.unseen_cells,
            tape=self._tape,
            launcher=self._launcher,
            crash=self.crash,
            timed_out=self._timed_out,
            spawned=self._forks.started_others,
        )
        conclude(evidence, self.report, self._limits.trial_episodes, end)

    def _fit_probes(self) -> None:
        trace, patches, gates = self.trace, self._patches, Gates()
        self._started = time.monotonic()
        self._deadline = self._started + SHARE_FOR_RUNNING * self._limits.seconds
        processes.end_with(patches)
        self._forks = Forks(patches, self._in_child)
        self._run_eagerly()
        operations, provenance = OperationProbe(trace, patches), Provenance(trace)
        self._cores = CoreProbe(trace, patches, gates, provenance, self._cells)
        self._weights = Weights(
            trace, patches, operations, self._cores.networks, self._check_progress
        )
        values, packing, first_layers = Finiteness(), Packing(trace), FirstLayers(trace)
        terms = LossTerms(trace, provenance)
        self._unknown = UnknownMemory(trace, self._cores.networks)
        self._cores.on_packed, self._cores.on_call = packing.from_module, first_layers.on_call
        operations.observers += [self._weights.usage, values, packing, first_layers, self._unknown]
        operations.observers += [BlankRows(trace), Broadcasts(trace), provenance, terms]
        self._backward = BackwardProbe(trace, patches, gates, self._weights, values, terms, _stop)
        agents.fit(trace, patches, self._env_patches, self._cores)
        self._envs = EnvProbe(
            trace,
            self._env_patches,
            self._tape,
            self._before_env_step,
            self._launcher.after_env_step,
        )
        self._cores.before_call = self._envs.on_training
        self._backward.before_pass = self._before_backward
        patches.enter_context(register_module_forward_pre_hook(self._before_module))
        patches.enter_context(operations)
        self._set_alarm()

    @contextlib.contextmanager
    def _in_child(self) -> Iterator[None]:
        """Goes on in a forked child once it calls a module. A worker that only steps never does."""
        self._is_dormant = not self.trace.updates
        try:
            yield
        except BaseException as error:
            if not self._patches.active and self._launcher.replay is None:
                raise
            expected = isinstance(error, Enough) or error is self._backward.crash
            self.crash = None if expected else error
        if (replay := self._launcher.replay) is not None:
            replay.stop("")
        if self._patches.active:
            self._deadline = None
            self._weights.settle(finishing=True)
            self._patches.suspend()
            self._env_patches.suspend()
            with contextlib.closing(self._launcher):
                if self.trace.backwards:
                    self._conclude(self._started + self._limits.seconds)
                    self._forks.deliver(self.report, wake=self._has_alarm)
            if self.crash is not None:
                raise self.crash

    def _before_module(self, *_: Any) -> None:
        if self._is_dormant:
            self._is_dormant = False
            self.trace.forget()
            self._launcher.forget()
            self._patches.move_here()
            self._env_patches.move_here()
        if self._patches.active:
            self._envs.on_module()

    def _before_backward(self) -> None:
        self._forks.claim()
        self._envs.on_training()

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
            self._has_alarm = True
            handler = signal.signal(signal.SIGALRM, self._on_alarm)
            self._patches.callback(signal.signal, signal.SIGALRM, handler)
            self._patches.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, SHARE_FOR_RUNNING * self._limits.seconds, 0.5)

    def _on_alarm(self, *_: Any) -> None:
        if self._deadline is not None and self._forks.has_result and not self.trace.updates:
            raise Enough
        self._check_time()

    def _before_env_step(self) -> None:
        self._weights.settle()
        self._check_time()

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._timed_out |= self.trace.recording
            raise Enough

    def _check_progress(self) -> None:
        """After each update: records until enough is seen, then lets a few real updates pass."""
        trace, limits = self.trace, self._limits
        has_env = trace.ticks or self._envs.was_reset
        if not has_env and trace.updates >= UPDATES_WITHOUT_ENV * limits.updates:
            raise Enough
        if self._stop_at is None:
            seen = trace.updates >= limits.updates and trace.episodes >= limits.episodes
            late = time.monotonic() - self._started > SHARE_FOR_WAITING * limits.seconds
            taught = trace.rewarded or any(o.moved for o in self._weights.owned.values())
            rounds = ROUNDS if self._cores.networks else ROUNDS - 1
            seen = seen and taught and trace.rounds >= rounds and self._has_seen_the_actor()
            if seen or (late and trace.episodes and trace.rounds > 1):
                trace.recording, self._timed_out = False, not seen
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


def _stop() -> None:
    raise Enough
