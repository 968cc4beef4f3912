"""minGRU and LRU: cores whose state is linear in itself, so that a sequence is one scan."""

import functools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from recurl.cores.base import State
from recurl.cores.stack import Memory, Stack, linear
from recurl.ops.program import Carried, Layer, Program
from recurl.ops.scan import linear_scan, multiply

_LONGEST_SPAN = 1000  # steps over which the slowest unit starts out forgetting


class _Linear(Memory):
    """h' = decay h + drive, for h [B, parts, H]. A subclass says where the two come from."""

    operator = linear_scan

    def __init__(self, parts: int, units: int, learn_initial_state: bool) -> None:
        super().__init__(parts * units, torch.zeros(parts, units), learn_initial_state)

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, B, H] -> decay [T or 1, B, parts, H] and drive [T, B, parts, H]."""
        raise NotImplementedError

    def initial_state(self, batch: int) -> State:
        return {"h": self._initial_rows(batch)}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        decay, drive = self.terms(x[None])
        h = multiply(decay[0], state["h"]) + drive[0]
        return h.flatten(1), {"h": h}

    def unroll(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        h = linear_scan(*self.terms(x), state["h"], initial["h"], first)
        return h.flatten(2), {"h": h[-1].clone()}  # a view would keep every step alive

    def _carried(self, suffix: str) -> tuple[Carried]:
        return (Carried(f"h{suffix}", self.size, 0, self.size),)


class _Gated(_Linear):
    def __init__(self, units: int, learn_initial_state: bool) -> None:
        super().__init__(1, units, learn_initial_state)
        self.candidate, keep = linear(units, units), linear(units, units)
        # Sharp gates heed some inputs and ignore others from the start. Noise soon opens them,
        # so every fourth unit, the slowest included, keeps a soft one.
        keep.weight.data[torch.arange(units).flip(0) % 4 > 0] *= 4
        keep.bias.data = _log_spans(units, shortest=0.1)  # f / (1 - f) is the span
        self.keep = nn.Sequential(keep, nn.Sigmoid())

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        keep = self.keep(x)
        return keep[:, :, None], ((1 - keep) * self.candidate(x))[:, :, None]

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        terms = program.module(self.keep, x), program.module(self.candidate, x)
        return program.elementwise("blend", *terms, states=self._carried(suffix))


class _Rotating(_Linear):
    reads_normalized = False  # with no gate, an input's size is all that sets it above the noise

    def __init__(self, units: int, learn_initial_state: bool) -> None:
        super().__init__(2, units, learn_initial_state)
        self.write = linear(units, 2 * units)
        self.nu = nn.Parameter(-_log_spans(units, shortest=2))
        self.theta = nn.Parameter((math.pi * torch.rand(units).clamp(min=0.01) ** 2).log())
        # A slow unit that hardly turns sums up its input's mean, and would drown all the others.
        factor = torch.complex(-self.nu.exp(), self.theta.exp()).exp().detach()
        gain_on_constants = (1 - factor.abs() ** 2).sqrt() / (1 - factor).abs()
        self.write.weight.data /= gain_on_constants.clamp(min=1).repeat(2)[:, None]

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        decay, weight, bias = self._constants()
        drive = nn.functional.linear(x, weight, bias).unflatten(-1, (2, -1))
        return decay.expand(1, x.shape[1], -1, -1), drive

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        drive, shapes = program.dense(x, self.write.weight, self.write.bias), (self.nu.shape,) * 2
        layer = Layer("rotation", (drive,), self.size, shapes, self._carried(suffix))
        return program.add(layer, [self.nu, self.theta])

    def _constants(self) -> tuple[Tensor, Tensor, Tensor]:
        """l [2, H]; and B and c with the square root, which keeps h as large as a white input."""
        rate, angle = self.nu.exp(), self.theta.exp()
        decay = (-rate).exp() * torch.stack([angle.cos(), angle.sin()])
        # 1 - |l|^2, in a form that does not round to 0 for the slowest units.
        scale = (rate.tanh() * (1 + (-2 * rate).exp())).sqrt().repeat(2)
        return decay, scale[:, None] * self.write.weight, scale * self.write.bias


class _LinearStack(Stack):
    memory_class: ClassVar[type[_Gated | _Rotating]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        learn_initial_state: bool = False,
    ) -> None:
        memory = functools.partial(self.memory_class, hidden_size, learn_initial_state)
        super().__init__(input_size, hidden_size, num_layers, memory)


class MinGRU(_LinearStack):
    """Feng et al. 2024, in residual blocks: f = sigmoid(U x + b); h' = f h + (1 - f) (W x + c)."""

    memory_class = _Gated


class LRU(_LinearStack):
    """Orvieto et al. 2023, in residual blocks: h' = l h + sqrt(1 - |l|^2) (B x + c), all complex.

    Each unit has its own l = exp(-exp(nu) + i exp(theta)), so |l| < 1 whatever is learned.
    """

    memory_class = _Rotating


def _log_spans(units: int, shortest: float) -> Tensor:
    return torch.linspace(math.log(shortest), math.log(_LONGEST_SPAN), units)
