"""Means over the valid steps, of a loss's terms and of metrics."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurl.losses import masked_mean
from recurl.ops import cpu
from recurl.ops.backend import can_use_kernel, in_memory


class Gradient(NamedTuple):
    """It stands in for a loss: tensors, each with the loss's gradient with respect to it."""

    pairs: Sequence[tuple[Tensor, Tensor]]

    def backward(self) -> None:
        by_autograd = []
        for tensor, gradient in self.pairs:
            is_hooked = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
            if tensor.is_leaf and tensor.requires_grad and tensor.grad is None and not is_hooked:
                tensor.grad = gradient
            else:
                by_autograd.append((tensor, gradient))
        if by_autograd:
            tensors, gradients = zip(*by_autograd, strict=True)
            with torch.enable_grad():
                _Root.apply(gradients, *tensors).backward()


class _Root(torch.autograd.Function):
    """Hands tensors their gradients. Given them itself, PyTorch takes a second to import SymPy."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


Loss = Tensor | Gradient


def added(losses: Sequence[Loss]) -> Loss:
    """Their sum, which goes back through each shared part of a graph once."""
    if len(losses) == 1:
        return losses[0]
    parts = (x.pairs if isinstance(x, Gradient) else [(x, torch.ones_like(x))] for x in losses)
    return Gradient([pair for pairs in parts for pair in pairs if pair[0].requires_grad])


def masked_means(values: Sequence[Tensor], valid: Tensor) -> list[float]:
    """The mean of each of `values` [T, B] over the `valid` steps; 0 if there are none."""
    values = [x.float() if x.dtype is torch.bool else x for x in values]
    if _suit_kernel(values, valid):
        return _by_kernel(values, valid)[0]
    with torch.no_grad():
        steps = torch.where(valid, torch.stack(values), 0)
        return (steps.sum((1, 2)) / valid.sum().clamp(min=1)).tolist()


class Spread(NamedTuple):
    count: int  # type: ignore[assignment]
    mean: float
    deviation: float

    @property
    def varies(self) -> bool:
        """By more than the rounding of float32."""
        return self.deviation > 1e-5 * abs(self.mean)


def masked_moments(values: Sequence[Tensor], valid: Tensor) -> list[Spread]:
    """Of each of `values` [T, B] over the `valid` steps, in float64; 0 if there are none."""
    steps = np.flatnonzero(valid.numpy(force=True))
    rows = torch.stack([*values]).numpy(force=True).reshape(len(values), -1).take(steps, 1)
    count, rows = max(1, len(steps)), rows.astype(float)
    means = rows.sum(1) / count
    rows -= means[:, None]
    pairs = zip(means.tolist(), np.square(rows, out=rows).sum(1).tolist(), strict=True)
    return [Spread(len(steps), mean, (squares / count) ** 0.5) for mean, squares in pairs]


def mean_loss(
    terms: Sequence[Tensor], valid: Tensor, weight: float = 1.0
) -> tuple[Loss, list[float]]:
    """`weight` times the mean of the sum of `terms` over the `valid` steps; and each one's mean."""
    if _suit_kernel(terms, valid):
        means, shares = _by_kernel(terms, valid)
        shares = shares if weight == 1 else shares * weight
        learned = [term for term in terms if term.requires_grad] or terms  # which is an error
        return Gradient(
            [(term, shares.clone() if term.is_leaf else shares) for term in learned]
        ), means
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
