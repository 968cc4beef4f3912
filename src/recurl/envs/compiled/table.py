"""The memory that compiled envs work on: a row of words for each, and the arrays it points to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from recurl.envs.compiled.layout import Array, Layout, Number, RowVariables, numbers
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import Native

_ANSWERS = ("reward", "terminated", "truncated", "success")


class Snapshot(NamedTuple):
    """All that a step of one env reads or writes, apart from its constants' tables."""

    words: ndarray
    arrays: list[ndarray]
    generator: dict[str, Any]


class Table:
    """The attributes of `cores`, which are `CompiledEnv`s, become views of their rows."""

    def __init__(self, cores: Sequence[Any], spaces: Spaces, use_masks: bool) -> None:
        self.cores, self.layout = cores, Layout(cores[0]._declared, spaces, use_masks)
        self.words = np.zeros((len(cores), self.layout.words), np.int64)
        self.state_names = [k for k, part in self.layout.variables.items() if part.is_writable]
        self._state_numbers = {
            name: (numbers(self.words, part), type(part.dtype.type().item()))
            for name, part in self.layout.variables.items()
            if isinstance(part, Number) and part.is_writable
        }
        self._state_arrays = [name for name in self.state_names if name not in self._state_numbers]
        self._columns = {
            name: numbers(self.words, part)
            for name, part in self.layout.row.parts
            if isinstance(part, Number)
        }
        self["first_success"][:] = [core._first_success for core in cores]
        self["own_success"][:] = -1
        for core, words in zip(cores, self.words, strict=True):
            core._variables = RowVariables(words, self.layout.variables, core._variables)

        row = self.layout.row
        observations = {name: self._new(part) for name, part in self.layout.leaves.items()}
        if row["action_mask"].shape != (0,):
            observations["action_mask"] = self._new(row["action_mask"])
        actions = self._new(row["given_action"]).reshape(len(cores), *spaces.action.shape or ())
        answers = (self._new(row[name])[:, 0] for name in _ANSWERS)
        self.native = Native(0, self.words.ctypes.data, actions, observations, *answers)
        self._wide_actions = self._new(row["wide_action"])  # kept alive for the kernel
        self.point("words", self.words)
        self.adopt_generators()

    def __getitem__(self, name: str) -> ndarray:
        """A view of one of the row's numbers, for all envs."""
        return self._columns[name]

    def answers(self) -> list[ndarray]:
        """The arrays [B, ...] that a step reads its action from, and writes its answer to."""
        native = self.native
        answers = (getattr(native, name) for name in _ANSWERS)
        return [native.actions, *native.observations.values(), *answers]

    def point(self, name: str, arrays: ndarray, envs: Any = slice(None)) -> None:
        """Makes `arrays` [envs, length] a part of these envs' rows. The caller keeps it alive."""
        word = self.layout.row[name].word
        self.words[envs, word] = _addresses(arrays)
        self.words[envs, word + 1] = arrays.shape[1]

    def clear(self, name: str) -> None:
        self.words[:, self.layout.row[name].word + 1] = 0

    def adopt_generators(self) -> None:
        self.generators = [core.np_random.bit_generator for core in self.cores]  # kept alive
        addresses = [generator.ctypes.bit_generator.value for generator in self.generators]
        self.words[:, self.layout.row["rng"].word] = addresses

    def stacked(self, name: str) -> ndarray:
        """A copy of one variable, for all envs."""
        part = self.layout.variables[name]
        if isinstance(part, Number):
            return numbers(self.words, part).astype(part.dtype)
        return np.stack([getattr(core, name) for core in self.cores])

    def state(self, env: int) -> dict[str, Any]:
        """One env's numbers, and copies of its arrays."""
        state = {name: kind(column[env]) for name, (column, kind) in self._state_numbers.items()}
        variables = self.cores[env]._variables
        return state | {name: getattr(variables, name).copy() for name in self._state_arrays}

    def snapshot(self, env: int) -> Snapshot:
        arrays = [array.copy() for array in self._arrays_of(env)]
        return Snapshot(self.words[env].copy(), arrays, self.generators[env].state)

    def restore(self, env: int, snapshot: Snapshot) -> None:
        self.words[env], self.generators[env].state = snapshot.words, snapshot.generator
        for array, values in zip(self._arrays_of(env), snapshot.arrays, strict=True):
            array[...] = values

    def _arrays_of(self, env: int) -> list[ndarray]:
        own = [getattr(self.cores[env]._variables, name) for name in self._state_arrays]
        return own + [array[env : env + 1] for array in self.answers()]

    def _new(self, part: Array) -> ndarray:
        """An array [B, *part.shape]; each env gets the address of its own row."""
        array = np.zeros((len(self.cores), *(n or 0 for n in part.shape)), part.dtype)
        self.words[:, part.word] = _addresses(array)
        return array


def _addresses(array: ndarray) -> ndarray:
    return array.ctypes.data + array.strides[0] * np.arange(len(array))
