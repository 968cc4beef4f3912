"""Means over the valid steps, of a loss's terms and of metrics."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from recurl.losses import masked_mean
from recurl.ops import cpu
from recurl.ops.backend import can_use_kernel, in_memory


class Loss(Protocol):
    """A scalar tensor, or something that stands in for one."""

    def backward(self) -> None: ...


class _Weighted(NamedTuple):
    """The sum of `shares` * term over `terms`. Its value is never computed, only its gradient."""

    terms: Sequence[Tensor]
    shares: Tensor

    def backward(self) -> None:
        terms = [term for term in self.terms if term.requires_grad] or self.terms
        torch.autograd.backward(terms, [self.shares] * len(terms))


def masked_means(values: Sequence[Tensor], valid: Tensor) -> list[float]:
    """The mean of each of `values` [T, B] over the `valid` steps; 0 if there are none."""
    values = [x.float() if x.dtype is torch.bool else x for x in values]
    if _suit_kernel(values, valid):
        return _by_kernel(values, valid)[0]
    with torch.no_grad():
        steps = torch.where(valid, torch.stack(values), 0)
        return (steps.sum((1, 2)) / valid.sum().clamp(min=1)).tolist()


def mean_loss(
    terms: Sequence[Tensor], valid: Tensor, weight: float = 1.0
) -> tuple[Loss, list[float]]:
    """`weight` times the mean of the sum of `terms` over the `valid` steps; and each one's mean."""
    if _suit_kernel(terms, valid):
        means, shares = _by_kernel(terms, valid)
        return _Weighted(terms, shares if weight == 1 else shares * weight), means
    loss = masked_mean(functools.reduce(torch.add, terms), valid)
    return loss if weight == 1 else loss * weight, masked_means(terms, valid)


def _suit_kernel(values: Sequence[Tensor], valid: Tensor) -> bool:
    is_mask = valid.is_cpu and valid.dtype is torch.bool and valid.ndim == 2
    return is_mask and {x.shape for x in values} == {valid.shape} and can_use_kernel(*values)


def _by_kernel(values: Sequence[Tensor], valid: Tensor) -> tuple[list[float], Tensor]:
    values, shares = [in_memory(x) for x in values], values[0].new_empty(valid.shape)
    table = (ctypes.c_int64 * len(values))(*map(Tensor.data_ptr, values))
    means = (ctypes.c_double * len(values))()
    cpu.rowwise.masked_means(table, len(values), valid.contiguous(), valid.numel(), shares, means)
    return list(means), shares
