"""The log-probability and entropy of independent choices."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.ops import backend, cpu

FORBIDDEN = -1e30
"""The head's output for an action that is masked. Finite, so that 0 * log 0 stays 0."""


def score(counts: Sequence[int], action: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """action [T, B, K], logits [T, B, sum(counts)] -> log-probability and entropy, both [T, B]."""
    is_usual = action.dtype is torch.int64 and action.is_cpu and logits.shape[-1] == sum(counts)
    if (
        is_usual
        and action.shape == (*logits.shape[:-1], len(counts))
        and backend.can_use_kernel(logits)
    ):
        return _Compiled.apply(counts, action.contiguous(), logits)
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
        ctx.counts, ctx.tape = counts, logits.new_empty(2, *logits.shape)
        ctx.save_for_backward(action, logits)
        scores = logits.new_empty(logits.shape[:-1]), logits.new_empty(logits.shape[:-1])
        if not cpu.categorical.forward(_choices(ctx, action), logits.contiguous(), *scores):
            raise IndexError("An action lies outside the action space.")
        return scores

    @staticmethod
    def backward(ctx: Any, *d_scores: Tensor) -> tuple[Tensor | None, ...]:
        action, logits = ctx.saved_tensors
        if (given := backend.gradients_for_kernel(d_scores)) is None:
            plain = functools.partial(_plain, ctx.counts, action)
            return None, None, *backend.plain_backward(plain, [logits], d_scores)
        d_logits = logits.new_empty(logits.shape)
        cpu.categorical.backward(_choices(ctx, action), *given, d_logits)
        return None, None, d_logits


def _choices(ctx: Any, action: Tensor) -> Any:
    rows, size = action.shape[:-1].numel(), ctx.tape.shape[-1]
    choices = cpu.categorical.Choices(rows, size, len(ctx.counts))
    choices.set(counts=np.array(ctx.counts, np.int64), action=action, tape=ctx.tape)
    return choices
