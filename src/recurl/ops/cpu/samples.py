"""Runs the kernels of `soft` on one sample of the replay after another, in the same memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.ops.cpu import network, passes, soft
from recurl.ops.cpu.records import Slot
from recurl.ops.cpu.threads import share_out
from recurl.ops.network import Compiled
from recurl.ops.state import State


class SoftLoss:
    """For samples [T, B]. `gradients` pairs each weight that learns with its gradient."""

    def __init__(
        self, compiled: Compiled, initial: State, shape: Any, n_step: int, gamma: float
    ) -> None:
        layout, self.shape = compiled.layout, shape
        self._x, self._first = (
            network.floats(*shape, layout.layers[0].width),
            torch.empty(shape, dtype=torch.bool),
        )
        self._state = {
            name: initial[name].clone(memory_format=torch.contiguous_format)
            for name in layout.states
        }
        states = [*self._state.values(), *(initial[name].contiguous() for name in layout.states)]
        network.check(layout, self._x, states, self._first)
        inputs = [*compiled.weights, self._x, *states]
        self._job, self.gradients = network.job_round_a_loss(layout, inputs, self._first, *shape)
        outputs = [
            layout.slots[layer.inputs[0]] for layer in layout.layers if layer.kind == "output"
        ]
        self._sums = np.zeros((self._job.groups, soft.SUMS))
        self._loss = soft.Loss.of(job=self._job, outputs=Slot.array(outputs), sums=self._sums)
        self._loss.set(n_step=n_step, gamma=gamma)

    def __call__(
        self, parts: list[Tensor], state: State, first: Tensor, alpha: float, **steps: Tensor
    ) -> list[float]:
        """The means of the first twin's value, the entropy, the actor's loss and the critic's.

        `parts` [T, B, ...] make the input. `steps` are the reward, terminated, truncated and valid.
        """
        self._x.copy_(torch.cat(parts, -1))
        self._first.copy_(first)
        for name, value in state.items():
            self._state[name].copy_(value)
        weight, job = 1 / max(1, int(steps["valid"].count_nonzero())), self._job
        self._loss.set(alpha=alpha, weight=weight, **steps)
        self._sums.fill(0)
        share_out(passes.pack, job, job.shares)
        share_out(soft.gradient, self._loss, job.groups)
        share_out(passes.add_up, job, job.shares)
        return (self._sums.sum(0)[:4] * weight).tolist()
