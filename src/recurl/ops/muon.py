"""Muon's step (Jordan et al. 2024): momentum, made orthogonal. `cpu/muon.py` is its kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 4
STEP_SIZE = 0.2  # root mean square, which is about that of Adam's steps (Liu et al. 2025)
NEGLIGIBLE = 1e-7  # of the largest entry; the products of smaller ones would be slow denormals


@torch.no_grad()
def step(rows: Sequence[Sequence[Tensor]], shape: tuple[int, int], rate: float, b: float) -> None:
    """Each of `rows` is a gradient G, its weight W and the mean M, in blocks of this `shape`:

    M = b M + (1 - b) G;   W = W - rate 0.2 sqrt(max(shape)) orthogonal(b M + (1 - b) G)
    """
    gradients, weights, means = ([row[i] for row in rows] for i in range(3))
    torch._foreach_lerp_(means, gradients, 1 - b)
    ahead = torch.cat(torch._foreach_lerp(gradients, means, b))
    steps = orthogonal(ahead.view(-1, *shape)).reshape(ahead.shape).split(list(map(len, weights)))
    torch._foreach_add_(weights, steps, alpha=-rate * STEP_SIZE * math.sqrt(max(shape)))


def orthogonal(matrices: Tensor) -> Tensor:
    """[N, R, C] with the same singular vectors, and values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    x = matrices / matrices.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    x = torch.nn.functional.hardshrink(x, NEGLIGIBLE)
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1)
    a, b, c = QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
