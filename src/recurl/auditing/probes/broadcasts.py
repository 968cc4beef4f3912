"""Records where a loss stretches its predictions against a constant, as [N, 1] against [N]."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from recurl.auditing import sites
from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Graph, Node, origin
from recurl.auditing.probes.operations import node_of
from recurl.auditing.sites import Site
from recurl.auditing.trace import Broadcast, Trace

ARITHMETIC = {"add", "radd", "sub", "rsub", "subtract", "mul", "rmul", "multiply", "div", "truediv"}
LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
SHORTEST = 3
FARTHEST = 8
"""How many operations may lie between a sum and the broadcast."""


class Stretched(NamedTuple):
    stack: tuple[Site, ...]
    prediction: GradientEdge
    shape: tuple[int, ...]
    constant: Tensor
    size: int
    """Of the axis along which the prediction was stretched."""


class Broadcasts:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        node = node_of(out) if self._trace.recording else None
        if node is None or not inputs:
            return
        if name == "linear" and not inputs[0].requires_grad:
            node.metadata["batch"] = tuple(inputs[0].shape[:-1])
        elif name in ("sum", "mean") and out.numel() < inputs[0].numel():
            node.metadata["summed"] = inputs[0].numel() // out.numel()
            if out.numel() == 1:
                node.metadata["terms"] = int(inputs[0].count_nonzero())
        elif len(inputs) == 2 and (name.strip("_") in ARITHMETIC or name in LOSSES):
            constant, prediction = sorted(inputs, key=lambda tensor: tensor.requires_grad)
            if constant.requires_grad or prediction.grad_fn is None:
                return
            shape = torch.broadcast_shapes(prediction.shape, constant.shape)
            if (size := shape.numel() // max(prediction.numel(), 1)) >= SHORTEST:
                edge = GradientEdge(prediction.grad_fn, prediction.output_nr)
                stretched = sites.stack(3), edge, tuple(prediction.shape), constant.clone(), size
                node.metadata["stretched"] = Stretched(*stretched)


def in_loss(graph: Graph, losses: list[Tensor], seeds: Any, backward: int) -> Iterator[Broadcast]:
    for node in [node for node in graph.nodes if "stretched" in node.metadata][:8]:
        found: Stretched = node.metadata["stretched"]
        behind = Graph.behind([found.prediction.node])
        batches = _batch_sizes(behind)
        (gradient,) = differentiate(losses, [GradientEdge(node, 0)], seeds)
        if not batches or gradient is None or not gradient.any():
            continue
        # An outer product of two vectors, each as long as the batch, of which the loss reads more
        # than the diagonal.
        is_outer = math.prod(found.shape) == found.constant.numel() == found.size
        is_outer &= gradient.ndim == 0 or int(gradient.count_nonzero()) > found.size
        is_added = (made := origin(node)) is not None and "add" in made.operation  # two loss terms
        summed = None if is_outer or is_added else _sum_over(found.size, found.prediction.node)
        made = summed and origin(summed)
        yield Broadcast(
            stack=found.stack,
            shapes=(found.shape, tuple(found.constant.shape)),
            is_all_pairs=(is_outer or summed is not None) and any(map(_fits(found.size), batches)),
            summed_at=made.stack[0] if made else None,
            constant=found.constant.float().numpy(force=True).tobytes(),
            backward=backward,
        )


def _batch_sizes(graph: Graph) -> list[tuple[int, ...]]:
    """The shapes, without features, of the data that a prediction was computed from."""
    shapes = [node.metadata["batch"] for node in graph.nodes if "batch" in node.metadata]
    shapes += [tap.call.x.shape[:2] for tap in graph.taps]
    if len(shapes) > 1:  # a call for each step
        shapes += [(shapes.count(shape), *shape) for shape in set(shapes)]
    return shapes


def _fits(size: int) -> Any:
    return lambda batch: size in batch or size == math.prod(batch)


def _sum_over(size: int, node: Node) -> Node:
    """The sum or mean over `size` values that a prediction came from, if nothing else joined it."""
    for _ in range(FARTHEST):
        if node.metadata.get("summed") == size:
            return node
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1:
            return None
        node = sources[0]
    return None
