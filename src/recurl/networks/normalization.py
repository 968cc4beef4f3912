"""Running statistics of observations and rewards."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recurl.returns import discounted_sum

Pool = Callable[[float, Tensor, Tensor], tuple[float, Tensor, Tensor]]
"""A count, mean and variance of some rows -> those of these and of other processes' rows."""


class Moments(nn.Module):
    """The mean and variance of all rows seen so far, in float64 (Chan et al.'s update)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))

    def update(self, rows: Tensor, pool: Pool | None = None) -> None:
        """Takes in `rows` [N, *shape], which are reduced on their own device."""
        count: float = len(rows)
        if count:
            least = torch.float64 if rows.is_cpu else torch.float32  # MPS has no float64
            rows = rows.to(torch.promote_types(rows.dtype, least))
            variance, mean = (x.cpu().double() for x in torch.var_mean(rows, 0, correction=0))
        else:
            variance = mean = torch.zeros_like(self.mean)
        if pool:
            count, mean, variance = pool(count, mean, variance)
        if count:
            self.merge(count, mean, variance)

    def merge(self, count: float, mean: Tensor, variance: Tensor) -> None:
        share = count / self.count.add_(count).item()
        shift = mean - self.mean
        self.variance.lerp_(variance, share).add_(shift.square(), alpha=share * (1 - share))
        self.mean.add_(shift, alpha=share)

    def deviation(self, unknown: float = 1.0) -> Tensor:
        """The standard deviation: 1 where nothing has varied, and `unknown` before any row.

        There is no epsilon, so any unit will do.
        """
        deviation = self.variance.sqrt()
        constant = 1.0 if unknown == 1 else torch.where(self.count > 0, 1.0, unknown)
        return torch.where(deviation > 1e-13 * self.mean.abs(), deviation, constant)

    def size(self) -> float:
        """The root mean square of scalars; 1 while all are 0."""
        return float((self.variance + self.mean.square()).sqrt()) or 1.0


class RewardScale(nn.Module):
    """Divides rewards by the running size of the discounted return, so that values are near 1."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = Moments()
        self.returns: Tensor | None = None  # of each env's running episode; not saved

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.moments.size()

    def update(
        self, reward: Tensor, first: Tensor, valid: Tensor, pool: Pool | None = None
    ) -> None:
        """Takes in R[t] = reward[t] + gamma R[t - 1] over the `valid` rows of [T, B]."""
        before = reward.new_zeros(reward.shape[1]) if self.returns is None else self.returns
        terms = torch.cat([before[None].to(reward), reward * valid])
        discounts = torch.where(valid, self.gamma * ~first, 1.0).to(reward)
        discounts = torch.cat([discounts[:1], discounts])
        sums = discounted_sum(terms.flip(0), discounts.flip(0)).flip(0)
        self.moments.update(sums[1:][valid], pool)
        self.returns = sums[-1]
