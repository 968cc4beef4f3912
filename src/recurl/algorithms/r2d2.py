"""Recurrent replay distributed DQN (Kapturowski et al. 2019), in one process."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.agents.learner import Losses
from recurl.agents.off_policy import Target
from recurl.agents.q_learning import QLearning
from recurl.experience.replay import PrioritizedReplay
from recurl.experience.trajectory import Trajectory
from recurl.networks.layers import Dueling
from recurl.returns import rescale, unrescale
from recurl.settings import R2D2Settings


class R2D2(QLearning):
    """Prioritised windows that start from the actor's stored state and burn in.

    With f the value rescaling, and G DRQN's return on V[t] = f^-1(Q'(h'[t], argmax Q(h[t], .))),
    a step's error is

        d = f(G[t]) - Q(h[t], a[t])

    its loss w d^2 / 2 for importance weight w, and a window's priority a mix of max and mean |d|.
    """

    settings_class = R2D2Settings
    settings: R2D2Settings
    replay: PrioritizedReplay

    def build(self) -> None:
        super().build()
        settings, network = self.settings, self.network
        if settings.dueling:
            sizes = network.memory_size, settings.head_sizes
            head = Dueling(network.heads["action"], *sizes, settings.activation)
            network.heads["action"] = head.to(self.device)
        self.target = Target(network)
        self.optimizer = self.make_optimizer(network.parameters())

    def make_replay(self) -> PrioritizedReplay:
        layout = self.window_layout(overlap_by_half=True)
        return PrioritizedReplay(**layout, exponent=self.settings.priority_exponent)

    @property
    def epsilon(self) -> ndarray:
        settings = self.settings
        rank = np.linspace(0, 1, settings.num_envs) if settings.num_envs > 1 else np.array([0.5])
        rank = rank.repeat(self.spaces.num_agents)  # the agents of one env explore alike
        return settings.epsilon_base ** (1 + settings.epsilon_spread * rank)

    def learn_from(self, batch: Trajectory) -> None:
        losses = self.losses(batch)
        if (error := Losses(losses).extras.get("error")) is None:  # under another loss
            with torch.no_grad():
                error = self.td_error(batch)
        self.optimize(losses, batch.valid)

        error = torch.where(batch.valid, error.detach().abs(), 0)
        mean, mix = error.sum(0) / batch.valid.sum(0).clamp(min=1), self.settings.priority_mix
        self.replay.prioritize(batch, mix * error.amax(0) + (1 - mix) * mean)

    def losses(self, batch: Trajectory) -> Losses:
        error, weight = self.td_error(batch), self._weight(batch)
        return Losses({"q": weight * error.square() / 2}, error=error)

    def td_error(self, batch: Trajectory) -> Tensor:
        """d, [T, B]."""
        features = self.features(batch)
        q = self.action_values(self.network, batch, features)
        with torch.no_grad():
            value = self.best(q, self.action_values(self.target.module, batch, features))
            if self.settings.value_rescaling:
                target = rescale(self.returns(batch, unrescale(value)))
            else:
                target = self.returns(batch, value)
        return target - self.taken(q, batch)

    def _weight(self, batch: Trajectory) -> Tensor:
        return batch.extras["rarity"] ** self.settings.importance_exponent
