"""The networks and targets that on-policy actor-critics share."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from recurl.agents.base import Agent
from recurl.agents.credit import Credit, memory_of
from recurl.agents.exploration import BonusFade, NoveltyBonus, density_in
from recurl.agents.learner import Losses
from recurl.agents.metrics import Metrics
from recurl.agents.optim import Optimizer, follow_kl
from recurl.agents.pace import Pace
from recurl.agents.self_play import Magnet
from recurl.agents.unroll import Unroll
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.source import Source
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.networks.distributions import policy_distribution
from recurl.networks.network import SideBySide
from recurl.returns import gae
from recurl.settings import ActorCriticSettings, PPOSettings, Settings, changes


class ActorCritic(Agent):
    """An "action" head and a "value" head, on one core or on one each."""

    settings_class = ActorCriticSettings
    settings: ActorCriticSettings

    def __init__(self, env: EnvLike | Spaces, *stray: object, **settings: Any) -> None:
        super().__init__(env, *stray, **settings)
        self.novelty_bonus, self.bonus_fade = NoveltyBonus(self.settings.gamma), BonusFade()
        self.credit, self.pace, self.magnet = Credit(), Pace(), Magnet()

    def build(self) -> None:
        distribution = policy_distribution(self.spaces, self.settings.initial_std)
        self.distribution = distribution.to(self.device)
        if self.settings.shared_core:
            self.network = self.make_network(action=distribution.size, value=1)
        else:
            actor, critic = self.make_network(action=distribution.size), self.make_network(value=1)
            self.network = SideBySide({"actor": actor, "critic": critic})
        self.optimizer = self.make_optimizer(self.parameters(), eps="adam_epsilon")

    def collect(self, collector: Source) -> Trajectory:
        return collector.collect(
            self.policy(), self.rollout_lengths.steps(self.settings), self.stride
        )

    @property
    def stride(self) -> int | None:
        return self.rollout_lengths.stride(self.settings)

    @property
    def value_weight(self) -> float:
        """`value_coef`; with `scale_value_loss`, divided as the advantages were.

        Small advantages are scaled up, and the critic's errors are as small. Left so, the critic
        would have no say in the layers that it shares with the actor.
        """
        settings = self.settings
        is_scaled = settings.scale_value_loss and settings.normalize_advantages
        return settings.value_coef / (self.pace.scale if is_scaled else 1.0)

    @property
    def entropy_weight(self) -> float:
        """`entropy_coef`, or up to `myopic_entropy_coef` while only immediate rewards count."""
        settings = self.settings
        more = max(0.0, settings.myopic_entropy_coef - settings.entropy_coef)
        return settings.entropy_coef + more * self.credit.myopia

    def evaluate_actions(self, batch: Trajectory) -> Unroll:
        """Log-probability, entropy and value, each [T, B], recomputed through time."""
        unroll = Unroll(self.network, self.distribution, self.features(batch), batch)
        self._unread.keep(unroll)
        return unroll

    def sequences_with_targets(self, rollout: Trajectory) -> Trajectory:
        """The rollout's sequences, with the further extras "log_prob", "advantage", "target".

            target = V + GAE(lambda);   advantage = (1 - w) GAE(lambda) + w GAE(1)

        A low lambda has little noise. The share w, `monte_carlo_weight`, still credits an action
        with a late reward that the critic does not foresee; with `adaptive_credit`, `Credit` moves
        these weights. With `bootstrap_steps`, the target's lambda comes down from 1. The normalised
        rewards get the rollout's extra "exploration_bonus", if it has one. In self-play the
        advantage then loses self_play_kl log(pi / magnet), whose policy gradient is that of the KL
        from the magnet.
        """
        settings, valid = self.settings, rollout.valid
        value = rollout.extras["value"].squeeze(-1)
        reward = self.reward_scale(rollout.reward)
        gae_at = functools.partial(
            gae,
            reward + rollout.extras.get("exploration_bonus", 0),
            value,
            value.roll(-1, 0),  # the next row; the last is never valid
            rollout.terminated,
            rollout.truncated,
            settings.gamma,
            valid=valid,
        )
        has_critic = not self.is_warming_up  # a new one is no guide
        advantage = gae_at(settings.gae_lambda if has_critic else 1.0)
        target = advantage + value
        if settings.bootstrap_steps and has_critic:  # a new one would pass on its own errors
            doubt = 1 / (1 + self.steps / settings.bootstrap_steps)
            target = value + gae_at(settings.gae_lambda + doubt * (1 - settings.gae_lambda))
        if settings.monte_carlo_weight and has_critic:
            advantage = advantage.lerp(gae_at(1.0), settings.monte_carlo_weight)
        error, targets, advantages, rewards = self.ranks.moments(
            [target - value, target, advantage, reward], valid
        )
        explained = 1 - (error.deviation / targets.deviation) ** 2 if targets.deviation else 0.0
        self.tracker.add(explained_variance=explained)
        share = self.pace.measure(
            rollout, advantages, rewards, settings.advantage_floor, self.ranks
        )
        if settings.adaptive_credit and has_critic:  # the pace stays that of the critic's errors
            advantage = self._credited(rollout, reward, gae_at)
            (advantages,) = self.ranks.moments([advantage], valid)
        if settings.normalize_advantages and advantages.count > 1:
            scale = share / (max(advantages.deviation, 1e-8) + 1e-8)
            advantage = torch.where(valid, (advantage - advantages.mean) * scale, 0)
        elif settings.normalize_advantages:
            advantage = share * advantage
        log_prob, _ = self.distribution.score(rollout.extras[ACTION_PARAMETERS], rollout.action)
        if settings.self_play_kl:
            with torch.no_grad():
                magnet = self.magnet.follow(self.network, settings.self_play_rate)
                outputs = self.unroll(magnet, rollout)["action"]
                log_ratio = log_prob - self.distribution.score(outputs, rollout.action)[0]
            advantage = advantage - settings.self_play_kl * torch.where(valid, log_ratio, 0)
        extras = {"log_prob": log_prob.detach(), "advantage": advantage, "target": target}
        return self.ranks.shard(rollout.with_extras(**rollout.extras | extras).sequences())

    def minibatches_of(
        self, sequences: Trajectory, count: int, epochs: int
    ) -> Iterator[Trajectory]:
        """Each epoch, all sequences once, in `count` random groups: this rank's part of each."""
        columns = self.settings.num_envs * self.spaces.num_agents
        count = self.rollout_lengths.minibatches(count, columns, self.settings)
        return sequences.minibatches(count, epochs, self.rng)

    def mean_kl(self, batch: Trajectory, losses: Mapping[str, Tensor]) -> float:
        """The policy's KL from the one that acted: the extra "kl" of `losses`, or computed anew."""
        if (kl := Losses(losses).extras.get("kl")) is None:
            with torch.no_grad():
                log_ratio = self.evaluate_actions(batch)[0] - batch.extras["log_prob"]
            kl = log_ratio.expm1() - log_ratio
        return self.ranks.mean(kl, batch.valid)

    def optimize(
        self,
        losses: Mapping[str, Tensor],
        valid: Tensor,
        optimizer: Optimizer | None = None,
    ) -> None:
        """The "adaptive" schedule reads the extra "kl" of `losses`."""
        settings, optimizer = self.settings, optimizer or self.optimizer
        if isinstance(settings, PPOSettings) and settings.learning_rate_schedule == "adaptive":
            if (kl := Losses(losses).extras.get("kl")) is None:
                raise RecurlError(
                    "The adaptive schedule follows the KL, so losses must return it: "
                    "Losses(terms, kl=kl), or super().losses(batch) | your terms."
                )
            # Until the actor has moved, its KL of 0 says nothing about the rate.
            if self.optimizers.steps_in_update and not self.is_warming_up:
                follow_kl(optimizer, self.ranks.mean(kl, valid), settings.desired_kl)
            self.tracker.add(learning_rate=optimizer.param_groups[0]["lr"])
        super().optimize(losses, valid, optimizer)

    def train_step(self, rollout: Trajectory, holds_weights: bool = False) -> Metrics:
        if weight := self.settings.exploration_bonus:
            weight *= self.bonus_fade.advance(rollout, self.spaces, self.ranks)
            self.tracker.add(exploration_bonus=weight)
        if weight:
            bonus = weight * self.novelty_bonus(rollout, self.preprocessor, self.ranks)
            rollout = rollout.with_extras(**rollout.extras, exploration_bonus=bonus)
        else:
            self.novelty_bonus.forget()
        before, self.credit.is_due = self.steps, True
        metrics = super().train_step(rollout, holds_weights)
        self.pace.uncounted_steps += self.credit.myopia * (self.steps - before)
        return metrics

    def forget_episodes(self) -> None:
        super().forget_episodes()
        self.credit = Credit()
        self.novelty_bonus.forget()

    def rate_fraction(self) -> float | None:
        if self.settings.learning_rate_schedule == "auto":
            return self.pace.rate(self.steps)
        return super().rate_fraction()

    def apply_settings(self, old: Settings, new: Settings, names: Collection[str]) -> None:
        super().apply_settings(old, new, names)
        self.novelty_bonus.scale.gamma = new.gamma
        if isinstance(new, ActorCriticSettings) and not new.adaptive_credit:
            self.credit = Credit()
        if "rollout_growth" in changes.between(old, new):
            self.rollout_lengths.set_span(0)

    def _credited(
        self, rollout: Trajectory, reward: Tensor, gae_at: Callable[[float], Tensor]
    ) -> Tensor:
        settings, credit, valid = self.settings, self.credit, rollout.valid
        own = density_in(rollout, valid, self.spaces)
        density = self.ranks.mean(torch.full_like(reward, own), valid)
        memory = memory_of(self.network, rollout, self.features)
        parameters = rollout.extras[ACTION_PARAMETERS].detach().requires_grad_()
        with torch.enable_grad():
            log_prob, _ = self.distribution.score(parameters, rollout.action)
            (score,) = torch.autograd.grad(log_prob.sum(), parameters)
        reach = settings.gae_lambda, settings.monte_carlo_weight
        advantage = credit(reward, density, gae_at, *reach, memory, score, valid, self.ranks)
        self.tracker.add(myopia=credit.myopia, late_credit=(1 - credit.myopia) * credit.weights[0])
        return advantage

    def _after_rollout(self, rollout: Trajectory) -> None:
        settings, lengths = self.settings, self.rollout_lengths
        if settings.rollout_growth != "none" and settings.core != "none":
            lengths.grow(rollout, self.tracker.recent, settings, self.ranks)
            self.tracker.add(sequence_length=lengths.span or settings.gradient_reach)
        super()._after_rollout(rollout)

    def _make_source(self) -> Source:
        collector = self.envs.open_for_training(self.rng)
        collector.envs = collector.envs.for_training(on_device=True)
        return collector
