"""Explains a backward pass that fails: a stale graph, or a loss or gradient that is not finite."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl.auditing import sites
from recurl.auditing.findings import Finding, fault
from recurl.auditing.probes.graph import Graph, Node, Origin, origin
from recurl.auditing.probes.operations import Labels
from recurl.auditing.sites import Site

Steps = Iterable[tuple[int, Site, set[int]]]
_STALE_FIX = (
    "Collect under torch.no_grad(), detach what outlives an update (state, buffers, another "
    "optimiser's features), and recompute in each loss. retain_graph=True only hides this."
)
_DOMAIN_FIX = (
    "Keep that operation inside its domain: take log-probabilities from logits (log_softmax, "
    "torch.distributions), add an epsilon under a root or a division, and mask an operation's "
    "input, not its result."
)


def mark_freed(graph: Graph, site: Site) -> None:
    for node in graph.nodes:
        if not hasattr(node, "variable"):
            node.metadata.setdefault("freed", site)


def explain(
    error: RuntimeError, graph: Graph, site: Site, update: int, steps: Steps
) -> Finding | None:
    """The finding behind PyTorch's error, if it is one of the two about stale graphs."""
    if "backward through the graph a second time" in str(error):
        freed = next((n.metadata["freed"] for n in graph.nodes if "freed" in n.metadata), None)
        what = (
            f"a graph that the backward at {freed} has already freed" if freed else "a freed graph"
        )
        story, lines = _story(graph, site, lambda node: "freed" in node.metadata)
        lines += [("freed at", freed)] if freed else []
        return fault(
            "stale-graph",
            site,
            f"This backward runs through {what}.{story}",
            _STALE_FIX,
            lines,
            _reuse(lines),
        )
    if "modified by an inplace operation" not in str(error):
        return None
    if (finding := _across_a_step(graph, site, update, steps)) is not None:
        return finding
    story, lines = _story(graph, site, _is_overwritten)
    message = f"This backward runs through a tensor that was overwritten in place.{story}"
    fix = "Build a new tensor instead: h = h * mask or torch.where, not h[done] = 0."
    return fault("stale-graph", site, message, fix, lines, _reuse(lines))


def outdated(graph: Graph, site: Site, update: int, steps: Steps) -> Finding | None:
    """PyTorch cannot tell when weights were changed through `.data`; the audit can."""
    if all(tap.call.update >= tap.call.network.changed_at for tap in graph.taps):
        return None
    return _across_a_step(graph, site, update, steps)


def _across_a_step(graph: Graph, site: Site, update: int, steps: Steps) -> Finding | None:
    """The finding if a part of the graph is older than an update."""
    old = [made for node in graph.nodes if (made := origin(node)) and made.update < update]
    if not old:
        return None
    story, lines = _story(graph, site, _older_than(update))
    leaves = {id(leaf) for leaf in graph.leaves}
    since = min(made.update for made in old)
    step = next((at for number, at, changed in steps if number > since and changed & leaves), None)
    what, fix = "an update", _STALE_FIX
    if step is not None:
        what, lines = f"the step at {step}", [*lines, ("weights changed at", step)]
        latest = max(made.tick for node in graph.nodes if (made := origin(node)))
        if old[0].tick == latest and old[0].update == update - 1:  # no env step lies in between
            fix = (
                f"Compute this loss after the step at {step}, from a new forward pass, or call "
                "every backward before any optimiser steps. Detach what this loss must not train."
            )
    message = f"This backward runs through a graph whose weights {what} has changed since.{story}"
    return fault("stale-graph", site, message, fix, lines, _reuse(lines))


def _story(
    graph: Graph, site: Site, is_old: Callable[[Node], bool]
) -> tuple[str, list[tuple[str, Site]]]:
    """Names the two ends of the edge that leads from the new graph into the old."""
    users: dict[Node, Origin | None] = {}
    for node in graph.nodes:
        made, user = origin(node), users.get(node)
        if made and is_old(node):
            reused = user.place if user else site
            lines = [("made at", made.stack[0]), ("reused at", user.stack[0] if user else site)]
            return f" It was made and kept at {made.place}, and reused at {reused}.", lines
        for child, _ in node.next_functions:
            users.setdefault(child, made or user)
    return "", []


def _reuse(lines: list[tuple[str, Site]]) -> Site | None:
    return dict(lines).get("reused at")


def _older_than(update: int) -> Callable[[Node], bool]:
    return lambda node: (made := origin(node)) is not None and made.update < update


def _is_overwritten(node: Node) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError as error:
        return "inplace" in str(error)
    return False


class Birth(NamedTuple):
    operation: str
    site: Site
    meant: bool
    """The script asked for an infinity, as when it masks logits."""


class Finiteness:
    """Follows non-finite values forward. They are harmless until one arrives in a loss."""

    def __init__(self) -> None:
        self._births: Labels[Birth] = Labels()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if not out.is_floating_point() or "empty" in name or is_finite([out]):
            return
        inherited = [birth for birth in self._births.among(inputs) if not birth.meant]
        if inherited:
            self._births[out] = inherited[0]
        elif out.isnan().any():
            self._births[out] = Birth(name, sites.here(), meant=False)
        else:
            asked = any(isinstance(arg, float) and math.isinf(arg) for arg in args)
            masks = self._births.among(inputs)
            self._births[out] = masks[0] if masks else Birth(name, sites.here(), asked)

    def of_loss(self, losses: list[Tensor], site: Site) -> Finding:
        births = self._births.among(losses)
        cause = "It was made so outside PyTorch."
        if births:
            operation, where = births[0].operation.strip("_"), births[0].site
            cause = f"The first operation to give inf or NaN was `{operation}` at {where}."
        made = births[0].site if births else None
        return fault("nan-loss", site, f"The loss is not finite. {cause}", _DOMAIN_FIX, cause=made)


def of_gradient(graph: Graph, backward: Callable[[], object], site: Site) -> Finding:
    """Runs `backward` again, watching for the first node that spoils a finite gradient."""
    spoilers: list[Node] = []

    def watch(node: Node) -> Any:
        def hook(produced: Any, received: Any) -> None:
            if not spoilers and is_finite(received) and not is_finite(produced):
                spoilers.append(node)

        return node.register_hook(hook)

    handles = [watch(node) for node in graph.nodes]
    try:
        backward()
    finally:
        for handle in handles:
            handle.remove()
    cause, made = "It overflowed while being summed.", None
    if spoilers:
        made = origin(spoilers[0]) or _origin_of_consumer(graph, spoilers[0])
        cause = f"The first derivative to give inf or NaN was {spoilers[0].name()}"
        cause += f", of `{made.operation.strip('_')}` at {made.place}." if made else "."
    message = f"The loss is finite, but its gradient is not. {cause}"
    return fault("nan-loss", site, message, _DOMAIN_FIX, cause=made.stack[0] if made else None)


def is_finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(
        tensor is None
        or tensor.is_sparse
        or tensor.is_meta
        or math.isfinite(abs(tensor.detach().sum().item()))  # quick, but a sum can overflow
        or bool(torch.isfinite(tensor).all())
        for tensor in tensors
    )


def _origin_of_consumer(graph: Graph, node: Node) -> Any:
    """A composite operation stamps only its last node, which lies between this one and the loss."""
    for consumer in reversed(graph.nodes[: graph.nodes.index(node)]):
        if any(child is node for child, _ in consumer.next_functions):
            if made := origin(consumer):
                return made
            node = consumer
    return None
