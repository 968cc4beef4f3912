"""Looks behind a core's input, at the observations that the encoder was given.

A critic that never acts, or a replay filled by random actions, has inputs that match none of the
actor's. What went into the first layer still says which steps they are.
"""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.graph import GradientEdge

from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Gates, Graph, Node, Tap, blank
from recurl.auditing.probes.layouts import noise_like, sketch_input
from recurl.auditing.trace import Call, Network, Trace

WIDEST = 256
_ROW_AXES = {"embedding": 0, "linear": 1, "conv1d": 2, "conv2d": 3}
"""How many trailing axes of a layer's input make one observation."""


class FirstLayers:
    """Remembers what each first layer read: on its node, or for the actor, on its next call."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._moment = (-1, -1)
        self._first: ndarray | None = None

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if name not in _ROW_AXES or not self._trace.recording:
            return
        opens = self._opens_a_moment()
        first_layer = out.grad_fn is not None and _holds_constants(inputs[0])
        if opens or first_layer:
            data = inputs[0].detach()
            data = data.reshape(-1, data.shape[data.ndim - _ROW_AXES[name] :].numel())
            wide = data.shape[1] > WIDEST
            rows = sketch_input(data) if wide else data.float().numpy(force=True).copy()
            self._first = rows if opens else self._first
            if first_layer:
                node: Node = out.grad_fn
                node.metadata["observations"] = rows

    def on_call(self, call: Call) -> None:
        if self._opens_a_moment():
            call.observations = call.x
        elif self._first is not None and len(self._first) == call.width and len(call.x) == 1:
            call.observations = self._first[None]
        self._first = None

    def _opens_a_moment(self) -> bool:
        """Whether nothing has been computed since the last env step or backward pass."""
        before, self._moment = self._moment, (self._trace.ticks, self._trace.backwards)
        if before != self._moment:
            self._first = None
        return before != self._moment


def _holds_constants(x: Tensor) -> bool:
    """Data, alone or joined to something learned, as a critic joins it to the actor's action."""
    node = x.grad_fn
    if node is None:
        return not x.requires_grad
    return node.name().startswith("Cat") and any(child is None for child, _ in node.next_functions)


def trace_observations(graph: Graph, gates: Gates) -> None:
    """Sets `observations` on each call in the graph, whatever reshaping lay in between."""
    networks: dict[Network, list[tuple[Tap, GradientEdge]]] = {}
    for tap, _, edge in graph.edges("input"):
        networks.setdefault(tap.call.network, []).append((tap, edge))
    with gates.set(start="closed"):
        for network, inputs in networks.items():
            behind = Graph.behind(edge.node for _, edge in inputs)
            network.fed_back |= any(t.call.network is network for t, *_ in behind.edges("output"))
            layers = [node for node in behind.nodes if "observations" in node.metadata]
            if layers:
                _trace_network(inputs, layers)


def _trace_network(inputs: list[tuple[Tap, GradientEdge]], layers: list[Node]) -> None:
    """Sends one gradient back twice, the second time with each row scaled by its number.

    The ratio of the two, at a row of the first layer, is the number of the row that it became.
    """
    seeds = [noise_like(blank(edge)) for _, edge in inputs]
    counts = [seed.numel() // seed.shape[-1] for seed in seeds]
    numbers = [
        part.view(*seed.shape[:-1], 1).to(seed)
        for part, seed in zip(torch.arange(1, sum(counts) + 1).split(counts), seeds, strict=True)
    ]
    edges, sources = [edge for _, edge in inputs], [GradientEdge(node, 0) for node in layers]
    plain = differentiate(edges, sources, seeds)
    scaled = differentiate(edges, sources, [s * n for s, n in zip(seeds, numbers, strict=True)])

    tables: dict[int, ndarray] = {}  # by width: observations and actions may have a layer each
    # The nearest layer writes last: a farther one may belong to another network.
    for node, one, other in reversed(list(zip(layers, plain, scaled, strict=True))):
        rows = node.metadata["observations"]
        if one is not None and other is not None:
            one, other = (
                gradient.reshape(len(rows), -1).cpu().double() for gradient in (one, other)
            )
            ratio = ((one * other).sum(1) / (one * one).sum(1)).nan_to_num().numpy(force=True)
            number = np.rint(ratio).astype(int)
            exact = (np.abs(ratio - number) < 0.05) & (number > 0) & (number <= sum(counts))
            unknown = np.full((sum(counts) + 1, rows.shape[1]), np.nan, np.float32)
            tables.setdefault(rows.shape[1], unknown)[number[exact]] = rows[exact]
    if tables:
        table = np.concatenate([tables[width] for width in sorted(tables, reverse=True)], axis=1)
        for (tap, _), numbered in zip(inputs, numbers, strict=True):
            tap.call.observations = table[tap.layout.steps(numbered)[..., 0].long().cpu().numpy()]
