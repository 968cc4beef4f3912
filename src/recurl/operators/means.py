"""Means over the valid steps, of a loss's terms and of metrics."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl import kernels
from recurl.losses import masked_mean
from recurl.operators.fallback import can_use_kernel


def masked_means(values: Sequence[Tensor], valid: Tensor) -> list[float]:
    """The mean of each of `values` [T, B] over the `valid` steps; 0 if there are none."""
    if _are_steps(values, valid) and can_use_kernel(
        *[x for x in values if x.dtype is not torch.bool]
    ):
        return _means(values, valid.numpy())
    with torch.no_grad():
        steps = torch.where(valid, torch.stack(list(values)), 0)
        return (steps.sum((1, 2)) / valid.sum().clamp(min=1)).tolist()


def total_loss(terms: Sequence[Tensor], valid: Tensor) -> Tensor:
    """The mean of the sum of `terms` [T, B] over the `valid` steps."""
    if can_use_kernel(*terms) and _are_steps(terms, valid):
        return _Total.apply(valid.numpy(), *terms)
    return masked_mean(functools.reduce(torch.add, terms), valid)


def _are_steps(values: Sequence[Tensor], valid: Tensor) -> bool:
    shape = valid.shape
    is_mask = valid.is_cpu and valid.dtype is torch.bool and len(shape) == 2
    return is_mask and {x.shape for x in values} == {shape}


def _means(values: Sequence[Tensor], mask: ndarray) -> list[float]:
    stacked = np.array([x.numpy(force=True) for x in values], np.float32)
    return kernels.rowwise.masked_means(stacked, mask).tolist()


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mask: ndarray, *terms: Tensor) -> Tensor:
        shares = mask.astype(np.float32)
        shares /= max(1, int(np.count_nonzero(mask)))
        ctx.shares = torch.from_numpy(shares)
        return torch.from_numpy(np.array(sum(_means(terms, mask)), np.float32))

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[d_total * ctx.shares] * (len(ctx.needs_input_grad) - 1)
