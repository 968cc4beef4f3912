"""Meets each backward pass of the script: measures it first, and explains it if it fails."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from recurl.auditing import sites
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.probes import broadcasts, encoders, failures
from recurl.auditing.probes.failures import Finiteness, is_finite
from recurl.auditing.probes.gradients import Passes, behind_masks, differentiate
from recurl.auditing.probes.graph import Gates, Graph, origin
from recurl.auditing.probes.losses import LossTerms, leaks
from recurl.auditing.probes.patches import Patches
from recurl.auditing.probes.weights import Weights
from recurl.auditing.sites import Site
from recurl.auditing.trace import Backward, Call, Trace

MEASURED_PER_ROUND = 24
"""For each line that calls `backward`: a critic may be trained only after all of the actor's."""
MEASURED_IN_FULL = 100
"""After this many passes, only every tenth round is measured."""
MAPPED_ROUNDS = (0, 3, 12)
MANY_GRAPHS = 16


class BackwardProbe:
    def __init__(
        self,
        trace: Trace,
        patches: Patches,
        gates: Gates,
        weights: Weights,
        values: Finiteness,
        terms: LossTerms,
        stop: Callable[[], None],
    ) -> None:
        self._trace, self._patches, self._gates = trace, patches, gates
        self._weights, self._values, self._stop = weights, values, stop
        self._terms = terms
        self._leaks: list[tuple[Finding, list[Tensor]]] = []
        self._tick = self._measured = 0
        self._in_round: Counter[tuple[Site, ...]] = Counter()
        self._maps_due = list(MAPPED_ROUNDS)
        self._inside = False
        self.site = sites.NOWHERE
        self.before_pass: Callable[[], None] = lambda: None
        self.crash: BaseException | None = None
        """The script's error, if a finding explains it."""
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.autograd, "grad", self._grad)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        names = ("grad_tensors", "retain_graph", "create_graph")
        given = dict(zip(names, args, strict=False)) | kwargs
        self._meet(lambda: original(tensors, *args, **kwargs), tensors, given.get(names[0]), given)

    def _grad(self, original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inputs if isinstance(inputs, Tensor | dict) else tuple(inputs)
        names = ("grad_outputs", "retain_graph", "create_graph")
        given = (
            dict(zip(names, args, strict=False)) | kwargs | {"inputs": inputs, "accumulates": False}
        )
        trains = any(isinstance(wanted, nn.Parameter) for wanted in _listed(inputs))
        if not trains or given.get("is_grads_batched"):
            return original(outputs, inputs, *args, **kwargs)
        return self._meet(
            lambda: original(outputs, inputs, *args, **kwargs), outputs, given.get(names[0]), given
        )

    def _meet(self, run: Callable[[], Any], roots: Any, seeds: Any, given: dict[str, Any]) -> Any:
        losses = _listed(roots)
        if self._inside or not all(isinstance(loss, Tensor) for loss in losses):
            return run()
        trace, graph, site = self._trace, Graph(), sites.here()
        self.before_pass()
        self.site, self._inside = site, True
        try:
            with self._patches.measuring("a backward pass"):
                graph = Graph.behind(loss.grad_fn for loss in losses)
                self._leaks = []
                self._before(graph, losses, _listed(seeds) or [None] * len(losses))
                if given.get("accumulates", True) and trace.recording:
                    self._weights.accumulation.before_backward(graph.leaves, site)
            if "nan-loss" in trace.findings:
                self._stop()
            with torch._C.DisableTorchFunction():
                result = run()
        except RuntimeError as error:
            self._explain(error, graph)
            raise
        finally:
            self._inside = False
        with self._patches.measuring("a backward pass"):
            wanted = {id(leaf) for leaf in _listed(given.get("inputs")) or graph.leaves}
            for finding, leaves in self._leaks if given.get("accumulates", True) else ():
                self._weights.accumulation.spoil((w for w in leaves if id(w) in wanted), finding)
        steps = self._weights.steps
        if given.get("inputs") is None and (
            old := failures.outdated(graph, site, trace.updates, steps)
        ):
            trace.found(old)
        if not (given.get("retain_graph") or given.get("create_graph")):
            failures.mark_freed(graph, site)
        return result

    def _before(self, graph: Graph, losses: list[Tensor], seeds: list[Any]) -> None:
        trace, event = self._trace, Backward(self.site)
        if trace.ticks != self._tick:
            self._tick, self._in_round = trace.ticks, Counter()
            trace.rounds += 1
        self._in_round[caller := sites.stack(2)] += 1
        is_measured = trace.recording and self._in_round[caller] <= MEASURED_PER_ROUND
        trace.backwards += 1
        trace.add(event)
        self._weights.before_backward(graph)
        self._note_graph_per_step(graph)
        if not is_finite(losses):
            trace.found(self._values.of_loss(losses, self.site))
            return
        try:
            gradients = differentiate(losses, graph.leaves, seeds)
        except RuntimeError:
            return  # the script's own pass is about to fail in the same way
        if not is_finite(gradients):
            again = lambda: differentiate(losses, graph.leaves, seeds)  # noqa: E731
            trace.found(failures.of_gradient(graph, again, self.site))
            return
        if is_measured:
            trace.broadcasts += broadcasts.in_loss(graph, losses, seeds, trace.backwards)
            if "target-not-detached" not in trace.findings:
                self._leaks = list(leaks(graph, losses, seeds))
            if off := self._terms.check_ratios(graph, losses, seeds):
                trace.found(off)
        due = self._measured < MEASURED_IN_FULL or trace.rounds % 10 == 0
        if is_measured and graph.taps and due:
            self._measured += 1
            widest = max(graph.nodes, key=lambda node: node.metadata.get("terms", 0))
            event.widest = made.stack[0] if (made := origin(widest)) else None
            passes = Passes(graph, self._gates, losses, seeds)
            event.readings = passes.read()
            behind = list(behind_masks(graph, self._gates, losses, seeds))
            passes.read_masked(event.readings, behind)
            encoders.trace_observations(graph, self._gates)
            if self._maps_due and trace.rounds >= self._maps_due[0]:
                del self._maps_due[0]
                event.sample = passes.sample(self._longest_run(event))

    def _longest_run(self, event: Backward) -> list[Call]:
        """The most steps that one network took with one batch size."""
        recent = (e for e in reversed(self._trace.events) if e in event.readings)
        calls: list[Any] = list(itertools.islice(recent, len(event.readings)))[::-1]
        runs: dict[object, list[Call]] = {}
        for call in calls:
            if event.readings[call].direct.any() or event.readings[call].flows.any():
                runs.setdefault((call.network, call.width, call.stack), []).append(call)
        return max(runs.values(), key=lambda run: sum(len(c.x) for c in run), default=calls[:1])

    def _note_graph_per_step(self, graph: Graph) -> None:
        origins = (made for node in graph.nodes if (made := origin(node)))
        ticks = {made.tick for made in origins if made.update == self._trace.updates}
        if len(ticks) >= MANY_GRAPHS:
            message = (
                f"This backward runs through one graph for each of {len(ticks)} acting steps: "
                f"{len(graph.nodes)} nodes, where one batched pass needs about "
                f"{len(graph.nodes) // len(ticks)}. Time and memory grow with each step kept."
            )
            fix = "Act under torch.no_grad(), store observations, and recompute them in one call."
            self._trace.found(note("graph-per-step", self.site, message, fix))

    def _explain(self, error: RuntimeError, graph: Graph) -> None:
        finding = failures.explain(
            error, graph, self.site, self._trace.updates, self._weights.steps
        )
        if "does not require grad" in str(error):
            finding = _no_graph(self.site)
        if finding is not None:
            self._trace.found(finding)
            self.crash = error


def _no_graph(site: Site) -> Finding:
    message = "The loss has no graph: it was built from values that were computed without one."
    fix = "Recompute log-probabilities and values from the stored observations, inside the loss."
    return fault("no-gradient", site, message, fix)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
