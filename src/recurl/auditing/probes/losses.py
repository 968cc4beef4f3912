"""Recognises the terms of a loss by the operations that make them: values, targets and ratios."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from recurl.auditing import sites
from recurl.auditing.findings import Finding, fault
from recurl.auditing.probes.broadcasts import LOSSES
from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Graph, Node
from recurl.auditing.probes.operations import is_discount, node_of
from recurl.auditing.probes.provenance import Provenance
from recurl.auditing.sites import Site
from recurl.auditing.trace import Trace

TOLERANCE = 1e-3
"""Of the mean size of a log-ratio, in float32 on the CPU."""
LOOSE_TOLERANCE = 0.03
_KEEPING = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "view_as", "expand", "expand_as", "T"),
    *("transpose", "permute", "contiguous", "clone", "to", "float", "double", "cpu", "cuda", "neg"),
    *("getitem", "setitem", "gather", "index_select", "masked_select", "take_along_dim", "stack"),
    *("cat", "concat", "chunk", "split", "unbind", "flip", "where", "masked_fill", "sum", "mean"),
    *("max", "amax", "min", "amin", "minimum", "maximum", "clamp", "clip", "prod", "add", "radd"),
    *("mul", "rmul", "div", "truediv", "broadcast_tensors"),
}
_RATIO_FIX = (
    "Store the log-probability of the very action that is learned from, and give the learner the "
    "actor's inputs: the same state and normalisation, and no dropout or batch statistics."
)


class Kind(IntEnum):
    """Where two meet, the result is of the later kind."""

    VALUE = 1  # a layer's output
    NORMALISER = 2  # logsumexp
    ADVANTAGE = 3  # something minus a value
    LOG_PROB = 4
    LOG_RATIO = 5  # something minus a constant of its shape
    RATIO = 6
    SURROGATE = 7  # a ratio times a constant
    TARGET = 8  # it holds a discounted value
    TD_ERROR = 9  # a target and another value


class Term(NamedTuple):
    kind: Kind
    site: Site = sites.NOWHERE
    """Where a target's value was discounted, or a ratio's denominator was stored."""
    value: Node = None
    """That value."""
    base: Kind | None = None
    """What a log-ratio is, if it turns out to be none."""
    ratio: Tensor | None = None
    is_certain: bool = False
    """The ratio came from a logarithm, and is not just any quotient."""


class Leak(NamedTuple):
    """Gradient that goes on into `value`, though it should stop there."""

    value: Node
    finding: Finding


class LossTerms:
    """Marks nodes with their `Term`, and those of a PPO ratio or a `Leak` with that too."""

    def __init__(self, trace: Trace, provenance: Provenance) -> None:
        self._trace, self._provenance = trace, provenance
        self._judged: set[Site] = set()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if not self._trace.recording or (node := node_of(out)) is None:
            return
        if any(node is node_of(tensor) for tensor in inputs if tensor is not out):
            return
        name = name.strip("_")
        name = name[1:] if name in ("iadd", "isub", "imul") else name
        # An operation in place has replaced its operand's node.
        own = next((source for source, _ in node.next_functions if source is not None), None)
        nodes = [own if x is out else node_of(x) for x in inputs]
        terms = [None if n is None else n.metadata.get("term") for n in nodes]
        is_new = "term" not in node.metadata
        if is_new and (term := self._term(name, args, inputs, nodes, terms, out)) is not None:
            node.metadata["term"] = term

    def _term(
        self, name: str, args: Any, inputs: list[Tensor], nodes: list[Node], terms: Any, out: Tensor
    ) -> Term | None:
        if name in ("linear", "logsumexp"):
            return Term(Kind.VALUE if name == "linear" else Kind.NORMALISER)
        first: Term | None = terms[0] if terms else None
        if name in ("log", "log_softmax"):
            return Term(Kind.LOG_PROB)
        node: Node = out.grad_fn
        is_over_constant = (
            len(inputs) == 2
            and inputs[0].requires_grad > inputs[1].requires_grad
            and inputs[0].numel() == inputs[1].numel()
        )
        if (
            name in ("div", "truediv")
            and is_over_constant
            and (not first or first.kind > Kind.ADVANTAGE)
        ):
            return Term(Kind.RATIO, self._stored_at(inputs[1]), ratio=out.detach().clone())
        if name == "exp":
            if first is None or first.kind != Kind.LOG_RATIO:
                return None
            return Term(Kind.RATIO, first.site, ratio=out.detach().clone(), is_certain=True)
        if name in ("sub", "subtract", "rsub") or name in LOSSES:
            term = _difference(terms, is_reversed=name == "rsub")
            if name in LOSSES:
                return _squared(term, node)
            if is_over_constant and (term is None or term.kind < Kind.TARGET):
                return Term(Kind.LOG_RATIO, self._stored_at(inputs[1]), base=term and term.kind)
            return term
        is_square = name == "mul" and len(nodes) == 2 and nodes[0] is nodes[1]
        if name in ("pow", "square", "abs") or is_square:
            return _squared(first, node)
        if name not in _KEEPING or not any(terms):
            return None
        term = max(filter(None, terms), key=lambda term: term.kind)
        if name in ("mul", "rmul"):
            return _product(term, args, nodes, terms, node)
        is_clipped = name in ("clamp", "clip") and term.kind == Kind.RATIO and _is_around_one(args)
        is_bounded = name in ("min", "minimum", "max", "maximum") and term.is_certain
        if is_clipped or (is_bounded and len(inputs) == 2 and term.ratio is not None):
            node.metadata["ratio"] = term, nodes[terms.index(term)], sites.here()
        if term.kind == Kind.RATIO and out.numel() < inputs[0].numel() and name != "clamp":
            return term._replace(ratio=out.detach().clone())  # some rows of it, or a product
        return term

    def _stored_at(self, constant: Tensor) -> Site:
        moves = self._provenance.of([constant])
        return next((move.site for move in moves if move.tick < self._trace.ticks), sites.NOWHERE)

    def check_ratios(self, graph: Graph, losses: list[Tensor], seeds: list[Any]) -> Finding | None:
        """Judges each ratio the first time that it is seen."""
        found = [node.metadata["ratio"] for node in graph.nodes if "ratio" in node.metadata]
        new = [entry for entry in found if entry[2] not in self._judged]
        self._judged.update(site for *_, site in new)
        for term, node, site in new:
            behind = Graph.behind([node])
            # Only an update before the first env step leaves the learner equal to the actor.
            moved = {self._trace.moved_at.get(id(weight), 0) for weight in behind.leaves}
            if moved - {0} or not self._trace.ticks:
                continue
            (gradient,) = differentiate(losses, [GradientEdge(node, 0)], seeds)
            if gradient is None or gradient.numel() != term.ratio.numel() or not gradient.any():
                continue
            ratio = term.ratio.flatten()[gradient.flatten() != 0]
            is_exact = (
                ratio.is_cpu and ratio.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
            )
            error = float(ratio.log().abs().mean())
            if not error <= (TOLERANCE if is_exact else LOOSE_TOLERANCE):
                self._trace.ratio_error = error
                message = (
                    "Before any weight has moved, the ratio of the learner's probabilities to the "
                    f"stored ones runs from {ratio.min():.4g} to {ratio.max():.4g}. It should be 1."
                )
                return fault("ratio-not-one", site, message, _RATIO_FIX, cause=term.site)
            noisy = next((n.metadata["noise"] for n in behind.nodes if "noise" in n.metadata), None)
            if noisy is not None:
                message = (
                    f"The learner's policy runs {noisy[0]} in training mode, so its ratio to the "
                    "stored probabilities is not 1, even before any weight has moved."
                )
                return fault("ratio-not-one", site, message, _RATIO_FIX, cause=noisy[1])
        return None


def leaks(
    graph: Graph, losses: list[Tensor], seeds: list[Any]
) -> Iterator[tuple[Finding, list[Tensor]]]:
    """Each leak that this loss sends gradient through, and the parameters that get it."""
    found: dict[Site, dict[Node, Leak]] = {}
    for node in graph.nodes:
        if (leak := node.metadata.get("leak")) is not None:
            found.setdefault(Site(leak.finding.file, leak.finding.line), {})[node] = leak
    for by_node in found.values():
        gradients = differentiate(losses, [GradientEdge(node, 0) for node in by_node], seeds)
        live = [
            leak
            for leak, gradient in zip(by_node.values(), gradients, strict=True)
            if gradient is not None and gradient.any()
        ]
        if live:
            yield live[0].finding, Graph.behind(leak.value for leak in live).leaves


def _difference(terms: list[Term | None], is_reversed: bool) -> Term | None:
    left, right = [*terms, None][:2]
    left, right = (right, left) if is_reversed else (left, right)
    known = sorted(filter(None, (left, right)), key=lambda term: term.kind)
    kinds = [term.base or term.kind for term in known]
    if len(known) == 2 and kinds[1] == Kind.TARGET and kinds[0] in (Kind.VALUE, Kind.ADVANTAGE):
        return known[1]._replace(kind=Kind.TD_ERROR)
    if right is not None and right.kind == Kind.NORMALISER:
        return Term(Kind.LOG_PROB)
    if right is not None and right.kind == Kind.VALUE and kinds[-1] < Kind.TARGET:
        return Term(Kind.ADVANTAGE)
    return known[-1] if known else None


def _product(term: Term, args: Any, nodes: list[Node], terms: Any, node: Node) -> Term | None:
    learned = [source for source in nodes if source is not None]
    if len(learned) == 1:
        if term.kind == Kind.VALUE and any(map(is_discount, args)):
            return Term(Kind.TARGET, sites.here(), learned[0])
        return term._replace(kind=Kind.SURROGATE) if term.kind == Kind.RATIO else term
    kinds = [found and (found.base or found.kind) for found in terms]
    for policy, weight, value in zip(kinds, kinds[::-1], nodes[::-1], strict=True):
        if policy in (Kind.LOG_PROB, Kind.RATIO) and weight in (Kind.ADVANTAGE, Kind.TD_ERROR):
            message = (
                "The advantage has a graph, so the policy's loss trains the critic too: to make "
                "the advantage large, and not to predict the return."
            )
            fix = "Multiply with advantage.detach()."
            finding = fault("target-not-detached", sites.here(), message, fix)
            node.metadata["leak"] = Leak(value, finding)
    return None


def _squared(term: Term | None, node: Node) -> Term | None:
    if term is not None and term.kind == Kind.TD_ERROR:
        message = (
            "The bootstrapped value in this target has a graph, so the loss moves the target "
            "towards the prediction too."
        )
        fix = "Compute the target under torch.no_grad(), or detach it."
        finding = fault("target-not-detached", sites.here(), message, fix, cause=term.site)
        node.metadata["leak"] = Leak(term.value, finding)
    # The square of an action's distance from the mean is a Gaussian's log-density.
    return Term(Kind.LOG_PROB) if term is not None and term.kind == Kind.ADVANTAGE else None


def _is_around_one(args: Any) -> bool:
    bounds = [float(x) for x in args[1:] if isinstance(x, int | float) or _is_scalar(x)]
    return len(bounds) == 2 and 0.3 <= min(bounds) < 1 < max(bounds) <= 3


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
