"""PPO's loss, compiled together with a network. `objectives.ppo` has its definition."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from recurl.ops import backend, cpu
from recurl.ops.fusion import NotFusable
from recurl.ops.means import Gradient
from recurl.ops.network import Compiled
from recurl.ops.state import State

_WRONG_TENSORS = "the batch's tensors are not plain float32 [T, B] on the CPU"
_WIDE_ROW = 64  # floats; a column's shorter rows are worth copying side by side


class Steps(NamedTuple):
    """All that the loss reads beside the heads, [T, B, ...]."""

    valid: Tensor
    action: Tensor
    mask: Tensor | None  # [T * B, logits]
    log_prob: Tensor
    advantage: Tensor
    target: Tensor


class Sequences(NamedTuple):
    x: Tensor  # the network's input [T, B, D]
    state: State
    initial: State
    first: Tensor


def run(
    compiled: Compiled,
    sequences: Sequences,
    columns: ndarray | None,
    steps: Steps,
    step_columns: ndarray | None,
    spread: list[int] | Tensor,
    coefficients: Sequence[float],
) -> tuple[ndarray, list[float], Gradient, Callable[[], None]]:
    """The three terms and the KL [4, T, N]; their means, and those of clipping and the entropy;
    the gradient of the terms' mean; and what releases its memory.

    The network ends in the heads "action" and "value". The `columns` of the sequences, and those of
    the steps, are the N that are learned from; None: all. Either is read anew only if it is
    another tuple than last time.

    `spread` is the number of values of each choice, or a Gaussian's log deviation [K]. The
    `coefficients` are the clip range, and the weights of the value and of the entropy.
    """
    x, state, initial, first = sequences
    inputs = compiled.inputs(x, state, initial)
    needs = tuple([tensor.requires_grad for tensor in inputs])
    width = x.shape[1] if columns is None else len(columns)
    work, release = compiled.borrow(
        (x.shape, needs, width), lambda: cpu.ppo_loss.Pass(compiled.layout, inputs, needs, width)
    )
    if sequences is not work.sequences:
        if not backend.accepts(x, *state.values(), *initial.values()):
            raise NotFusable(_WRONG_TENSORS)
        work.bind(inputs, first, by_column=columns is not None and x.shape[2] < _WIDE_ROW)
        work.sequences = sequences
    if steps is not work.steps or spread is not work.spread:
        _check(compiled.layout, steps, spread)
        work.read(steps, spread, by_column=step_columns is not None)
    T, B = steps.valid.shape
    if (T, B if step_columns is None else len(step_columns)) != (len(x), width):
        raise NotFusable(_WRONG_TENSORS)
    work.use(compiled.weights)
    terms, means = work(columns, step_columns, coefficients)
    pairs = [(inputs[i], gradient) for i, gradient in work.pairs]
    if isinstance(spread, Tensor) and spread.requires_grad:
        pairs.append((spread, work.d_log_std))
    return terms, means, Gradient(pairs), release


def _check(layout: Any, steps: Steps, spread: list[int] | Tensor) -> None:
    valid, action, mask, *targets = steps
    log_std = [spread] if isinstance(spread, Tensor) else []
    size = len(spread) if isinstance(spread, Tensor) else sum(spread)
    if layout.outputs != {"action": size, "value": 1} or not cpu.network.ends_apart(layout):
        raise NotFusable("the heads are not a policy and a value")
    if not (
        backend.accepts(*targets, *log_std)
        and not any(tensor.requires_grad for tensor in (action, *targets))
        and all(tensor.is_cpu for tensor in steps if tensor is not None)
        and valid.ndim == 2
        and {tensor.shape for tensor in targets} == {valid.shape}
        and (valid.dtype, action.dtype) == (torch.bool, torch.float32 if log_std else torch.int64)
        and action.shape == (*valid.shape, len(spread))
        and (mask is None or (mask.dtype, mask.shape) == (torch.bool, (valid.numel(), size)))
    ):
        raise NotFusable(_WRONG_TENSORS)
