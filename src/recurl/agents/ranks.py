"""The processes that train one agent together. This is the case of one; see `distributed`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from recurl.experience.trajectory import Trajectory
from recurl.networks.normalization import Pool
from recurl.ops.means import Spread, masked_means, masked_moments

if TYPE_CHECKING:
    from recurl.agents.base import Agent


class Ranks:
    """All ranks hold the same agent. Each learns from the rollouts of its own envs.

    Every rank must make the same calls here, in the same order.
    """

    rank = 0  # the one numbered 0 writes the files
    size = 1
    pool: Pool | None = None  # turns this rank's moments into those over all

    def attach(self, agent: "Agent") -> None:
        """Makes `agent` equal on all ranks, and leaves each its part of the envs."""

    def own(self, envs: int) -> range:
        """Those of all ranks' `envs` that this one steps."""
        each, more = divmod(envs, self.size)
        return range(*(rank * each + min(rank, more) for rank in (self.rank, self.rank + 1)))

    def shard(self, sequences: Trajectory) -> Trajectory:
        """`sequences`, whose `minibatches` are this rank's parts of groups over all ranks."""
        return sequences

    def count(self, valid: Tensor) -> int:
        """All ranks' `valid` steps."""
        return int(valid.sum())

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks. It may write into `values`."""
        return values

    def moments(self, values: list[Tensor], valid: Tensor) -> list[Spread]:
        """Of each of `values` [T, B], over all ranks' `valid` steps."""
        return masked_moments(values, valid)

    def mean(self, values: Tensor, valid: Tensor) -> float:
        """Of `values` [T, B] over all ranks' `valid` steps."""
        return masked_means([values], valid)[0]

    def averager(self, valid: Tensor) -> Callable[[list[Tensor]], None] | None:
        """What turns parameters' gradients over this rank's `valid` steps into those over all."""
        return None

    def gather(self, tree: Any) -> list[Any]:
        """Each rank's `tree` of tensors and plain values, in the order of the ranks."""
        return [tree]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks, to agree on a decision."""
        return list(numbers)
