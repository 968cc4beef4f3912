"""Forks the nurseries while the program runs, and starts the twins that return into it."""

import sys
import threading
from collections.abc import Callable

import torch

from recurl.auditing.probes.tape import Tape
from recurl.auditing.trace import Trace
from recurl.auditing.twins import nursery
from recurl.auditing.twins.nursery import Nursery
from recurl.auditing.twins.twin import Twin


class Launcher:
    """One nursery stands at the first env step, and one at the first after an update.

    The second spares each twin the program's start-up. The first sees a replay's warm-up.
    """

    def __init__(self, trace: Trace, tape: Tape, in_twin: Callable[[], None]) -> None:
        self._trace, self._tape, self._in_twin = trace, tape, in_twin
        self._nurseries: list[Nursery] = []
        self.twin: Twin | None = None
        """Set in a twin."""
        self.problem = ""

    def after_env_step(self) -> None:
        is_due = len(self._nurseries) <= min(self._trace.backwards, 1) and self._trace.recording
        if not is_due or self.problem or self._tape.problem:
            return
        if sys.platform != "linux":
            self.problem = "a twin needs Linux's fork"
        elif torch.cuda.is_initialized():
            self.problem = "a twin cannot use CUDA; audit on the CPU"
        elif threading.current_thread() is not threading.main_thread():
            self.problem = "a twin needs the main thread"
        else:
            self._fork()

    def best_nursery(self) -> Nursery | None:
        """The later one, unless it has missed much of what was played."""
        late = [found for found in self._nurseries if found.position < 0.4 * len(self._tape)]
        return late[-1] if late else next(iter(self._nurseries), None)

    def forget(self) -> None:
        """In a forked child: the parent's nurseries are not the child's to use or end."""
        self._nurseries = []

    def close(self) -> None:
        while self._nurseries:
            self._nurseries.pop().close()

    def _fork(self) -> None:
        try:
            forked = nursery.fork(len(self._tape))
        except (OSError, EOFError) as error:
            self.problem = f"the program could not be forked: {error}"
            return
        if isinstance(forked, Nursery):
            self._nurseries.append(forked)
        else:
            self.twin = Twin(*forked)
            self._tape.play_back(set(forked[0].calls), self.twin.answer)
            self._in_twin()
