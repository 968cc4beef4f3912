"""The processes that train one agent together. This is the case of one; see `distributed`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from recurl.experience.trajectory import Trajectory
from recurl.ops.means import masked_means


class Ranks:
    """All ranks hold the same agent and see the same rollouts; they divide the work.

    Every rank must make the same calls here, in the same order.
    """

    rank = 0  # the one numbered 0 writes the files
    size = 1

    def attach(self, agent: Any) -> None:
        """Makes `agent` equal on all ranks, and leaves each its part of the envs."""

    def share(self, batch: Trajectory) -> Trajectory:
        """The columns of `batch` whose loss this rank computes."""
        return batch

    def mean(self, values: Tensor, valid: Tensor) -> float:
        """Of `values` [T, B] over all ranks' `valid` steps."""
        return masked_means([values], valid)[0]

    def averager(self, valid: Tensor) -> Callable[[list[Tensor]], None] | None:
        """What turns parameters' gradients over this rank's `valid` steps into those over all."""
        return None

    def gather(self, tree: Any) -> list[Any]:
        """Each rank's `tree` of tensors and plain values, in the order of the ranks."""
        return [tree]

    def largest(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks, to agree on a decision."""
        return list(numbers)
