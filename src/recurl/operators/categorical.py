"""The log-probability and entropy of independent choices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl import kernels
from recurl.operators.fallback import arrays_for_backward, can_use_kernel, plain_backward

FORBIDDEN = -1e30
"""The head's output for an action that is masked. Finite, so that 0 * log 0 stays 0."""


def score(counts: Sequence[int], action: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """action [T, B, K], logits [T, B, sum(counts)] -> log-probability and entropy, both [T, B]."""
    is_usual = can_use_kernel(logits) and action.dtype is torch.int64
    if is_usual and action.shape[:-1] == logits.shape[:-1]:
        return _Compiled.apply(counts, action, logits)
    return _plain(counts, action, logits)


def by_choice(counts: Sequence[int], logits: Tensor) -> Tensor:
    """[..., sum(counts)] -> [..., K, max(counts)]; a value that a choice lacks is forbidden."""
    most = max(counts)
    if min(counts) == most:
        return logits.unflatten(-1, (len(counts), most))
    parts = logits.split(list(counts), -1)
    padded = [torch.nn.functional.pad(p, (0, most - p.shape[-1]), value=FORBIDDEN) for p in parts]
    return torch.stack(padded, -2)


def _plain(counts: Sequence[int], action: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    # Values first: PyTorch is several times slower at reducing over a short last axis.
    log_p = by_choice(counts, logits).permute(3, 2, 0, 1).contiguous().log_softmax(0)
    chosen = log_p.gather(0, action.permute(2, 0, 1)[None])
    return chosen.sum((0, 1)), -(log_p.exp() * log_p).sum((0, 1))


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counts: Sequence[int], action: Tensor, logits: Tensor) -> Any:
        *steps, size = logits.shape
        ctx.counts = counts
        ctx.choices = action.numpy().reshape(-1, len(counts)), np.array(counts, np.int64)
        *scores, ctx.tape = kernels.categorical.forward(
            logits.numpy(force=True).reshape(-1, size), *ctx.choices
        )
        ctx.save_for_backward(action, logits)
        return tuple(torch.from_numpy(values.reshape(steps)) for values in scores)

    @staticmethod
    def backward(ctx: Any, *d_scores: Tensor) -> tuple[Tensor | None, ...]:
        action, logits = ctx.saved_tensors
        if (arrays := arrays_for_backward(d_scores)) is None:
            plain = functools.partial(_plain, ctx.counts, action)
            return None, None, *plain_backward(plain, [logits], d_scores)
        d_logits = kernels.categorical.backward(ctx.tape, *ctx.choices, *map(np.ravel, arrays))
        return None, None, torch.from_numpy(d_logits.reshape(logits.shape))
