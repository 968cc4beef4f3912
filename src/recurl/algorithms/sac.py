"""Soft actor-critic (Haarnoja et al. 2018) with a memory."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from recurl.agents.caution import Caution
from recurl.agents.fine_tuning import frozen
from recurl.agents.horizon import Horizon
from recurl.agents.learner import Losses
from recurl.agents.methods import MethodObject
from recurl.agents.off_policy import OffPolicy, Target
from recurl.agents.replayed import NStepReturns, Returns
from recurl.agents.schedules import settled
from recurl.errors import RecurlError
from recurl.experience.replay import Replay, WindowReplay
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.network import Critic, Network
from recurl.objectives.sac import SoftModel, sac_loss
from recurl.settings import SACSettings

MOST_STORED = 2048  # floats of a core's state; a transformer's would swamp the replay
SETTLING_STEPS = 10_000


class SAC(OffPolicy):
    """An actor and twin critics on a memory h, and a learned temperature alpha.

    With a' drawn from the policy, a step's value and losses are

        value         Q'(h, a') + alpha (-log pi(a') - target entropy)
        critic        (Q_i(h[t], a[t]) - G[t])^2 / 2, summed over the twins
        actor         alpha log pi(a') - Q(h[t], a')
        temperature   log alpha (-log pi(a') - target entropy)

    Q is the lower twin's value or their mean, as `pessimism` says. G is the return on that value,
    which follows stored actions as far as the policy would still take them. Each loss reaches only
    its own weights. The memory is the critic's, and the actor only reads it. Without `shared_core`,
    each has its own (Ni et al. 2022). The agent acts with a running average of the actor's weights.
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
        self.network = actor = self.make_network(action=self.distribution.size)
        read = actor if settings.shared_core else self.make_network()
        layers = settings.critic_sizes, settings.activation, settings.critic_layer_norm
        self.critic = Critic(
            read, size, *layers, is_shared=read is actor, action_gain=settings.action_gain
        ).to(self.device)
        self.state_size = sum(part.numel() for part in actor.core.initial_state(1).values())
        self.target, self.caution, self.discounting = Target(self.critic), Caution(), Horizon()
        log_alpha = torch.tensor(math.log(settings.initial_temperature), device=self.device)
        self.log_alpha = nn.Parameter(log_alpha)

        critics_own = nn.ModuleList([read.encoder, read.core, self.critic.twins]).parameters()
        self.optimizer = self.make_optimizer(self._actors_own, eps="adam_epsilon")
        self.critic_optimizer = self.make_optimizer(critics_own, eps="adam_epsilon")
        self.temperature_optimizer = self.make_optimizer(
            [self.log_alpha], lr="temperature_learning_rate"
        )

    @property
    def stores_state(self) -> bool:
        """Short windows need it. A critic with a core of its own has no use for the actor's."""
        settings = self.settings
        is_wanted = settings.shared_core and settings.short_length and settings.bptt_length
        return bool(is_wanted) and self.state_size <= MOST_STORED

    def make_replay(self) -> Replay:
        if not self.short_length:
            return super().make_replay()
        layout = self.window_layout(overlap_by_half=False)
        layout["spacing"] = self.short_length
        return WindowReplay(**layout)

    @property
    def short_length(self) -> int:
        """0 if all windows are long."""
        settings = self.settings
        return min(settings.short_length or 0, settings.bptt_length or 0) * self.stores_state

    def next_batch(self) -> Trajectory:
        """Many short windows teach more for each row; a few long ones, what to remember."""
        if not (self.short_length and self.gradient_steps.item() % self.settings.long_interval):
            return super().next_batch()
        assert isinstance(self.replay, WindowReplay)
        count = self.batch_rows // self.short_length
        return self.replay.sample_windows(count, self.short_length, self.rng)

    @property
    def _actors_own(self) -> list[Tensor]:
        return [*(self.network.heads if self.settings.shared_core else self.network).parameters()]

    def actor_parameters(self) -> list[Tensor]:
        return [*super().actor_parameters(), self.log_alpha]

    def rate_fraction(self) -> float | None:
        if self.settings.learning_rate_schedule == "auto":
            return settled(self.steps, SETTLING_STEPS)
        return super().rate_fraction()

    @MethodObject
    def returns(self) -> Returns:
        """See `OffPolicy.returns`. The discount is the one that `horizon_growth` has reached."""
        returns = super().returns
        assert isinstance(returns, NStepReturns)
        return replace(returns, gamma=self.discounting.discount(self.settings))

    def update(self, rollout: Trajectory) -> None:
        self.caution.observe(rollout, self.settings)
        self.discounting.grow(rollout, self.tracker.recent, self.steps)
        self.tracker.add(discount=self.discounting.discount(self.settings))
        super().update(rollout)

    def store_only(self, rollout: Trajectory) -> None:
        self.caution.observe(rollout, self.settings)
        super().store_only(rollout)

    def learn_from(self, batch: Trajectory) -> None:
        steps = {  # the actor first: its graph holds the critic's present weights
            "actor": self.optimizer,
            "critic": self.critic_optimizer,
            "temperature": self.temperature_optimizer,
        }
        is_due = (self.gradient_steps.item() + 1) % self.settings.actor_interval == 0
        rests = self.is_warming_up or not is_due
        with frozen([*self._actors_own, self.log_alpha] if rests else []):
            losses = Losses(self.losses(batch))
            if others := losses.keys() - steps.keys():
                raise RecurlError(
                    f"No optimiser of SAC's takes the term {others.pop()!r}. Add it to the actor's "
                    "or the critic's term, or override learn_from."
                )
            for name in ["critic"] if rests else steps:
                self.optimize(losses.only(name), batch.valid, steps[name])

    def losses(self, batch: Trajectory) -> Losses:
        networks = self.network, self.critic, self.target.module
        pessimism = self.caution.pessimism(self.settings)
        model = SoftModel(*networks, self.distribution, self.log_alpha, pessimism)
        given = self.remember, self.returns, self.settings, self.tracker
        return sac_loss(model, self.features(batch), batch, *given)
