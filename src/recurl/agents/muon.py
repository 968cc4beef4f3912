"""Muon (Jordan et al. 2024): momentum, made orthogonal, for the matrices inside a network."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from recurl.agents.optim import Adam

_LEAST_SIDE = 16  # narrower matrices read a few inputs or give a few outputs
_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 4
_STEP_SIZE = 0.2  # root mean square, which is about that of Adam's steps (Liu et al. 2025)


class Muon(Adam):
    """Each matrix W with gradient G steps as below, and all other weights as in Adam:

        M = b M + (1 - b) G;   W = W - lr 0.2 sqrt(max(rows, columns)) orthogonal(b M + (1 - b) G)

    `b` is the first of "betas". Square blocks, such as a GRU's gates, are each a matrix.
    """

    def step(self) -> None:
        for weights, rate, betas, eps in self._groups():
            by_block = defaultdict(list)
            for weight in weights:
                by_block[_block_shape(weight)].append(weight)
            for shape, alike in by_block.items():
                if shape is None:
                    self._table(alike).adam(rate, betas, eps)
                else:
                    _step_blocks(self._table(alike).rows, shape, rate, betas[0])


def orthogonal(matrices: Tensor) -> Tensor:
    """[N, R, C] with the same singular vectors, and values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    x = matrices / matrices.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    x = torch.nn.functional.hardshrink(x, 1e-7)  # or their products would be slow denormals
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _block_shape(weight: Tensor) -> tuple[int, int] | None:
    if weight.ndim != 2 or min(weight.shape) < _LEAST_SIDE or weight.is_complex():
        return None
    rows, columns = weight.shape
    return rows if rows % columns else columns, columns


@torch.no_grad()
def _step_blocks(
    rows: list[tuple[Tensor, ...]], shape: tuple[int, int], rate: float, b: float
) -> None:
    gradients, weights, means = ([row[i] for row in rows] for i in range(3))
    torch._foreach_lerp_(means, gradients, 1 - b)
    ahead = torch.cat(torch._foreach_lerp(gradients, means, b))
    steps = orthogonal(ahead.view(-1, *shape)).reshape(ahead.shape).split(list(map(len, weights)))
    torch._foreach_add_(weights, steps, alpha=-rate * _STEP_SIZE * math.sqrt(max(shape)))
