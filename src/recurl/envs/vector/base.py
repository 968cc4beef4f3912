"""What every batch of envs offers, and what it answers."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from recurl.envs.spaces import Arrays
from recurl.errors import BadValue

LATE_MASK = (
    "The env gives info['action_mask'] from step but not from reset. "
    "Give it from both, or set action_masks=False."
)


class Step(NamedTuple):
    """What B envs answered. Every array is new, and the caller's to keep."""

    observations: Arrays  # with "action_mask" and "episode_start" where the env has them
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    success: dict[int, bool]  # by env, for the episodes that ended with info["is_success"]
    final: Arrays | None = None  # last observations of the envs that were reset within this step
    info: ndarray | None = None  # [B, keys of log_info]; NaN where an env gave none
    env_returns: dict[int, float] | None = None  # by env, for the episodes that ended with one
    absent: ndarray | None = None  # of teams: the columns with no agent, whose action was ignored
    teams: "Step | None" = None  # of teams: the same step env by env, with success and info

    @property
    def has_figures(self) -> bool:
        return self.info is not None or bool(self.env_returns) or self.teams is not None


class Native(NamedTuple):
    """Envs that compiled code can step, from several threads at once on disjoint ranges.

    It is valid until the batch's next `native`, `reset` or `replay`, and not for a copy of it.
    `entry` is the address of `int64 entry(int64 data, int64 start, int64 stop)`, which steps the
    envs from `start` to before `stop` as `step` would. If it returns other than 0, call the
    batch's `explain_failure`. Every array is C-contiguous, and `entry` writes all but `actions`.
    """

    entry: int
    data: int
    actions: ndarray  # [B, *action_space.shape], in the space's own dtype and range
    observations: Arrays  # with "action_mask" where the env has one and it is in use
    reward: ndarray  # float64 [B]
    terminated: ndarray  # bool [B]
    truncated: ndarray  # bool [B]
    success: ndarray  # int8 [B]; -1 unless an episode has ended with info["is_success"]


class EnvBatch(Protocol):
    size: int
    resets_next_step: bool
    """An ended env spends its next step on a reset, ignoring the action. If false, see `final`."""

    def reset(self, seed: int) -> Arrays: ...
    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        """`actions` are `Spaces.packed`. The answers of the `waiting` envs will not be used."""

    def close(self) -> None: ...


def scalars(name: str, values: Any, dtype: type) -> ndarray:
    try:
        array: ndarray = np.array(values, dtype)
        return array if array.ndim == 1 else array.reshape(len(values))
    except (TypeError, ValueError):
        for index, value in enumerate(values):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise BadValue(f"{name} must be one number, not {value!r:.80}", index) from None
        return np.array([np.asarray(value).item() for value in values], dtype)
