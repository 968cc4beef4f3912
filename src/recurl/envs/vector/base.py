"""What every batch of envs offers, and what it answers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from numpy import ndarray

from recurl.envs.changes import Change
from recurl.envs.leaves import Arrays
from recurl.errors import RecurlError
from recurl.stateful import CannotRestore

Totals = dict[str, tuple[float, int]]
"""For each logged key: the sum of its values, and the number of steps that had one."""


class Step(NamedTuple):
    """What B columns answered. Every array is new, and the caller's to keep."""

    observations: Arrays  # with "action_mask" and "episode_start" where the env has them
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    report: ndarray | None = None  # see `infos.report`
    restarted: ndarray | None = None  # the columns that have ended, and show a new episode already
    final: Arrays | None = None  # their last observations, if the env gave them
    infos: Sequence[Mapping[str, Any]] | None = None  # each env's own, if the batch `gives_infos`
    # Where the columns are agents:
    absent: ndarray | None = None  # this step has no reward or flags for the column
    pending: ndarray | None = None  # nor an observation: it keeps its last one, and its action
    by_env: "Step | None" = None  # the same step for whole envs, with the agents' summed reward


class Native(NamedTuple):
    """Envs that compiled code can step, from several threads at once on disjoint ranges.

    `entry` is the address of `int64 entry(int64 data, int64 start, int64 stop)`, which steps the
    envs from `start` to before `stop` as `step` would. It returns other than 0 if one
    has raised. Every array is C-contiguous, and `entry` writes all but `actions`.
    """

    entry: int
    data: int
    actions: ndarray  # [B, *action_space.shape], in the space's own dtype and range
    observations: Arrays  # with "action_mask" where the env has one and it is in use
    reward: ndarray  # float64 [B]
    terminated: ndarray  # bool [B]
    truncated: ndarray  # bool [B]
    success: ndarray  # int8 [B]; -1 unless an episode has ended with info["is_success"]
    info: ndarray | None = None  # float64 [length, B, keys of log_info], NaN where absent


class EnvBatch:
    """Envs that are stepped together. A subclass sets `size`, and writes the first two methods."""

    size: int
    """The number of columns, B: one for each env, or for each agent of each env."""
    agent_names: tuple[str, ...] = ()
    """If an env has several agents: column `env * N + n` is that of the n-th."""
    resets_next_step = True
    """An ended env spends its next step on a reset, ignoring the action. Else see `restarted`."""
    defers_outcomes = False
    """Whether a column may be `pending`."""
    steps_per_action = 1
    """The calls of `step` in which each column acts about once."""
    is_compiled = False
    """Whether it has a `native` form."""
    uses_cores = False
    """Whether other processes step the envs, and need the cores between two actions."""
    has_tensors = False
    """If true, it takes and gives tensors for all arrays, and never reads their values."""
    gives_infos = False
    """Set it to get `Step.infos`."""
    under_way: ndarray | None = None
    """After `reset`: the envs whose episode had begun before, if there are any."""
    corrections = 0
    """How often it has found that it misread its envs. Nothing is to learn from earlier steps."""

    @property
    def num_envs(self) -> int:
        return self.size // (len(self.agent_names) or 1)

    def reset(self, seed: int) -> Arrays:
        raise NotImplementedError

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        """`actions` are `Spaces.packed`. The answers of the `waiting` columns will not be used."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    # Reaching into the envs, as in Gymnasium's vector envs. Lists have an entry for each env.

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """What each env's method returns; or its attribute, if that cannot be called."""
        members = self.get_attr(name)
        return [own(*arguments, **keywords) if callable(own) else own for own in members]

    def get_attr(self, name: str) -> list[Any]:
        raise RecurlError(f"{type(self).__name__} has no envs in which to look for {name!r}.")

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        raise RecurlError(f"{type(self).__name__} has no envs on which to set {name!r}.")

    def apply(self, change: Change) -> None:
        if change.values is None:
            self.call(change.name, *change.arguments, **change.keywords)
        else:
            self.set_attr(change.name, change.values_for(self.num_envs))

    def restore_changes(self, changes: Sequence[Change]) -> None:
        """Repeats what was done to the envs that these replace, `-step` steps before the present.

        A batch that plays its episodes again may wait for `load_state_dict`, and keep to the steps.
        """
        for change in changes:
            with change.repeated():
                self.apply(change)

    # State.

    def expect_checkpoints(self) -> None:
        """From the next `reset` on, notes whatever `state_dict` needs."""

    def state_dict(self) -> dict[str, Any] | None:
        """Where the envs stand; None if they could not be brought back there."""
        return None

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        """Raises `CannotRestore` unless the envs arrive at these observations and returns."""
        raise CannotRestore("they keep no state")

    # Fast paths.

    def for_training(self, on_device: bool) -> "EnvBatch":
        """The batch to train on. With `on_device`, one that `has_tensors` if the envs do."""
        return self

    def synchronize(self) -> Totals:
        """Makes the checks that would have waited for a device. Returns what the env has logged."""
        return {}

    def native(self, length: int) -> AbstractContextManager[Native | None]:
        """For `length` steps, if it `is_compiled`. On leaving, it raises what an env has raised."""
        return nullcontext()
