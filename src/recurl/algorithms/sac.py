"""Soft actor-critic (Haarnoja et al. 2018) with a memory on each side (Ni et al. 2022)."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call

from recurl.agents.off_policy import OffPolicy, Target
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.layers import MLP, Ensemble
from recurl.networks.network import Network
from recurl.settings import SACSettings


class Critic(nn.Module):
    """One encoder and core, and twin heads that read its memory beside an action."""

    def __init__(
        self, network: Network, action_size: int, sizes: tuple[int, ...], activation: str = "relu"
    ) -> None:
        super().__init__()
        self.network = network
        width = network.memory_size + action_size
        self.twins = Ensemble(MLP(width, sizes, 1, activation=activation) for _ in "12")

    def forward(self, memory: Tensor, action: Tensor) -> Tensor:
        """[T, B, H], [T, B, K] -> both values [2, T, B]."""
        return self.twins(torch.cat([memory, action], -1)).squeeze(-1)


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

    def learn_from(self, batch: Trajectory) -> None:
        losses = self.losses(batch)
        for name, optimizer in (  # the actor first: its graph holds the critic's present weights
            ("actor", self.optimizer),
            ("critic", self.critic_optimizer),
            ("temperature", self.temperature_optimizer),
        ):
            self.optimize({name: losses[name]}, batch.valid, optimizer)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        features, alpha = self.features(batch), self.log_alpha.detach().exp()
        policy = self.action_outputs(self.network, batch, features)
        action, log_prob = self.distribution.rsample(policy)

        with torch.no_grad():
            target = self.target.module
            target_q = target(self.remember(target.network, batch, features), action).amin(0)
            returns = self.returns(batch, target_q, bonus=-alpha * log_prob)
        memory = self.remember(self.critic.network, batch, features)
        q = self.critic(memory, batch.action)
        fixed = {k: v.detach() for k, v in self.critic.twins.named_parameters("twins")}
        policy_q = functional_call(self.critic, fixed, (memory.detach(), action)).amin(0)

        entropy = -log_prob.detach()
        wanted = self.settings.target_entropy * self.spaces.action_size
        self.tracker.add(batch.valid, q=q[0], entropy=entropy)
        self.tracker.add(temperature=alpha)
        return {
            "critic": (q - returns).square().sum(0) / 2,
            "actor": alpha * log_prob - policy_q,
            "temperature": self.log_alpha * (entropy - wanted),
        }
