"""A matrix memory, which stores key-value pairs in a state of fixed size."""

import math

import torch
from torch import Tensor, nn

from recurl.cores.base import State
from recurl.cores.stack import Memory, Stack, linear
from recurl.errors import RecurlError
from recurl.ops.delta import delta_scan, delta_step
from recurl.ops.fusion import NotFusable
from recurl.ops.program import Carried, Layer, Program

_SPANS = 30, 1000  # steps over which the fastest and the slowest head start out forgetting


class Delta(Stack):
    """The gated delta rule of Yang et al. 2024, in residual blocks. For each head:

        S' = a S + b k (v - a S.T k).T;   read = S'.T q

    So a new value replaces what its key held, and leaves unlike keys alone. A key is made from this
    step and the one before. By default there are up to 4 `heads`, of at least 16 features each.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        heads: int | None = None,
        learn_initial_state: bool = False,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            lambda: Associations(hidden_size, heads, learn_initial_state),
        )


class Associations(Memory):
    """State: "matrix" [B, heads, D keys, D values], and the "previous" input [B, H]."""

    operator = delta_scan

    def __init__(self, size: int, heads: int | None, learn_initial_state: bool) -> None:
        if heads is None:
            heads = next((n for n in (4, 3, 2) if size % n == 0 and size // n >= 16), 1)
        if heads < 1 or size % heads:
            raise RecurlError(f"{heads} heads do not divide hidden_size, {size}.")
        depth = size // heads
        super().__init__(size, torch.zeros(heads, depth, depth), learn_initial_state)
        self.heads = heads
        self.query_and_value, self.key = linear(size, 2 * size), linear(2 * size, size)
        # Keys start as the queries, so that recall works before any learning: even heads return
        # what came with an input like the present one, and odd heads what came after it.
        queries, is_odd = self.query_and_value.weight.data[:size], torch.arange(size) // depth % 2
        self.key.weight.data = torch.cat([(is_odd == i)[:, None] * queries for i in (0, 1)], 1)
        gates = linear(size, 2 * heads)
        gates.weight.data[:heads] *= 0.1
        gates.bias.data[:heads] = torch.linspace(math.log(_SPANS[1]), math.log(_SPANS[0]), heads)
        self.gates = nn.Sequential(gates, nn.Sigmoid())

    def initial_state(self, batch: int) -> State:
        matrix = self._initial_rows(batch)
        return {"matrix": matrix, "previous": matrix.new_zeros(batch, self.size)}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        read, matrix = delta_step(state["matrix"], *self._terms(x, state["previous"]))
        return read, {"matrix": matrix, "previous": x}

    def unroll(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        previous = torch.cat([state["previous"][None], x[:-1]])
        terms = self._terms(x, torch.where(first[..., None], initial["previous"], previous))
        read, matrix = delta_scan(state["matrix"], initial["matrix"], first, *terms)
        return read, {"matrix": matrix, "previous": x[-1].clone()}

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        size, cells = self.size, self.initial.numel()
        before = Carried(f"previous{suffix}", size, 0, size)
        both = Layer("join", (x, program.elementwise("delay", x, states=(before,))), 2 * size)
        inputs = (
            program.module(self.query_and_value, x),
            program.module(self.key, program.add(both)),
            program.module(self.gates, x),
        )
        if list(map(program.width, inputs)) != [2 * size, size, 2 * self.heads] or x in inputs:
            raise NotFusable("a layer of the core was replaced")
        matrix = Carried(f"matrix{suffix}", cells, 0, cells)
        return program.add(Layer("delta", inputs, size, (), (matrix,), self.heads))

    def _terms(self, x: Tensor, previous: Tensor) -> tuple[Tensor, ...]:
        query, value = self.query_and_value(x).split(self.size, -1)
        return query, self.key(torch.cat([x, previous], -1)), value, self.gates(x)
