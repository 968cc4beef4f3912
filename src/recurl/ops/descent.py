"""Gradient clipping and Adam's step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam as torchs_adam

from recurl.ops import backend, cpu


def clip_norm(gradients: list[Tensor], max_norm: float) -> float:
    """Scales `gradients` down to a joint norm of `max_norm`; returns the norm that they had."""
    if not gradients:
        return 0.0
    if _lie_in_memory(gradients):
        records = cpu.optim.Trained.array([(g.numel(), g.data_ptr()) for g in gradients])
        return cpu.optim.clip_norm(records, len(records), max_norm)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def adam(rows: Sequence[Sequence[Tensor]], rate: float, betas: Sequence[float], eps: float) -> None:
    """A step for each row of gradient, weight, its two moments, and its count of steps."""
    gradients, weights, means, squares, steps = map(list, zip(*rows, strict=True))
    # The moments were made like the weight, which may have been given other data since.
    fit = all(
        g.shape == w.shape == m.shape and m.dtype is w.dtype and m.is_cpu for g, w, m, *_ in rows
    )
    if fit and _lie_in_memory(gradients + weights) and all(map(Tensor.is_contiguous, means)):
        table = [(row[0].numel(), *map(Tensor.data_ptr, row)) for row in rows]
        size = sum(entry[0] for entry in table)
        cpu.optim.take_step(cpu.optim.Trained.array(table), size, rate, *betas, eps)
        torch.autograd.graph.increment_version(weights)
        return
    with torch.no_grad():
        torchs_adam(
            *(weights, gradients, means, squares, [], steps),
            fused=not any(weight.is_complex() for weight in weights),
            amsgrad=False,
            beta1=betas[0],
            beta2=betas[1],
            lr=rate,
            weight_decay=0.0,
            eps=eps,
            maximize=False,
        )


def _lie_in_memory(tensors: list[Tensor]) -> bool:
    """For the kernels. A tensor that is known to be all zeros may have the address 0."""
    is_plain = backend.can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))
    return is_plain and all(map(Tensor.data_ptr, tensors))
