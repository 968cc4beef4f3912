"""Writes the rows of a rollout into the arrays of a `Trajectory`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.spaces import Arrays
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory


class Row(NamedTuple):
    """One time step of all envs: the fields of `Trajectory`, each [B, ...]."""

    inputs: Arrays
    extras: Arrays
    first: ndarray
    action: ndarray
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    valid: ndarray


class Recorder:
    """A row may concern only some envs, such as a final observation delivered on the side.

    Each column then closes up, and is padded at its end. So all autoreset modes look alike.
    """

    def __init__(self, envs: int, rows: int, stride: int | None) -> None:
        self._stride, self._capacity = stride, rows
        self._arrays: dict[tuple[str, str], ndarray] = {}  # by field, and by name within it
        self._lengths = np.zeros(envs, np.int64)
        self._everyone = np.ones(envs, bool)
        self._present: list[ndarray] = []  # for each row
        self._states: list[State] = []

    def add(self, row: Row, state: State, present: ndarray | None = None) -> None:
        """Appends `row`, which was read from `state`, to the columns that are `present`."""
        present = self._everyone if present is None else present
        if not self._present or self._stride:
            self._keep(state, present)
        self._write(row, present)
        self._lengths += present

    def finish(self, last: Row) -> Trajectory:
        """`last` holds the observations that the next rollout starts with."""
        self._write(last, self._everyone)
        lengths, rows = self._lengths, len(self._present)
        padding = np.arange(lengths.max() + 1)[:, None] >= lengths
        index: Any = slice(rows)
        if rows - 1 > lengths.min():
            order = np.argsort(~np.stack(self._present), 0, kind="stable")
            index = np.where(padding, rows - 1, order[: len(padding)]), np.arange(len(lengths))
        arrays = {key: array[index] for key, array in self._arrays.items()}
        states = {k: torch.stack([state[k] for state in self._states]) for k in self._states[0]}
        return as_trajectory(arrays, padding, states, self._stride)

    def _write(self, row: Row, present: ndarray) -> None:
        arrays, time = self._arrays, len(self._present)
        for field, values in zip(Row._fields, row, strict=True):
            named: Any = values.items() if isinstance(values, dict) else [("", values)]
            for name, value in named:
                if (array := arrays.get((field, name))) is None:
                    array = arrays[field, name] = np.empty(
                        (self._capacity, *value.shape), value.dtype
                    )
                elif time == len(array):
                    array = arrays[field, name] = np.concatenate([array, np.empty_like(array)])
                array[time] = value
        self._present.append(present)

    def _keep(self, state: State, present: ndarray) -> None:
        """Stores the state of the columns whose next row begins a piece."""
        pieces, offsets = np.divmod(self._lengths, self._stride or 1)
        due = present & (offsets == 0)
        for piece in sorted(set(pieces[due].tolist())):
            if piece == len(self._states):
                self._states.append({name: value.clone() for name, value in state.items()})
                continue
            columns = torch.from_numpy(np.flatnonzero(due & (pieces == piece)))
            for name, value in state.items():
                self._states[piece][name][columns] = value[columns]


def as_trajectory(
    arrays: dict[tuple[str, str], ndarray], padding: ndarray, states: State, stride: int | None
) -> Trajectory:
    """From arrays [T, B, ...], by the fields of `Row` and the names within those that are dicts."""
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    inputs, extras = (
        {name: tensor for (field, name), tensor in tensors.items() if field == wanted}
        for wanted in ("inputs", "extras")
    )
    return Trajectory(
        inputs=inputs,
        extras=extras | {ACTION_PARAMETERS: extras["action"]},
        padding=torch.from_numpy(padding),
        states=states,
        stride=stride,
        **{field: tensors[field, ""] for field in Row._fields[2:]},
    )
