"""The latest rows of each env's stream, every observation once and in its own dtype."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.envs.leaves import Arrays
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.storage.tensors import copy_into

_FIELDS = ("first", "action", "reward", "terminated", "truncated", "valid")
_EXTRA = "extras/"


class Ring:
    """Rows are numbered from the start of an env's stream; row r lies at r % rows.

    Row `newest[env]` is the observation that the env stands at, not yet acted on. So here, as
    in a rollout, every valid row is followed by the observation that it led to.
    """

    def __init__(self, envs: int, rows: int) -> None:
        self.envs, self.rows = envs, rows
        self.newest = np.zeros(envs, np.int64)
        self.arrays: Arrays = {}  # `_FIELDS`, inputs and extras, each [envs, rows, ...]

    @property
    def oldest(self) -> ndarray:
        return np.maximum(self.newest + 1 - self.rows, 0)

    def add(self, rollout: Trajectory) -> ndarray:
        """Appends a rollout; returns the number that each column's row 0 got, [B]."""
        tensors = rollout.inputs | {name: getattr(rollout, name) for name in _FIELDS}
        tensors |= {_EXTRA + name: tensor for name, tensor in rollout.extras.items()}
        new = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        continues = self._continues(new, [*rollout.inputs, "first"])
        # After a break in the stream the waiting observation stays, as the last of its episode.
        start = self.newest + (~continues if self.arrays else 0)
        new["first"] = new["first"].copy()
        new["first"][0] |= ~continues

        lengths = (~rollout.padding.numpy(force=True)).sum(0)
        t = np.arange(len(rollout.first))[:, None]
        t, env = np.nonzero((t <= lengths) & (t > lengths - self.rows))
        place = (start[env] + t) % self.rows
        for name, array in new.items():
            self._array(name, array)[env, place] = array[t, env]
        self.newest = start + lengths
        return start

    def read(self, env: ndarray, start: ndarray, stop: ndarray, length: int) -> Trajectory:
        """Rows `start` to `stop` - 1 of each `env` (all [B]) as columns [length, B], stateless.

        Rows that the stream lacks are padding, and repeat the nearest one that it has.
        """
        wanted = start + np.arange(length)[:, None]
        row = wanted.clip(self.oldest[env], np.minimum(self.newest[env], stop - 1))
        index = env * self.rows + row % self.rows
        found = {
            name: array.reshape(-1, *array.shape[2:]).take(index, 0)
            for name, array in self.arrays.items()
        }
        found["padding"] = row != wanted
        found["valid"] &= row == wanted
        tensors = {name: torch.from_numpy(array) for name, array in found.items()}
        fields: dict[str, Any] = {name: tensors.pop(name) for name in (*_FIELDS, "padding")}
        extras = {k.removeprefix(_EXTRA): tensors.pop(k) for k in found if k.startswith(_EXTRA)}
        return Trajectory(inputs=tensors, extras=extras, states={}, **fields)

    def state_dict(self) -> dict[str, Any]:
        filled = int(self.newest.max()) + 1
        arrays = {name: torch.from_numpy(array[:, :filled]) for name, array in self.arrays.items()}
        return {"newest": self.newest.tolist(), "arrays": arrays}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if (envs := len(saved["newest"])) != self.envs:
            raise RecurlError(
                f"The run's replay holds {envs} env(s), not {self.envs}. "
                "Pass the env's id, or a function that makes one env."
            )
        self.newest[:], self.arrays = saved["newest"], {}
        for name, tensor in saved["arrays"].items():
            array = self._array(name, tensor.numpy())
            copy_into(torch.from_numpy(array)[:, : tensor.shape[1]], tensor)

    def _array(self, name: str, like: ndarray) -> ndarray:
        if name not in self.arrays:
            self.arrays[name] = np.zeros((self.envs, self.rows, *like.shape[2:]), like.dtype)
        return self.arrays[name]

    def _continues(self, new: Arrays, names: list[str]) -> ndarray:
        """Whether each column begins with the very row that its stream stands at."""
        same = np.full(self.envs, bool(self.arrays))
        for name in names if self.arrays else ():
            waiting = self.arrays[name][np.arange(self.envs), self.newest % self.rows]
            same &= (waiting == new[name][0]).reshape(self.envs, -1).all(1)
        return same
