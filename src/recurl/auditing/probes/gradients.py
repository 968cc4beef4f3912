"""The audit's own backward passes: where one real loss sends its gradient."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd import grad as _grad  # bound before the audit wraps it
from torch.autograd.graph import GradientEdge

from recurl.auditing.probes.graph import Gates, Graph, Node, Role, Tap, blank
from recurl.auditing.probes.layouts import noise_like
from recurl.auditing.trace import Call, Reading, Sample, Trace

MAP_ROWS = 32
FARTHEST = 8
"""How many operations may lie between the mask and the head."""


def differentiate(outputs: Any, inputs: Sequence[Any], seeds: Any) -> tuple[Any, ...]:
    """Gradients that leave the graph, and every `.grad`, as they were."""
    if not inputs:
        return ()
    return _grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)


class Passes:
    """Measures one loss. Values decide, not graph links: a masked state is still linked."""

    def __init__(self, graph: Graph, gates: Gates, losses: list[Tensor], seeds: list[Any]) -> None:
        self._graph, self._gates, self._losses, self._seeds = graph, gates, losses, seeds
        self._direct: list[tuple[Tap, Role, Any, Tensor]] = []

    def read(self) -> dict[Call, Reading]:
        # With every state's valve closed, an output gets only what the loss gives it directly.
        self._direct = self._at_outputs(self._losses, self._seeds, start="closed")
        # With the loss silent and noise fed into each state, an output gets only what later
        # calls send back. One link is measured at a time, so nothing underflows.
        silence = [torch.zeros_like(loss) for loss in self._losses]
        linked = self._at_outputs(self._losses, silence, start="noise", input="closed")

        readings = {
            tap.call: Reading(_no_steps(tap), _inner_flow(tap, self._graph))
            for tap in self._graph.taps
        }
        for tap, role, _, gradient in self._direct:
            readings[tap.call].direct |= _touched(tap, role, gradient)
        for tap, role, _, gradient in linked:
            readings[tap.call].flows |= _touched(tap, role, gradient)
        self._count_unpacked_padding(readings, self._losses, self._seeds)
        return readings

    def read_masked(
        self, readings: dict[Call, Reading], behind: list[tuple[GradientEdge, Tensor]]
    ) -> None:
        """Adds the steps that these gradients reach, which stand `behind` a mask each."""
        if not behind:
            return
        roots, seeds = zip(*behind, strict=True)
        for tap, role, _, gradient in self._at_outputs(roots, seeds, start="closed"):
            reading, touched = readings[tap.call], _touched(tap, role, gradient)
            reading.masked = touched if reading.masked is None else reading.masked | touched
        self._count_unpacked_padding(readings, roots, seeds)

    def sample(self, calls: list[Call]) -> Sample | None:
        """The gradient map of consecutive `calls`: one pass for each step that has a loss."""
        steps = [(call, t) for call in calls for t in range(len(call.x))]
        position = {step: index for index, step in enumerate(steps)}
        sources = [
            (tap, edge) for tap, _, edge in self._graph.edges("input") if (tap.call, 0) in position
        ]
        seeds: dict[int, list[tuple[Tap, Role, Any, Tensor]]] = {}
        # A last state is often the output again, or upstream of it: count it only on its own.
        read = {tap for tap, role, _, grad in self._direct if role == "output" and grad.any()}
        for entry in self._direct:
            tap, role, _, gradient = entry
            if (tap.call, 0) in position and (role == "output" or tap not in read):
                for t in np.flatnonzero(_touched(tap, role, gradient).any(1)).tolist():
                    seeds.setdefault(position[tap.call, t], []).append(entry)
        loss_steps = sorted(seeds)[-MAP_ROWS:]
        size = np.zeros((len(loss_steps), len(steps), calls[0].width), np.float32)
        for row, step in zip(size, loss_steps, strict=True):
            edges = [edge for _, _, edge, _ in seeds[step]]
            parts = [_only(tap, role, grad, steps[step][1]) for tap, role, _, grad in seeds[step]]
            arrived = differentiate(edges, [edge for _, edge in sources], parts)
            for (tap, _), gradient in zip(sources, arrived, strict=True):
                if gradient is not None:
                    norms = tap.layout.steps(gradient).cpu().double().norm(dim=-1).numpy(force=True)
                    row[position[tap.call, 0] :][: len(norms)] = norms
        return Sample(steps, loss_steps, np.nan_to_num(size)) if size.any() else None

    def _count_unpacked_padding(
        self, readings: dict[Call, Reading], roots: Any, seeds: Any
    ) -> None:
        nodes = [node for node in self._graph.nodes if "padding" in node.metadata]
        edges = [GradientEdge(node, 0) for node in nodes]
        gradients = differentiate(roots, edges, seeds)
        for node, gradient in zip(nodes, gradients, strict=True):
            call, padded = node.metadata["padding"]
            if gradient is not None and call in readings:
                read = gradient.reshape(*padded.shape, -1).any(-1).cpu()
                readings[call].unpacked_padding += int((read & padded).sum())

    def _at_outputs(
        self, roots: Any, seeds: Any, **setting: Any
    ) -> list[tuple[Tap, Role, Any, Tensor]]:
        edges = self._graph.edges("output", "end")
        with self._gates.set(**setting):
            gradients = differentiate(roots, [edge for _, _, edge in edges], seeds)
        return [(*edge, g) for edge, g in zip(edges, gradients, strict=True) if g is not None]


def _no_steps(tap: Tap) -> ndarray:
    return np.zeros(tap.call.x.shape[:2], bool)


def _touched(tap: Tap, role: Role, gradient: Tensor) -> ndarray:
    """[T, B]: the steps that a gradient on an output, or on the last state, belongs to."""
    nonzero = gradient.abs() > 0
    if role != "end":
        return tap.layout.steps(nonzero).any(-1).numpy(force=True)
    touched, call = _no_steps(tap), tap.call
    for piece in tap.layout.pieces(nonzero):
        touched[call.lengths - 1, np.arange(call.width)] |= piece.any(-1).numpy(force=True)
    return touched


def _only(tap: Tap, role: Role, gradient: Tensor, t: int) -> Tensor:
    """The part of a gradient that belongs to step `t`, in the call's own layout."""
    index = torch.arange(1, gradient.numel() + 1, device=gradient.device).view(gradient.shape)
    if role == "end":
        ending = torch.from_numpy(tap.call.lengths - 1 == t)
        chosen = torch.cat([piece[ending].flatten() for piece in tap.layout.pieces(index)])
    else:
        chosen = tap.layout.steps(index)[t].flatten()
    kept = torch.zeros(gradient.numel() + 1, dtype=torch.bool, device=gradient.device)
    kept[chosen] = True
    return gradient * kept[1:].view(gradient.shape)


def _inner_flow(tap: Tap, graph: Graph) -> ndarray:
    """[T, B]: whether a later step of the same call sends gradient back to each step."""
    steps = np.arange(len(tap.call.x))
    flows = steps[:, None] < tap.call.lengths - 1
    edges = graph.taps[tap]
    if tap.transparent or len(steps) == 1 or not (edges["input"] and edges["output"]):
        return flows
    # Seed the even steps and look at the odd ones, then the other way round.
    output = edges["output"][0]
    for parity in (0, 1):
        seed = noise_like(blank(output))
        seed[parity::2] = 0
        (arrived,) = differentiate([output], edges["input"], [seed])
        flows[parity::2] &= arrived is not None and _touched(tap, "input", arrived)[parity::2]
    return flows


class BlankRows:
    """Marks where rows of zeros, out of something learned, are given a bias or other features.

    A mask between a core and a head keeps gradient from the core's padded steps. Yet the head's
    bias still learns from them, unless the loss is masked too.
    """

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
