"""Deep recurrent Q-learning (Hausknecht and Stone 2015), with double Q."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from recurl.agents.off_policy import Target
from recurl.agents.q_learning import QLearning
from recurl.experience.trajectory import Trajectory
from recurl.settings import DRQNSettings


class DRQN(QLearning):
    """DQN on sequences: windows that start from the initial state, or whole episodes.

    With h the network's memory and h' the target network's own, a step's loss is

        huber(Q(h[t], a[t]) - G[t]),   G[t] = r[t] + gamma ((1 - c) V[t + 1] + c G[t + 1])

    where V[t] = Q'(h'[t], argmax Q(h[t], .)), and c is `trace_lambda`, for `n_step` rewards.
    """

    settings_class = DRQNSettings
    settings: DRQNSettings

    def build(self) -> None:
        super().build()
        self.target = Target(self.network)
        self.optimizer = self.make_optimizer(self.network.parameters())

    @property
    def epsilon(self) -> float:
        return self.settings.epsilon_at(self.progress)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        features = self.features(batch)
        q = self.action_values(self.network, batch, features)
        with torch.no_grad():
            target_q = self.action_values(self.target.module, batch, features)
            target = self.returns(batch, self.best(q, target_q))
        return {"q": huber_loss(self.taken(q, batch), target, reduction="none")}
