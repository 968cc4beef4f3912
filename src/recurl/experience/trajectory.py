"""The one data type: steps of several envs, time first."""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.cores.base import State

ACTION_PARAMETERS = "action_parameters"

_COLUMNS = ("first", "action", "reward", "terminated", "truncated", "valid", "padding")
_LEARNED_FROM = "inputs", "first", "action", "states", "extras"
_version = operator.attrgetter("_version")  # of a tensor: it counts the edits in place
_NUMPY_HAS = {torch.float32, torch.int64, torch.bool}


@dataclass(frozen=True)
class Trajectory:
    """Every tensor is [T, B, ...], and a column is consecutive steps of one env. It has no graph.

    In a rollout, each valid row is followed by the observation that its action led to, so a
    bootstrap value is simply the next row's. Rows that hold only such an observation, an
    episode's final one or the rollout's last, are not valid: the core reads them, no loss does.

    A rollout's `extras` are the actor's head outputs: "value", and "action_parameters", which are
    logits, means or action values.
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

    def copy(self) -> "Trajectory":
        """The same tensors, which stay when an extra of this one is replaced."""
        return replace(self, extras=dict(self.extras))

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
        batch = Minibatch.of(self, index.numpy(force=True))
        return Trajectory(*[getattr(batch, part.name) for part in fields(Trajectory)])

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
        columns, shared = self.first.shape[1], dict[Any, Any]()
        count, is_whole = min(count, columns), count == epochs == 1
        (size, larger), seen = divmod(columns, count), None
        ends = [group * size + min(group, larger) for group in range(count + 1)]
        for _ in range(epochs):
            order = np.arange(columns) if is_whole else rng.permutation(columns)
            groups = (order[start:stop] for start, stop in itertools.pairwise(ends))
            for batch in [Minibatch.of(self, index) for index in groups]:
                tensors = [self.first, self.action, self.valid, *self.extras.values()]
                tensors += [*self.inputs.values(), *self.states.values()]
                if (marks := [*map(id, tensors), *map(_version, tensors)]) != seen:
                    seen, shared = marks, {Trajectory: tensors}  # kept, so their ids stay theirs
                vars(batch)["shared"] = shared
                yield batch


class Minibatch(Trajectory):
    """The columns `index` of the `whole`. Each field is gathered when it is first read.

    A kernel reads those columns where they lie, unless someone has had the chance to edit them.
    """

    whole: Trajectory
    index: np.ndarray
    select: Callable[[Tensor], Tensor]  # takes these columns from a tensor of the whole
    shared: dict[Any, Any]  # for what is computed from the whole; it is new after each edit of that

    @classmethod
    def of(cls, whole: Trajectory, index: np.ndarray) -> "Minibatch":
        batch = object.__new__(cls)
        select = _Selector(index)
        own = {"whole": whole, "index": index, "shared": {}, "stride": whole.stride}
        vars(batch).update(own, select=select, valid=select(whole.valid))
        return batch

    def copy(self) -> Trajectory:
        if not self.is_untouched:
            return super().copy()
        twin = object.__new__(Minibatch)
        vars(twin).update(vars(self))
        return twin

    @property
    def is_untouched(self) -> bool:
        """Whether its inputs, states, actions, extras and masks are those of the whole."""
        own = vars(self)
        is_unread = "whole" in own and own.keys().isdisjoint(_LEARNED_FROM)
        return is_unread and not self.valid._version

    def has_steps_of(self, other: Trajectory) -> bool:
        """Whether it is untouched, and `other` is these columns too, with their actions unread."""
        theirs = vars(other)
        return self.is_untouched and theirs.get("index") is self.index and "action" not in theirs

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__ or "whole" not in vars(self):
            raise AttributeError(f"Trajectory has no attribute {name!r}")
        value, select = getattr(self.whole, name), self.select
        is_dict = isinstance(value, dict)
        vars(self)[name] = {k: select(v) for k, v in value.items()} if is_dict else select(value)
        return vars(self)[name]


class _Selector:
    def __init__(self, index: np.ndarray) -> None:
        self._index, self._on_device = index, dict[torch.device, Tensor]()

    def __call__(self, value: Tensor) -> Tensor:
        if value.is_cpu and value.dtype in _NUMPY_HAS and not value.requires_grad:
            return torch.from_numpy(value.numpy().take(self._index, 1))  # in half the time
        if value.device not in self._on_device:
            self._on_device[value.device] = torch.from_numpy(self._index).to(value.device)
        return value.index_select(1, self._on_device[value.device])
