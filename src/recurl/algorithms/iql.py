"""Implicit Q-learning (Kostrikov et al. 2022) from logged episodes, with memory."""

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import one_hot

from recurl.agents.off_policy import Target
from recurl.agents.offline import Offline
from recurl.experience.offline.dataset import Dataset
from recurl.experience.offline.weighting import episode_weights
from recurl.experience.trajectory import Trajectory
from recurl.losses import masked_mean
from recurl.networks.distributions import policy_distribution
from recurl.networks.layers import MLP, Ensemble
from recurl.networks.network import SideBySide, own_state
from recurl.returns import gae
from recurl.settings import IQLSettings


class IQL(Offline):
    """Clones the logged actions that did better than others, and never values an unseen one.

    The critics share a memory h. With A = min Q'(h, a) - V(h) from the target twins Q', and the
    expectile t, a step's losses are

        q        (Q_i(h, a) - G)^2, summed over the twins; G is the lambda-return on V
        value    |t - [A < 0]| A^2
        policy   -min(exp(sharpness A / rms(A)), max_weight) w log pi(a | history)

    A memory soon tells which operator is at work, and A then no longer favours the better one. So
    w weights whole episodes by their return, as far as that is not luck.
    """

    settings_class = IQLSettings
    settings: IQLSettings
    learns_values = True

    def build(self) -> None:
        settings, spaces = self.settings, self.spaces
        self.distribution = policy_distribution(spaces, settings.initial_std).to(self.device)
        actor, critic = self.make_network(action=self.distribution.size), self.make_network(value=1)
        self.network = SideBySide({"actor": actor, "critic": critic})
        width, sizes = critic.memory_size + self.distribution.size, settings.critic_sizes
        twins = Ensemble(MLP(width, sizes, 1, activation=settings.activation) for _ in "12")
        self.twins = twins.to(self.device)
        self.target = Target(self.twins)
        self.optimizer = self.make_optimizer(actor.parameters())
        self.add_std_to_optimizer()
        self.critic_optimizer = self.make_optimizer([*critic.parameters(), *twins.parameters()])

    def episode_weights(self, data: Dataset) -> ndarray:
        return episode_weights(data, self.settings.episode_share)

    def update(self, rollout: Trajectory) -> None:
        settings, value = self.settings, rollout.extras["value"][..., 0]
        reward, ends = self.reward_scale(rollout.reward), (rollout.terminated, rollout.truncated)
        steps = reward, value, value.roll(-1, 0), *ends
        returns = value + gae(*steps, settings.gamma, settings.td_lambda, rollout.valid)
        sequences = rollout.with_extras(**rollout.extras, returns=returns).sequences()
        for batch in sequences.minibatches(settings.minibatches, settings.epochs, self.rng):
            losses = self.losses(batch)
            self.optimize({"policy": losses.pop("policy")}, batch.valid)
            self.optimize(losses, batch.valid, self.critic_optimizer)
            self.limit_std()
            self.target.follow(settings.target_rate)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        settings, features = self.settings, self.features(batch)
        actor, critic = self.network.parts["actor/"], self.network.parts["critic/"]
        memory = critic.remember(features, own_state(batch.state, "critic/"), batch.first)[0]
        value = critic.read(memory, features)["value"][..., 0]
        pair = torch.cat([memory, self.encoded(batch.action)], -1)
        with torch.no_grad():
            target_q = self.target.module(pair)[..., 0].amin(0)
            advantage = target_q - value
            scale = masked_mean(advantage.square(), batch.valid).sqrt() + 1e-8
            weight = (settings.sharpness * advantage / scale).exp().clamp(max=settings.max_weight)
            weight *= batch.extras["weight"]
            weight /= masked_mean(weight, batch.valid) + 1e-30

        parameters = actor(features, own_state(batch.state, "actor/"), batch.first)[0]["action"]
        log_prob, _ = self.distribution.score(parameters, batch.action)
        side = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        return {
            "q": (self.twins(pair)[..., 0] - batch.extras["returns"]).square().sum(0),
            "value": side * (target_q - value).square(),
            "policy": -weight * log_prob,
        }

    def encoded(self, action: Tensor) -> Tensor:
        """[T, B, K] -> each choice one-hot, and then the floats."""
        counts = [] if self.spaces.choices is None else self.spaces.choices.tolist()
        choices = [one_hot(action[..., k].long(), count) for k, count in enumerate(counts)]
        return torch.cat([*choices, action[..., len(counts) :]], -1).float()
