"""One step of a policy's preprocessing and network, again and again in the same memory."""

import numpy as np
import torch
from numpy import ndarray

from recurl.envs.leaves import Arrays
from recurl.errors import RecurlError
from recurl.ops.categorical import FORBIDDEN
from recurl.ops.cpu import features, network, passes
from recurl.ops.cpu.threads import share_out
from recurl.ops.network import FEW_ROWS
from recurl.ops.rollout import FrozenNetwork
from recurl.ops.state import State


class Stepper:
    """For inputs of the shapes and dtypes of `like`. It serves one thread at a time.

    If the `weights_hold` from step to step, they are laid out once.
    """

    def __init__(self, frozen: FrozenNetwork, like: Arrays, weights_hold: bool) -> None:
        layout, B = frozen.network.layout, len(next(iter(like.values())))
        self._inputs = {name: np.empty((1, *x.shape), x.dtype) for name, x in like.items()}
        self._tensors = {name: torch.from_numpy(rows[0]) for name, rows in self._inputs.items()}
        self._mask, self._weights_hold = frozen.mask, weights_hold
        self._first = np.empty((1, B), bool)
        self._outputs = {name: np.empty((B, n), np.float32) for name, n in layout.outputs.items()}
        initial = [frozen.initial[name].contiguous() for name in layout.states]
        x = network.floats(1, B, sum(feature.width for feature in frozen.features.values()))
        network.check(layout, x, initial * 2, torch.from_numpy(self._first))
        self._shapes = {name: frozen.initial[name].shape for name in layout.states}

        self._job = job = network.new_job(layout, 1, B, int(weights_hold or B > FEW_ROWS))
        outputs = map(torch.from_numpy, self._outputs.values())
        job.set(values=[*frozen.network.weights, x, *initial * 3, *outputs], first=self._first)
        job.set(packed=network.floats(layout.packed_sizes[job.packing]))
        job.set(slots=network.floats(job.groups, job.slots_size))
        job.set(scratch=network.floats(job.groups, job.scratch_size))
        self._table, self._before = job.owned["values"], layout.input + 1
        self._reading, self._is_packed = features.reading(job, frozen.features, self._inputs), False

    def __call__(self, inputs: Arrays, state: State, first: ndarray) -> tuple[Arrays, State] | None:
        """`Policy.forward` on arrays; None for inputs or a state of another kind than before."""
        if inputs.keys() != self._inputs.keys() or state.keys() != self._shapes.keys():
            return None
        for name, rows in self._inputs.items():
            if inputs[name].dtype != rows.dtype or inputs[name].shape != rows.shape[1:]:
                return None
            rows[0] = inputs[name]
        self._first[0], before, after = first, [], {}
        for index, (name, shape) in enumerate(self._shapes.items(), self._before):
            if not (
                state[name].shape == shape
                and state[name].dtype is torch.float32
                and state[name].is_cpu
            ):
                return None
            before.append(state[name].contiguous())
            after[name] = torch.empty_like(before[-1])
            self._table[index] = before[-1].data_ptr()
            self._table[index + 2 * len(self._shapes)] = after[name].data_ptr()

        if not (self._weights_hold and self._is_packed):
            share_out(passes.pack, self._job, self._job.shares)
        self._is_packed, self._reading.failed = True, False
        share_out(features.step, self._reading, self._job.groups, self._job.work)
        if self._reading.failed:
            raise RecurlError("A discrete observation or previous action lies outside its space.")
        outputs = {name: array.copy() for name, array in self._outputs.items()}
        mask = self._mask(self._tensors) if self._mask else inputs.get("action_mask")
        if mask is not None and "action" in outputs:
            outputs["action"][~np.asarray(mask)] = FORBIDDEN
        return outputs, after
