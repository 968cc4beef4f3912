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
    if (records := _records([(gradient,) for gradient in gradients])) is not None:
        return cpu.optim.clip_norm(records[0], len(records), max_norm)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def adam(rows: Sequence[Sequence[Tensor]], rate: float, betas: Sequence[float], eps: float) -> None:
    """A step for each row of gradient, weight, its two moments, and its count of steps."""
    gradients, weights, means, squares, steps = map(list, zip(*rows, strict=True))
    if (records := _records(rows)) is not None:
        cpu.optim.adam(records[0], len(records), rate, *betas, eps)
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


def _records(rows: Sequence[Sequence[Tensor]]) -> Any:
    """What the kernels take, or None unless they can take all these tensors."""
    tensors = [tensor for row in rows for tensor in row]
    if not (backend.can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))):
        return None
    # A tensor that is known to be all zeros may have no memory, and so the address 0.
    table = [(row[0].numel(), *map(Tensor.data_ptr, row)) for row in rows]
    if not all(map(all, table)) or any(len(set(map(Tensor.numel, row[:4]))) > 1 for row in rows):
        return None
    return cpu.optim.Trained.array(table)
