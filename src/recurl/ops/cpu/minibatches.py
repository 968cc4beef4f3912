"""Runs the kernels of `clipped` on one minibatch after another, in the same memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.ops.clipped_loss import Gradient, Sequences
from recurl.ops.cpu import clipped, network, passes
from recurl.ops.cpu.simd import LANES
from recurl.ops.cpu.threads import share_out
from recurl.ops.network import Compiled
from recurl.ops.state import State


class ClippedLoss:
    """For minibatches of at most `width` columns. `use` says with which weights.

    The `coefficients` are the clip range, and the weights of the value and of the entropy.
    """

    def __init__(
        self,
        sequences: Sequences,
        counts: list[int] | None,
        log_std: Tensor | None,
        width: int,
        coefficients: Sequence[float],
    ) -> None:
        x, self._state, first, valid, action, mask, *targets = sequences
        if any(tensor.shape != first.shape for tensor in (valid, *targets)):
            raise ValueError("The log-probabilities, advantages and targets must all be [T, B].")
        # Columns first, so that the steps of each lie together.
        self._x, self._first = (tensor.transpose(0, 1).contiguous() for tensor in (x, first))
        fields = [*(tensor[..., None] for tensor in (valid, *targets)), action]
        fields += [] if mask is None else [mask]
        given = np.concatenate([f.numpy().transpose(1, 2, 0) for f in fields], 1, dtype=np.float32)
        self._columns, self._log_std = np.zeros(width, np.int64), log_std
        self._totals = np.zeros(clipped.LOG_STD + action.shape[-1], np.float32)
        self._loss = loss = clipped.Loss.of(
            given=np.ascontiguousarray(given), fields=given.shape[1]
        )
        loss.set(entries=action.shape[-1], has_masks=mask is not None)
        loss.set(counts=None if counts is None else np.array(counts, np.int64))
        loss.set(valid_steps=valid.numpy().sum(0, np.int64), totals=self._totals)
        loss.clip_range, loss.value_coef, loss.entropy_coef = coefficients
        self._job: Any = None

    def use(self, compiled: Compiled, initial: State) -> Gradient:
        """Returns the tensors that each call will leave the gradient in."""
        layout, T = compiled.layout, self._first.shape[1]
        states = [
            part[name].contiguous() for part in (self._state, initial) for name in layout.states
        ]
        network.check(layout, self._x.transpose(0, 1), states, self._first.T)
        inputs = [*compiled.weights, self._x, *states]
        job, pairs = network.job_round_a_loss(layout, inputs, self._first, T, len(self._columns))
        job.set(columns=self._columns, step_stride=1, column_stride=T)
        heads = {x.name: layout.slots[x.inputs[0]] for x in layout.layers if x.kind == "output"}
        sums = np.zeros((job.groups, len(self._totals) + 8))  # each on cache lines of its own
        scratch = np.zeros((job.groups, 2 * layout.outputs["action"] + 3, LANES), np.float32)
        self._job = job
        self._loss.set(job=job, parameters=heads["action"], value=heads["value"])
        self._loss.set(sums=sums, sums_size=sums.shape[1], scratch=scratch, log_std=self._log_std)
        if self._log_std is not None and self._log_std.requires_grad:
            pairs.append((self._log_std, torch.from_numpy(self._totals[clipped.LOG_STD :])))
        return Gradient(pairs)

    def __call__(self, columns: ndarray) -> list[float]:
        """The means of KL, clipping, entropy, the policy's loss and the value's squared error."""
        job = self._job
        job.count, self._columns[: len(columns)] = len(columns), columns
        share_out(passes.pack, job, job.shares)
        share_out(clipped.gradient, self._loss, job.groups)
        share_out(passes.add_up, job, job.shares)
        share_out(clipped.add_up, self._loss, 1)
        return self._totals[: clipped.LOG_STD].tolist()
