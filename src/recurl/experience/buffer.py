"""Joins the rows of a rollout into a `Trajectory`, from arrays or from tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.cores.base import State
from recurl.envs.leaves import Arrays
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory


class Row(NamedTuple):
    """One time step of all columns: the fields of `Trajectory`, each [B, ...]."""

    inputs: Arrays
    outputs: Arrays  # of the heads
    first: ndarray
    action: ndarray
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    valid: ndarray

    def tensors(self) -> "Row":
        named: Any = ({k: torch.from_numpy(v) for k, v in part.items()} for part in self[:2])
        return Row(*named, *map(torch.from_numpy, self[2:]))


class RolloutBuffer:
    """A row may concern only some columns, as a final observation of same-step autoreset does.

    Each column then closes up, and is padded at its end. Only `finish` reads a tensor's values.
    """

    def __init__(self, stride: int | None) -> None:
        self._stride = stride
        self._rows: list[Row] = []
        self._present: list[Any] = []  # for each row: in which columns; None in all
        self._lengths: Any = 0  # of the columns: one number for as long as they are equal
        self._states: State = {}  # [pieces, B, ...]

    def add(self, row: Row, state: State, present: Any = None) -> None:
        """Appends `row`, which was read from `state`, to the columns that are `present`."""
        if not self._rows:
            self._states = {name: value[None].clone() for name, value in state.items()}
        elif self._stride and state:
            self._keep(state, present, self._stride)
        self._rows.append(row)
        self._present.append(present)
        self._lengths = self._lengths + (1 if present is None else present)

    def finish(self, last: Row) -> Trajectory:
        """`last` holds the observations that the next rollout starts with."""
        rows, index = [*self._rows, last], None
        present = np.ones((len(rows), len(last.first)), bool)
        if some := [t for t, columns in enumerate(self._present) if columns is not None]:
            present[some] = stacked([self._present[t] for t in some]).numpy(force=True)
            used = present.any(1)
            rows, present = [rows[t] for t in np.flatnonzero(used)], present[used]
        lengths = present.sum(0) - 1
        padding = np.arange(lengths.max() + 1)[:, None] >= lengths
        device = torch.as_tensor(last.first).device
        if not present.all():
            order = np.argsort(~present, 0, kind="stable")[: len(padding)]
            places = np.where(padding, len(rows) - 1, order) * len(lengths) + range(len(lengths))
            index = torch.from_numpy(places).to(device)

        def joined(values: Any) -> Any:
            if isinstance(values[0], dict):
                return {name: joined([row[name] for row in values]) for name in values[0]}
            return stacked(values) if index is None else stacked(values).flatten(0, 1)[index]

        pieces = max(1, -(-lengths.max() // self._stride)) if self._stride else 1
        return as_trajectory(
            Row._make(map(joined, zip(*rows, strict=True))),
            torch.from_numpy(padding).to(device),
            {name: value[:pieces] for name, value in self._states.items()},
            self._stride,
        )

    def _keep(self, state: State, present: Any, stride: int) -> None:
        """Stores the state of the columns in which the next row begins a piece."""
        piece, due = self._lengths // stride, self._lengths % stride == 0
        due = due if present is None else present & due
        if not isinstance(due, Tensor) and not np.any(due):
            return
        for name, value in state.items():
            stored = self._states[name]
            while len(stored) <= len(self._rows) // stride:
                stored = self._states[name] = torch.cat([stored, stored])
            if due is True:
                stored[piece] = value
                continue
            where: Any = piece
            if not isinstance(piece, int):
                columns = torch.arange(len(value), device=value.device)
                where = torch.as_tensor(piece, device=value.device), columns
            is_due = torch.as_tensor(due, device=value.device).view(-1, *[1] * (value.ndim - 1))
            stored[where] = torch.where(is_due, value, stored[where])


def stacked(values: Any) -> Tensor:
    if isinstance(values[0], Tensor):
        return torch.stack(values)
    return torch.from_numpy(np.array(values))  # a third of the time of `np.stack`


def as_trajectory(rows: Any, padding: Tensor, states: State, stride: int | None) -> Trajectory:
    """From a `Row` of tensors [T, B, ...]."""
    fields = rows._asdict()
    extras = {
        ACTION_PARAMETERS if k == "action" else k: v for k, v in fields.pop("outputs").items()
    }
    return Trajectory(**fields, extras=extras, padding=padding, states=states, stride=stride)
