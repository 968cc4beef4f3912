"""Runs the kernels of `clipped` on one minibatch after another, in the same memory."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.ops.clipped_loss import Gradient, Sequences
from recurl.ops.cpu import clipped, network, passes
from recurl.ops.cpu.layout import Layout
from recurl.ops.cpu.simd import LANES
from recurl.ops.cpu.threads import share_out
from recurl.ops.network import Compiled
from recurl.ops.state import State


class ClippedLoss:
    def __init__(self, sequences: Sequences, state: State, counts: list[int] | None) -> None:
        x, first, valid, action, mask, *targets = sequences
        if any(tensor.shape != first.shape for tensor in (valid, *targets)):
            raise ValueError("The log-probabilities, advantages and targets must all be [T, B].")
        # Columns first, so that the steps of each lie together.
        self._x, self._first = (tensor.transpose(0, 1).contiguous() for tensor in (x, first))
        fields = [*(tensor[..., None] for tensor in (valid, *targets)), action]
        fields += [] if mask is None else [mask]
        self._given = network.floats(len(self._x), sum(f.shape[-1] for f in fields), len(first))
        self._given.permute(2, 0, 1).copy_(torch.cat([field.float() for field in fields], -1))
        self._steps, self._state = valid.sum(0).numpy(), state
        self._counts = None if counts is None else np.array(counts, np.int64)
        self._entries, self._has_masks = action.shape[-1], mask is not None
        self._prepared: dict[Any, Any] = {}

    def __call__(
        self,
        compiled: Compiled,
        initial: State,
        log_std: Tensor | None,
        columns: ndarray,
        *coefficients: float,
    ) -> tuple[list[float], Gradient]:
        """The means of KL, clipping, entropy, the policy's loss and the value's squared error.

        The `coefficients` are the clip range, and the weights of the value and of the entropy.
        """
        layout, columns = compiled.layout, np.ascontiguousarray(columns, np.int64)
        states = [
            part[name].contiguous() for part in (self._state, initial) for name in layout.states
        ]
        inputs = [*compiled.weights, self._x, *states]
        needs = tuple(tensor.requires_grad for tensor in inputs)
        if (key := (layout, len(columns), needs)) not in self._prepared:
            self._prepared[key] = self._prepare(layout, inputs, needs, len(columns))
        loss, job, gradients, sums, after = self._prepared[key]

        steps = max(1, int(self._steps[columns].sum()))
        job.set(columns=columns, values=[*inputs, *after])
        loss.set(log_std=log_std, weight=1 / steps)
        loss.clip_range, loss.value_coef, loss.entropy_coef = coefficients
        sums.fill(0)
        for gradient in filter(torch.is_tensor, gradients[layout.input :]):
            gradient.zero_()
        share_out(passes.pack, job, job.shares)
        share_out(clipped.gradient, loss, job.groups)
        share_out(passes.add_up, job, job.shares)

        total = sums.sum(0)
        pairs = [pair for pair in zip(inputs, gradients, strict=True) if pair[1] is not None]
        if log_std is not None and log_std.requires_grad:
            pairs.append(
                (log_std, torch.from_numpy(total[clipped.LOG_STD :][: len(log_std)]).float())
            )
        return (total[: clipped.LOG_STD] / steps).tolist(), Gradient(pairs)

    def _prepare(
        self, layout: Layout, inputs: list[Tensor], needs: tuple[bool, ...], count: int
    ) -> Any:
        T, states = self._first.shape[1], inputs[layout.input + 1 :]
        network.check(layout, self._x.transpose(0, 1), states, self._first.T)
        packed = network.Packed(layout, network.floats(layout.packed_sizes[2]), 2)
        job = network.divided(packed, T, count, network.division(layout, T, count, learns=True))
        job.set(step_stride=1, column_stride=T, first=self._first)
        job.set(slots=network.floats(job.groups * job.slots_size))
        # The loss reads and writes the heads' slots, in place of the layers for the outputs.
        job.set(layers=layout.trunk, layer_count=len(layout.trunk))
        gradients = network.add_backward(job, layout, [x.shape for x in inputs], needs, None)
        heads = {x.name: layout.slots[x.inputs[0]] for x in layout.layers if x.kind == "output"}
        sums = np.zeros((job.groups, clipped.LOG_STD + self._entries + 8))  # on lines of their own
        loss = clipped.Loss.of(job=job, parameters=heads["action"], value=heads["value"])
        loss.set(given=self._given, fields=self._given.shape[1], has_masks=self._has_masks)
        loss.set(entries=self._entries, counts=self._counts, sums=sums, sums_size=sums.shape[1])
        loss.set(
            scratch=network.floats(job.groups, 2 * layout.outputs["action"] + 3, LANES).zero_()
        )
        return loss, job, gradients, sums, [torch.empty_like(x) for x in states[: len(states) // 2]]
