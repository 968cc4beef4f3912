"""Where a batch of envs stands between two steps."""

from typing import NamedTuple

from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.spaces import Arrays


class Position(NamedTuple):
    """Every part is [B, ...]."""

    inputs: Arrays
    state: State
    first: ndarray
    ended: ndarray  # `inputs` is a final observation, and the next step only resets
    reward: ndarray  # of the episode so far
    length: ndarray
