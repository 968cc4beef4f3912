"""Looks through a mask between a core and a head.

Such a mask keeps gradient from the core's padded steps. Yet the head's bias still learns from
them, unless the loss is masked too.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Gates, Graph, Node, blank
from recurl.auditing.probes.layouts import noise_like
from recurl.auditing.trace import Trace

FARTHEST = 8
"""How many operations may lie between the mask and the head."""


class BlankRows:
    """Marks where rows of zeros, out of something learned, are given a bias or other features."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if name == "linear" and len(inputs) == 3 and inputs[2].requires_grad:
            read = inputs[:1]
        elif name in ("cat", "concat") and out.ndim > 1 and inputs:
            read = inputs if inputs[0].shape[-1] < out.shape[-1] else []
        else:
            return
        node: Node = out.grad_fn
        for x in read if node and self._trace.recording else ():
            if x.grad_fn and (rows := ~x.any(-1)).any():
                edge = GradientEdge(x.grad_fn, x.output_nr)
                node.metadata.setdefault("blank rows", []).append((edge, rows))


def behind_masks(
    graph: Graph, gates: Gates, losses: list[Tensor], seeds: list[Any]
) -> Iterator[tuple[GradientEdge, Tensor]]:
    """For each mask its input, and a gradient on the rows that it cleared and the loss reads."""
    heads = [node for node in graph.nodes if "blank rows" in node.metadata]
    with gates.set(input="closed", start="closed"):  # a layer that feeds a core is no head
        gradients = differentiate(losses, [GradientEdge(node, 0) for node in heads], seeds)
    for node, gradient in zip(heads, gradients, strict=True):
        for edge, rows in node.metadata["blank rows"] if gradient is not None else ():
            if (read := rows & gradient.any(-1).view(rows.shape)).any():
                yield from _past_the_mask(edge, noise_like(blank(edge)) * read[..., None])


def _past_the_mask(edge: GradientEdge, seed: Tensor) -> Iterator[tuple[GradientEdge, Tensor]]:
    """Sends `seed` back to the operation that stops all of it, and steps over that one."""
    for _ in range(FARTHEST):
        node: Node = edge.node
        sources = [GradientEdge(*source) for source in node.next_functions if source[0]]
        if len(sources) != 1 or "taps" in node.metadata:
            return
        (passed,) = differentiate([edge], sources, [seed])
        if passed is None:
            return
        if not passed.any():
            if passed.shape == seed.shape:
                yield sources[0], seed
            return
        edge, seed = sources[0], passed
