"""Means over the valid steps, of a loss's terms and of metrics."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurl.losses import masked_mean
from recurl.ops import cpu
from recurl.ops.backend import can_use_kernel, in_memory


def masked_means(values: Sequence[Tensor], valid: Tensor) -> list[float]:
    """The mean of each of `values` [T, B] over the `valid` steps; 0 if there are none."""
    numbers = [x for x in values if x.dtype is not torch.bool]
    with torch.no_grad():
        if _are_steps(values, valid) and can_use_kernel(*numbers):
            return _means(values, valid)
        steps = torch.where(valid, torch.stack(list(values)), 0)
        return (steps.sum((1, 2)) / valid.sum().clamp(min=1)).tolist()


def total_loss(terms: Sequence[Tensor], valid: Tensor) -> Tensor:
    """The mean of the sum of `terms` [T, B] over the `valid` steps."""
    if can_use_kernel(*terms) and _are_steps(terms, valid):
        return _Total.apply(valid, *terms)
    return masked_mean(functools.reduce(torch.add, terms), valid)


def _are_steps(values: Sequence[Tensor], valid: Tensor) -> bool:
    shape = valid.shape
    is_mask = valid.is_cpu and valid.dtype is torch.bool and len(shape) == 2
    return is_mask and {x.shape for x in values} == {shape}


def _means(values: Sequence[Tensor], valid: Tensor) -> list[float]:
    valid, count = valid.contiguous(), max(1, int(valid.count_nonzero()))
    return [cpu.rowwise.masked_sum(in_memory(x.float()), valid, x.numel()) / count for x in values]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, valid: Tensor, *terms: Tensor) -> Tensor:
        ctx.shares = valid.float().div_(max(1, int(valid.count_nonzero())))
        return terms[0].new_full((), sum(_means(terms, valid)))

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[d_total * ctx.shares] * (len(ctx.needs_input_grad) - 1)
