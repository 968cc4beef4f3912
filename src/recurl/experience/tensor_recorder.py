"""Joins the steps of a tensor env into a `Trajectory`, on their device."""

import torch
from torch import Tensor

from recurl.cores.base import State
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.networks.preprocessing import Tensors


class TensorRecorder:
    """A time-out's final observation becomes a row, which moves the rest of its column down.

    How many there are is asked of the device only in `finish`.
    """

    def __init__(self, state: State, first: Tensor, length: int, stride: int | None) -> None:
        self.inputs: list[Tensors] = []
        self.fields: list[Tensors] = []  # those of `Trajectory` that are one tensor
        self.final_inputs: list[Tensors] = []
        self._outputs: list[Tensors] = []
        self._final_outputs: list[Tensors] = []
        self._stride, self._envs = stride, torch.arange(len(first), device=first.device)
        self._rows = torch.zeros_like(self._envs)  # of each column so far
        pieces = 2 * length // stride + 1 if stride else 1
        self._states = {name: torch.stack([value] * pieces) for name, value in state.items()}

    def add(self, inputs: Tensors, outputs: Tensors, fields: Tensors, state: State) -> None:
        """A step of all envs, which was read from `state`."""
        self.inputs.append(inputs)
        self._outputs.append(outputs)
        self.fields.append(fields)
        self._keep(state, True)

    def add_final(self, inputs: Tensors, outputs: Tensors, state: State, truncated: Tensor) -> None:
        """What the last step led to in the envs that it `truncated`, after every step or none."""
        self.final_inputs.append(inputs)
        self._final_outputs.append(outputs)
        self._keep(state, truncated)

    def finish(self, inputs: Tensors, outputs: Tensors, first: Tensor) -> Trajectory:
        """With the row that the next rollout starts with."""
        blank = {name: torch.zeros_like(value) for name, value in self.fields[0].items()}
        fields = _stacked([*self.fields, blank | {"first": first}])
        inputs, outputs = _stacked([*self.inputs, inputs]), _stacked([*self._outputs, outputs])
        steps, rows = len(self.fields), int(self._rows.max()) + 1
        if rows > steps + 1:
            cut = fields["truncated"].long()
            place = torch.arange(steps + 1, device=cut.device)[:, None] + cut.cumsum(0) - cut
            t, env = cut.nonzero(as_tuple=True)

            def spread(own: Tensors, finals: list[Tensors] | None) -> Tensors:
                moved = {}
                for name, value in own.items():
                    moved[name] = torch.stack([value[-1]] * rows)
                    moved[name][place, self._envs] = value
                    final = torch.stack([x[name] for x in finals or [blank] * steps])
                    moved[name][place[t, env] + 1, env] = final[t, env]
                return moved

            fields, inputs = spread(fields, None), spread(inputs, self.final_inputs)
            outputs = spread(outputs, self._final_outputs)
        pieces = -(-(rows - 1) // self._stride) if self._stride else 1
        return Trajectory(
            inputs=inputs,
            extras=outputs | {ACTION_PARAMETERS: outputs["action"]},
            padding=torch.arange(rows, device=first.device)[:, None] >= self._rows,
            states={name: value[:pieces] for name, value in self._states.items()},
            stride=self._stride,
            **fields,
        )

    def _keep(self, state: State, present: Tensor | bool) -> None:
        """Counts a row, and stores the state of the columns in which it begins a piece."""
        if self._stride:
            where, due = (self._rows // self._stride, self._envs), self._rows % self._stride == 0
            for name, value in state.items():
                is_due = (due & present).view(-1, *[1] * (value.ndim - 1))
                self._states[name][where] = torch.where(is_due, value, self._states[name][where])
        self._rows = self._rows + present


def _stacked(rows: list[Tensors]) -> Tensors:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
