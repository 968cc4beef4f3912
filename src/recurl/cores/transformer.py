"""A gated transformer whose state is a window of cached keys and values."""

import math

import torch
from torch import Tensor, nn

from recurl.cores.base import State
from recurl.cores.stack import Memory, Stack, linear
from recurl.errors import RecurlError
from recurl.ops.attention import attend, steps_since_start
from recurl.ops.fusion import NotFusable
from recurl.ops.program import Carried, Layer, Program


class Transformer(Stack):
    """Attention and an MLP behind gates, after Parisotto et al. 2020.

    Each layer attends to the last `window` steps of the episode, the present one included. With
    r[d] the code of distance d, step t gives step t - d the score q[t] . (k[t - d] + r[d]).
    By default there are 4 `heads`, or as many as divide `hidden_size`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        window: int = 128,
        heads: int | None = None,
        learn_initial_state: bool = False,
    ) -> None:
        if window < 2:
            raise RecurlError(f"window counts the present step, so it must be 2 or more: {window}.")
        count = math.gcd(hidden_size, 4) if heads is None else heads
        if count < 1 or hidden_size % count:
            raise RecurlError(f"{count} attention heads do not divide hidden_size, {hidden_size}.")
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            lambda: _Attention(hidden_size, window, count, learn_initial_state),
        )
        self.window = window


class _Attention(Memory):
    """State: "cache" [B, 2 H, window - 1], oldest first, of which the last "length" [B] count.

    A learned initial state is one key and value that stand before each episode's first step.
    """

    operator = attend
    needs_mlp = True
    waves: Tensor

    def __init__(self, size: int, window: int, heads: int, learn_initial_state: bool) -> None:
        super().__init__(size, torch.zeros(2 * size, 1), learn_initial_state)
        self.cached, self.heads = window - 1, heads
        self.write = linear(size, 3 * size)
        self.write.weight.data[:size] *= (size / self.heads) ** -0.5  # the usual scale of scores
        angles = torch.logspace(0, -math.log10(window), 32)[:, None] * torch.arange(window).flip(0)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()]), persistent=False)
        self.place = nn.Parameter(torch.randn(size, len(self.waves)) / len(self.waves) ** 0.5)
        self.initial_length = int(learn_initial_state)

    def initial_state(self, batch: int) -> State:
        cache = nn.functional.pad(self.initial.expand(batch, -1, -1), (self.cached - 1, 0))
        return {"cache": cache, "length": cache.new_full((batch,), self.initial_length)}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x, length = self.write(x), state["length"].detach()
        window = torch.cat([state["cache"], x[:, self.size :, None]], -1)
        query = x[:, : self.size].unflatten(1, (self.heads, 1, -1))
        keys, values = window.unflatten(1, (2, self.heads, -1)).unbind(1)
        scores = query @ (keys + self._positions().unflatten(0, (self.heads, -1)))
        distance = torch.arange(self.cached, -1, -1, device=x.device)
        unseen = distance > length.clamp(min=0)[:, None, None, None]
        read = scores.masked_fill(unseen, -torch.inf).softmax(-1) @ values.transpose(2, 3)
        length = (length + 1).clamp(max=self.cached)
        return read.flatten(1), {"cache": window[..., 1:], "length": length}

    def unroll(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        age, t = steps_since_start(first), torch.arange(len(x), device=x.device)[:, None]
        length = torch.where(age <= t, initial["length"] + age, state["length"] + t).detach()
        seen, caches = length.long().clamp(min=0), (state["cache"], initial["cache"])
        read, cache = attend(self.heads, first, seen, self.write(x), self._positions(), *caches)
        return read, {"cache": cache, "length": (length[-1] + 1).clamp(max=self.cached)}

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        x, size = program.module(self.write, x), 2 * self.size * self.cached
        if program.width(x) != 3 * self.size or program.layers[x].option:
            raise NotFusable("a layer of the core was replaced")
        states = Carried(f"cache{suffix}", size, 0, size), Carried(f"length{suffix}", 1, 0, 1)
        shapes = ((self.size, self.cached + 1),)
        layer = Layer("attention", (x,), self.size, shapes, states, self.heads)
        return program.add(layer, [self._positions()])

    def _positions(self) -> Tensor:
        """r [H, window], oldest first: a learned mixture of sinusoids of the distance."""
        return self.place @ self.waves
