"""The one data type: steps of several envs, time first."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from recurl.cores.base import State

ACTION_PARAMETERS = "action_parameters"

_COLUMNS = ("first", "action", "reward", "terminated", "truncated", "valid", "padding")
_NUMPY_HAS = {torch.float32, torch.int64, torch.bool}


@dataclass(frozen=True)
class Trajectory:
    """Every tensor is [T, B, ...], and a column is consecutive steps of one env. It has no graph.

    In a rollout, each valid row is followed by the observation that its action led to, so a
    bootstrap value is simply the next row's. Rows that hold only such an observation, an
    episode's final one or the rollout's last, are not valid: the core reads them, no loss does.

    A rollout's `extras` are the actor's head outputs: "value", and "action_parameters", which are
    logits, means or action values. The key "action" holds those too, and not the action.
    """

    inputs: dict[str, Tensor]  # raw and in their own dtype, on the device where the env gave them
    first: Tensor  # replace the state before reading this row
    action: Tensor  # [T, B, K]
    reward: Tensor  # raw, for this row's action
    terminated: Tensor  # this row's action ended the episode
    truncated: Tensor  # a time limit cut the episode after this row's action
    valid: Tensor  # an action was really taken here
    padding: Tensor  # past the column's end; the next rollout delivers what belongs here
    states: State  # [S, B, ...]: the actor's state before rows 0, stride, 2 * stride, ...
    stride: int | None = None  # None: only before row 0
    extras: dict[str, Tensor] = field(default_factory=dict)  # whatever else a loss needs

    @property
    def state(self) -> State:
        """The state to unroll from."""
        return {name: value[0] for name, value in self.states.items()}

    def with_extras(self, **extras: Tensor) -> "Trajectory":
        """The same steps with these extras in place of the old ones."""
        return replace(self, extras=extras)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Trajectory":
        """`function` applied to every [T, B, ...] tensor; `states` stay as they are."""
        return replace(
            self,
            inputs={name: function(value) for name, value in self.inputs.items()},
            extras={name: function(value) for name, value in self.extras.items()},
            **{name: function(getattr(self, name)) for name in _COLUMNS},  # type: ignore[arg-type]
        )

    def to(self, device: torch.device) -> "Trajectory":
        """The same steps on `device`; `inputs` stay where they are."""
        moved = replace(self, inputs={}).map(lambda value: value.to(device))
        states = {name: value.to(device) for name, value in self.states.items()}
        return replace(moved, inputs=self.inputs, states=states)

    def columns(self, index: Tensor) -> "Trajectory":
        """The columns at `index` [N], with their states."""
        indices, index = index.numpy(force=True), index.to(self.first.device)

        def select(value: Tensor) -> Tensor:
            if value.dtype in _NUMPY_HAS and value.is_cpu and not value.requires_grad:
                return torch.from_numpy(value.numpy().take(indices, 1))  # in half the time
            return value.index_select(1, index.to(value.device))

        states = {name: select(value) for name, value in self.states.items()}
        return replace(self.map(select), states=states)

    def sequences(self) -> "Trajectory":
        """A rollout cut at its stored states, each piece a column that starts from its own.

        The last row, there only to bootstrap from, is left out, as are pieces with no valid row.
        """
        rows = len(self.first) - 1
        length = min(self.stride or rows, rows)
        pieces = -(-int((~self.padding).sum(0).max()) // length)
        index = torch.arange(pieces * length).clamp(max=rows)  # the last row serves as padding

        def cut(value: Tensor) -> Tensor:
            if pieces == 1:
                return value[:length]
            return value[index].unflatten(0, (pieces, length)).transpose(0, 1).flatten(1, 2)

        states = {name: value.flatten(0, 1)[None] for name, value in self.states.items()}
        result = replace(self.map(cut), states=states, stride=None)
        used = result.valid.any(0)
        return result if used.all() or not used.any() else result.columns(used.nonzero()[:, 0])

    def minibatches(
        self, count: int, epochs: int, rng: np.random.Generator
    ) -> Iterator["Trajectory"]:
        """Each epoch, all columns once, in `count` random groups; fewer if columns are fewer."""
        columns = self.first.shape[1]
        groups = column_groups(columns, count, epochs, rng)
        for _ in range(epochs):  # all of an epoch at once, while this code is in the cache
            epoch = itertools.islice(groups, min(count, columns))
            yield from [self.columns(torch.from_numpy(group)) for group in epoch]


def column_groups(
    columns: int, count: int, epochs: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The indices of the columns of each of `Trajectory.minibatches`."""
    if count == epochs == 1:  # the order makes no difference
        yield np.arange(columns)
        return
    for _ in range(epochs):
        yield from np.array_split(rng.permutation(columns), min(count, columns))
