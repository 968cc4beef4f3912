"""What runs in a replay: it plays the tape back, reports each backward pass, and learns nothing."""

import contextlib
import copy
import os
import pickle
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode, _pop_mode

from recurl.auditing import sites
from recurl.auditing.counterfactual import edits, isolation
from recurl.auditing.counterfactual.edits import Edit, Reply
from recurl.auditing.counterfactual.interventions import shift_gaussian_draws
from recurl.auditing.counterfactual.pairings import Pairings, Setup
from recurl.auditing.probes.graph import Graph
from recurl.auditing.probes.operations import OperationProbe
from recurl.auditing.probes.tape import Attributes, Call
from recurl.auditing.sites import Site
from recurl.auditing.trace import Answer
from recurl.ops import backend

DONORS = 100
PASSES_PER_ROUND = 32
ENOUGH_PAIRS = 400
PASSES_PER_LATE_LOSS = 4


class Playback:
    """The tape, unpickled once in the fork server for all of its replays."""

    def __init__(self, answers: list[Answer], rewards: list[Edit]) -> None:
        """`rewards` has an edit for each step, which all replays share."""
        self.calls = [answer.call for answer in answers]
        self._answers, self._rewards = answers, rewards
        self._shared = _by_answer(rewards)
        self._replies: dict[int, Reply] = {}
        self._donors: dict[str, list[Any]] = {}

    def prepare(self) -> None:
        """What fails here is left to the replays: the program may define a class only later."""
        with contextlib.suppress(Exception):
            for number, (name, _) in enumerate(self.calls):
                self.reply(number, [])
                self._pool(name)

    def reply(self, number: int, changes: list[Edit]) -> Reply:
        def donors() -> Iterator[Any]:
            pool, pick = self._pool(self.calls[number][0]), int(edit.value)
            return (pool[(pick + attempt) % len(pool)] for attempt in range(len(pool)))

        with torch._C.DisableTorchFunction():
            if (reply := self._replies.pop(number, None)) is None:
                reply, changes = self._unpickled(number), self._shared.get(number, []) + changes
            for edit in changes:
                reply = edits.apply(edit, reply, donors)
        self._replies[number] = reply
        return reply

    def _unpickled(self, number: int) -> Reply:
        answer = self._answers[number]
        result, attributes = pickle.loads(answer.pickled)
        return Reply(result, attributes, answer.is_reset)

    def _pool(self, name: str) -> list[Any]:
        if name not in self._donors:
            steps = [edit for edit in self._rewards if self.calls[edit.answer][0] == name]
            with torch._C.DisableTorchFunction():
                self._donors[name] = [
                    copy.deepcopy(edits.observation_in(self._unpickled(edit.answer), edit.seat))
                    for edit in random.Random(0).sample(steps, min(len(steps), DONORS))
                ]
        return self._donors[name]


def _by_answer(changes: Iterable[Edit]) -> dict[int, list[Edit]]:
    found: dict[int, list[Edit]] = {}
    for edit in changes:
        found.setdefault(edit.answer, []).append(edit)
    return found


@dataclass(frozen=True)
class Job:
    """A replay reports the backward `passes` of these numbers. The control chooses them."""

    setup: Setup
    edits: tuple[Edit, ...] = ()
    passes: tuple[int, ...] | None = None
    enough_answers: int = 0
    enough_seconds: float = 0


class Replay:
    def __init__(self, playback: Playback, job: Job, outlet: BinaryIO) -> None:
        self._playback, self._job, self._outlet = playback, job, outlet
        self._edits = _by_answer(job.edits)
        self._used = self._passes = self._in_round = self._pairs = 0
        self._late_passes: dict[tuple[Site, ...], int] = {}
        """For each line that calls `backward`, how many more are reported after the early ones."""
        self._has_enough = False
        self._started, self._warm_up = time.monotonic(), 0.0
        self._pairings = Pairings(job.setup, is_control=job.passes is None)
        torch.distributions.Distribution.set_default_validate_args(False)
        shift_gaussian_draws()
        isolation.confine(self.stop)
        backend.available = lambda: False  # type: ignore[assignment]  # it would compile anew
        torch.autograd.backward, torch.autograd.grad = self._backward, self._grad
        optimizers: list[Any] = torch.optim.Optimizer.__subclasses__()
        for optimizer in optimizers:  # grows as it is read
            optimizer.step = lambda self, closure=None: closure and closure()
            optimizers += optimizer.__subclasses__()
        if isinstance(_get_current_function_mode(), OperationProbe):
            _pop_mode()
        self._pairings.__enter__()

    def answer(self, call: Call) -> tuple[Any, Attributes]:
        if self._used == len(self._playback.calls) or self._has_enough:
            self.stop("")
        if (recorded := self._playback.calls[self._used]) != call:
            self.stop(f"it called {call[1]} where the program had called {recorded[1]}")
        try:
            reply = self._playback.reply(self._used, self._edits.get(self._used, []))
        except Exception as error:
            self.stop(f"the audit cannot change what {'.'.join(call)} returns ({error!r})")
        self._used, self._in_round = self._used + 1, 0
        self._pairings.set_moment(self._used)
        return reply.result, reply.attributes

    def stop(self, why: str) -> NoReturn:
        try:
            self._send(why)
        finally:
            os._exit(0)

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Gradients of zero keep all replays' weights alike, however the program applies them."""
        with torch._C.DisableTorchFunction():
            for leaf in self._report(tensors).leaves:
                leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.zero_()

    def _grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        with torch._C.DisableTorchFunction():
            if any(isinstance(wanted, nn.Parameter) for wanted in inputs):
                self._report(outputs)
            return tuple(wanted * 0 for wanted in inputs)

    def _report(self, roots: Any) -> Graph:
        losses, job = [roots] if isinstance(roots, Tensor) else list(roots), self._job
        graph = Graph.behind(loss.grad_fn for loss in losses)
        self._in_round, self._passes = self._in_round + 1, self._passes + 1
        if self._passes in job.passes if job.passes else self._is_worth_reporting():
            found = self._pairings.read(graph, losses)
            found.number = self._passes
            self._send(found)
            self._pairs += min(
                (len(p.live) for p in found.pairs.values() if len(p.live) > 1), default=1
            )
        if job.passes and self._passes == job.passes[-1]:
            self.stop("")
        self._has_enough |= job.passes is None and self._has_seen_enough()
        return graph

    def _is_worth_reporting(self) -> bool:
        """The control finishes its round: a critic may be trained after all the actor's epochs."""
        caller = sites.stack(2)
        is_early = self._in_round <= PASSES_PER_ROUND and not self._has_enough
        left = self._late_passes.get(caller, PASSES_PER_LATE_LOSS)
        self._late_passes[caller] = 0 if is_early else left - 1
        return is_early or left > 0

    def _has_seen_enough(self) -> bool:
        """After a long warm-up, which every replay must play, more passes cost little."""
        job, elapsed = self._job, time.monotonic() - self._started
        self._warm_up = self._warm_up or elapsed
        if elapsed > max(job.enough_seconds, 1.25 * self._warm_up):
            return True
        has_pairs = self._pairs >= ENOUGH_PAIRS or self._in_round > PASSES_PER_ROUND
        return has_pairs and self._used >= job.enough_answers + (self._in_round == 1)

    def _send(self, message: object) -> None:
        pickle.dump(message, self._outlet)
        self._outlet.flush()
