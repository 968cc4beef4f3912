"""Gradient clipping and Adam's step."""

import math
from collections.abc import Sequence
from typing import Any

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
    if step := _compiled(rows, rate, betas, eps):
        cpu.optim.take_step(step)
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


def _compiled(
    rows: Sequence[Sequence[Tensor]], rate: float, betas: Sequence[float], eps: float
) -> Any:
    # The moments were made like the weight, which may have been given other data since.
    for gradient, weight, means, *_ in rows:
        is_alike = gradient.shape == weight.shape == means.shape and means.dtype is weight.dtype
        if not (is_alike and means.is_cpu and means.is_contiguous()):
            return None
    if not _lie_in_memory([tensor for row in rows for tensor in row[:2]]):
        return None
    return cpu.optim.step_on(
        [(row[0].numel(), *map(Tensor.data_ptr, row)) for row in rows], rate, *betas, eps
    )


def _lie_in_memory(tensors: list[Tensor]) -> bool:
    """For the kernels. A tensor that is known to be all zeros may have the address 0."""
    is_plain = backend.can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))
    return is_plain and all(map(Tensor.data_ptr, tensors))
