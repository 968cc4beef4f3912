"""Soft actor-critic (Haarnoja et al. 2018) with a memory on each side (Ni et al. 2022)."""

import math

import torch
from torch import Tensor, nn

from recurl.agents.learner import Losses
from recurl.agents.off_policy import OffPolicy, Target
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.network import Critic, Network
from recurl.objectives.sac import SoftModel, sac_loss
from recurl.settings import SACSettings


class SAC(OffPolicy):
    """An actor and a critic with cores of their own, and a learned temperature alpha.

    With a' drawn from the policy and V = min Q'(h', a') - alpha log pi(a'), a step's losses are

        critic        (Q_i(h[t], a[t]) - r[t] - gamma V[t + 1])^2 / 2, summed over the twins
        actor         alpha log pi(a') - min Q(h[t], a')
        temperature   log alpha (-log pi(a') - target entropy)

    and each reaches only its own weights.
    """

    settings_class = SACSettings
    settings: SACSettings
    network: Network
    distribution: SquashedGaussian

    def build(self) -> None:
        settings, size = self.settings, self.spaces.action_size
        if self.spaces.choices is not None:
            others = (
                " or REINFORCE" if self.spaces.floats else ", REINFORCE, DRQN, R2D2 or HybridDQN"
            )
            raise RecurlError(
                f"SAC needs Box actions that are all continuous, not {self.spaces.action}. "
                f"Use PPO, A2C{others}."
            )
        if not self.spaces.is_unit_box:
            raise RecurlError(
                f"SAC needs real bounds on its actions, unlike {self.spaces.action}. Give the env "
                "such bounds (the wrapper ClipAction hides them), or use PPO, A2C or REINFORCE."
            )
        self.distribution = SquashedGaussian(size)
        self.network = self.make_network(action=self.distribution.size)
        critic = Critic(self.make_network(), size, settings.critic_sizes, settings.activation)
        self.critic = critic.to(self.device)
        self.target = Target(self.critic)
        log_alpha = torch.tensor(math.log(settings.initial_temperature), device=self.device)
        self.log_alpha = nn.Parameter(log_alpha)

        self.optimizer = self.make_optimizer(self.network.parameters())
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.temperature_optimizer = self.make_optimizer(
            [self.log_alpha], lr="temperature_learning_rate"
        )

    def actor_parameters(self) -> list[Tensor]:
        return [*super().actor_parameters(), self.log_alpha]

    def learn_from(self, batch: Trajectory) -> None:
        losses = Losses(self.losses(batch))
        if others := losses.keys() - {"actor", "critic", "temperature"}:
            raise RecurlError(
                f"No optimiser of SAC's takes the term {others.pop()!r}. Add it to the actor's or "
                "the critic's term, or override learn_from."
            )
        for name, optimizer in (  # the actor first: its graph holds the critic's present weights
            ("actor", self.optimizer),
            ("critic", self.critic_optimizer),
            ("temperature", self.temperature_optimizer),
        ):
            self.optimize(losses.only(name), batch.valid, optimizer)

    def losses(self, batch: Trajectory) -> Losses:
        networks = self.network, self.critic, self.target.module
        model = SoftModel(*networks, self.distribution, self.log_alpha)
        given = self.remember, self.returns, self.settings.target_entropy, self.tracker
        return sac_loss(model, self.features(batch), batch, *given)
