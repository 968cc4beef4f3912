"""The observation's change since the step before: the velocities that an env does not show."""

import torch
from torch import Tensor, nn

from recurl.cores.base import State
from recurl.networks.normalization import Moments, Pool
from recurl.ops.fusion import fusable
from recurl.ops.program import CHANGE_LIMIT, Carried, Layer, Program

PREVIOUS, HAS_PREVIOUS = KEYS = "previous_input", "has_previous_input"


@fusable("forward", "as_layers", "initial_state")
class Change(nn.Module):
    """y[t] = L tanh(gain (x[t] - x[t - 1]) / L) for the first `size` features; 0 at a start.

    A step's change may be a hundredth of the observation's range, too little for a network to find.
    So `gain` is one over its running root mean square, and L bounds the rare jumps.
    """

    gain: Tensor
    mean_square: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean_square", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def initial_state(self, batch: int) -> State:
        zeros = self.gain.new_zeros
        return {PREVIOUS: zeros(batch, self.size), HAS_PREVIOUS: zeros(batch, 1)}

    def forward(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        """x [T, B, D], first [T, B] -> y [T, B, size], and its own part of the last state."""
        x, known = x[..., : self.size], state[HAS_PREVIOUS].detach()[None]
        before = torch.cat([state[PREVIOUS][None], x[:-1]])
        known = torch.cat([known, torch.ones_like(x[1:, :, :1])])
        change = torch.where(first[..., None], 0.0, (x - before) * known)
        after = {PREVIOUS: x[-1].clone(), HAS_PREVIOUS: torch.ones_like(known[0])}
        return CHANGE_LIMIT * (change * self.gain / CHANGE_LIMIT).tanh(), after

    def as_layers(self, program: Program, x: int) -> int:
        states = Carried(PREVIOUS, self.size, 0, self.size), Carried(HAS_PREVIOUS, 1, 0, 1)
        return program.add(Layer("change", (x,), self.size, ((self.size,),), states), [self.gain])

    @torch.no_grad()
    def update(self, x: Tensor, first: Tensor, valid: Tensor, pool: Pool | None = None) -> None:
        """Takes in what each `valid` step [T, B] did to x [T, B, D]."""
        fresh = Moments((self.size,))
        fresh.update(x[..., : self.size].diff(dim=0)[valid[:-1] & ~first[1:]], pool)
        share = int(fresh.count) / max(1, int(self.count.add_(int(fresh.count))))
        squares = (fresh.variance + fresh.mean.square()).to(self.gain)
        size = self.mean_square.lerp_(squares, share).sqrt()
        self.gain.copy_(torch.where(size > 1e-4, 1 / size, 1.0))  # less is rounding
