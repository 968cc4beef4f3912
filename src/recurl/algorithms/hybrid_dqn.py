"""A supervised recurrent model that feeds a DQN (Li et al. 2015, arXiv 1509.03044)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import huber_loss
from torch.optim import Adamax, RMSprop

from recurl.agents.off_policy import Target
from recurl.agents.q_learning import QLearning
from recurl.experience.trajectory import Trajectory
from recurl.networks.layers import MLP
from recurl.networks.network import forbid
from recurl.networks.normalization import Moments
from recurl.settings import HybridDQNSettings


class HybridDQN(QLearning):
    """Two learners that share no weight and no gradient, and take turns on each batch.

    The model (encoder, core and predictor; RMSprop) learns the memory h by predicting

        r[t] and o[t + 1] from (h[t], a[t]), with squared errors

    and the Q-network (the "action" head; Adamax) is a DQN on the detached h.
    """

    settings_class = HybridDQNSettings
    settings: HybridDQNSettings

    def build(self) -> None:
        super().build()
        settings, network = self.settings, self.network
        inputs = network.memory_size + self.distribution.size
        observation = sum(map(math.prod, self.preprocessor.shapes.values()))
        sizes = settings.head_sizes or (64,)
        self.predictor = MLP(inputs, sizes, 1 + observation, 0.01, settings.activation)
        self.predictor.to(self.device)
        self.rewards = Moments()
        self.target = Target(network.heads["action"])

        model = [p for m in (network.encoder, network.core, self.predictor) for p in m.parameters()]
        self.model_optimizer = self.make_optimizer(model, RMSprop, "model_learning_rate", eps=1e-5)
        self.optimizer = self.make_optimizer(network.heads.parameters(), Adamax)

    @property
    def epsilon(self) -> float:
        return self.settings.epsilon_at(self.progress)

    def update(self, rollout: Trajectory) -> None:
        if self.settings.normalize_rewards:  # single rewards, to weigh as much as observations
            self.rewards.update(rollout.reward[rollout.valid].cpu())
        super().update(rollout)

    def learn_from(self, batch: Trajectory) -> None:
        losses = self.losses(batch)
        q_loss = {"q": losses.pop("q")}
        self.optimize(losses, batch.valid, self.model_optimizer)
        self.optimize(q_loss, batch.valid)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        features = self.features(batch)
        memory = self.remember(self.network, batch, features)

        action = self.distribution.one_hot(batch.action)
        predicted = self.predictor(torch.cat([memory, action], -1))
        observation = torch.cat([features[k].flatten(1) for k in self.preprocessor.shapes], 1)
        next_observation = observation.unflatten(0, batch.first.shape).roll(-1, 0)
        observation_error = (predicted[..., 1:] - next_observation).square().mean(-1)

        q = self.network.read(memory.detach(), features)["action"]
        with torch.no_grad():
            target_q = forbid(self.target.module(memory), features)
            target = self.returns(batch, self.best(q, target_q))
        return {
            "reward": (predicted[..., 0] - batch.reward / self.rewards.size()).square(),
            "observation": self.settings.observation_coef * observation_error,
            "q": huber_loss(self.taken(q, batch), target, reduction="none"),
        }
