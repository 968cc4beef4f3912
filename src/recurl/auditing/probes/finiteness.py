"""Finds the first operation that made a loss, or its gradient, infinite or NaN."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl.auditing import sites
from recurl.auditing.findings import Finding, fault
from recurl.auditing.probes.graph import Graph, Node, origin
from recurl.auditing.probes.operations import Labels
from recurl.auditing.sites import Site

_FIX = (
    "Keep that operation inside its domain: take log-probabilities from logits (log_softmax, "
    "torch.distributions), add an epsilon under a root or a division, and mask an operation's "
    "input, not its result."
)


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
        made = [("made at", birth.site) for birth in births[:1]]
        return fault("nan-loss", site, f"The loss is not finite. {cause}", _FIX, made)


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
    return fault("nan-loss", site, message, _FIX, [("made at", made.stack[0])] if made else [])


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
