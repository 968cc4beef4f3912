"""What a step means for each column's episode. Every autoreset mode is settled here."""

from typing import NamedTuple

from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.leaves import Arrays
from recurl.envs.vector.base import Step


class Position(NamedTuple):
    """Where the columns stand between two steps. Every part is [B, ...]."""

    inputs: Arrays
    state: State
    first: ndarray
    ended: ndarray  # `inputs` is a final observation, and the next step only resets
    pending: ndarray | None = None  # the env has yet to answer the `action` taken on `inputs`
    action: ndarray | None = None


class Boundaries(NamedTuple):
    """Flags [B], as arrays or as tensors."""

    valid: ndarray  # the env took the action
    terminated: ndarray
    truncated: ndarray
    first: ndarray  # the new observation begins an episode
    ended: ndarray  # it is a final one, and the next step only resets

    @property
    def done(self) -> ndarray:
        return self.terminated | self.truncated


def boundaries(ended: ndarray, step: Step, waiting: ndarray | None = None) -> Boundaries:
    """Of `step`, before which the columns `ended` stood at a final observation."""
    if step.absent is not None:  # like an ended env, until its agent comes
        ended = ended | step.absent
    valid = ~ended if waiting is None else ~(ended | waiting)
    terminated, truncated = step.terminated & valid, step.truncated & valid
    first, ended = ended, terminated | truncated
    if step.restarted is not None:
        first, ended = first | (ended & step.restarted), ended & ~step.restarted
    return Boundaries(valid, terminated, truncated, first, ended)
