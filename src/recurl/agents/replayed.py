"""The memory and the returns over a sample of the replay. As data, a kernel can read them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from recurl.cores.base import State
from recurl.experience.trajectory import Trajectory
from recurl.networks.network import Network
from recurl.networks.normalization import RewardScale
from recurl.networks.preprocessing import Tensors
from recurl.returns import n_step_returns

Remember = Callable[[Network, Trajectory, Tensors], Tensor]
Returns = Callable[..., Tensor]

ON_POLICY = "on_policy"
"""An extra from 0 to 1: how far today's policy would take each stored action. Without it, 1."""


@dataclass
class BurnIn:
    """See `OffPolicy.remember`."""

    steps: int

    def __call__(self, network: Network, batch: Trajectory, features: Tensors) -> Tensor:
        state = batch.state or network.initial_state(batch.first.shape[1])
        if not self.steps:
            return network.remember(features, state, batch.first)[0]
        early, state = self.warm_up(network, batch, features, state)
        late = {name: x[self.steps * batch.first.shape[1] :] for name, x in features.items()}
        return torch.cat([early, network.remember(late, state, batch.first[self.steps :])[0]])

    @torch.no_grad()
    def warm_up(
        self, network: Network, batch: Trajectory, features: Tensors, state: State
    ) -> tuple[Tensor, State]:
        """The core's output over the burn-in rows, and its state after them."""
        early = {name: x[: self.steps * batch.first.shape[1]] for name, x in features.items()}
        return network.remember(early, state, batch.first[: self.steps])


@dataclass
class NStepReturns:
    """See `OffPolicy.returns`."""

    scale: RewardScale
    gamma: float
    n_step: int
    trace_lambda: float | None = None

    def __call__(self, batch: Trajectory, value: Tensor, bonus: Tensor | None = None) -> Tensor:
        reward = self.scale(batch.reward)
        if bonus is not None:
            reward += torch.where(batch.terminated, 0, self.gamma * bonus.roll(-1, 0))
        next_value = value.roll(-1, 0)  # the next row's; the last is never valid
        ends = batch.terminated, batch.truncated
        trace = None
        if self.trace_lambda is not None:
            trace = self.trace_lambda * batch.extras.get(ON_POLICY, torch.ones_like(value))
        steps = reward, next_value, *ends
        return n_step_returns(*steps, self.gamma, self.n_step, batch.valid, trace)
