"""PPO's loss, compiled together with a network. `objectives.ppo` has its definition."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurl.ops import backend, cpu
from recurl.ops.fusion import NotFusable
from recurl.ops.means import Gradient
from recurl.ops.network import Compiled
from recurl.ops.state import State


class Steps(NamedTuple):
    """All that the loss reads beside the heads, [T, B, ...]."""

    valid: Tensor
    action: Tensor
    mask: Tensor | None  # [T * B, logits]
    log_prob: Tensor
    advantage: Tensor
    target: Tensor


def run(
    compiled: Compiled,
    x: Tensor,
    state: State,
    initial: State,
    first: Tensor,
    steps: Steps,
    spread: list[int] | Tensor,
    coefficients: Sequence[float],
) -> tuple[Tensor, list[float], Gradient]:
    """The program reads x [T, B, D], and ends in the heads "action" and "value".

    `spread` is the number of values of each choice, or a Gaussian's log deviation [K]. The
    `coefficients` are the clip range, and the weights of the value and of the entropy. Returns the
    three terms and the KL [4, T, B]; their means, and those of clipping and the entropy; and the
    gradient of the terms' mean.
    """
    (valid, action, mask, *targets), layout = steps, compiled.layout
    is_box = isinstance(spread, Tensor)
    size = len(spread) if isinstance(spread, Tensor) else sum(spread)
    if layout.outputs != {"action": size, "value": 1} or not cpu.network.ends_apart(layout):
        raise NotFusable("the heads are not a policy and a value")
    if not (
        backend.accepts(x, *targets, *[spread] * is_box)  # type: ignore[list-item]
        and not any(tensor.requires_grad for tensor in (action, *targets))
        and {tensor.shape for tensor in (valid, *targets)} == {x.shape[:2]}
        and (valid.dtype, action.dtype) == (torch.bool, torch.float32 if is_box else torch.int64)
        and action.shape == (*valid.shape, len(spread))
        and (mask is None or (mask.dtype, mask.shape) == (torch.bool, (valid.numel(), size)))
    ):
        raise NotFusable("the batch's tensors are not plain float32 [T, B] on the CPU")
    inputs = compiled.inputs(x, state, initial)
    return cpu.ppo_loss.run(layout, inputs, first, steps, spread, coefficients)
