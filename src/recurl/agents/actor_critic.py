"""The networks and targets that on-policy actor-critics share."""

import functools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from recurl.agents.base import Agent
from recurl.agents.learner import Losses
from recurl.agents.optim import Optimizer, follow_kl
from recurl.agents.unroll import Unroll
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

    def evaluate_actions(self, batch: Trajectory) -> Unroll:
        """Log-probability, entropy and value, each [T, B], recomputed through time."""
        unroll = Unroll(self.network, self.distribution, self.features(batch), batch)
        self._unread.add(unroll)
        return unroll

    def sequences_with_targets(self, rollout: Trajectory) -> Trajectory:
        """The rollout's sequences, with the further extras "log_prob", "advantage", "target".

            target = V + GAE(lambda);   advantage = (1 - w) GAE(lambda) + w GAE(1)

        A low lambda has little noise. The share w, `monte_carlo_weight`, still credits an action
        with a late reward that the critic does not foresee.
        """
        settings, valid = self.settings, rollout.valid
        value = rollout.extras["value"].squeeze(-1)
        gae_at = functools.partial(
            gae,
            self.reward_scale(rollout.reward),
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
        if settings.monte_carlo_weight and has_critic:
            advantage = advantage.lerp(gae_at(1.0), settings.monte_carlo_weight)
        self.tracker.add(explained_variance=self.ranks.explained_variance(value, target, valid))
        if settings.normalize_advantages:
            advantage = self.ranks.standardized(advantage, valid)
        log_prob, _ = self.distribution.score(rollout.extras[ACTION_PARAMETERS], rollout.action)
        targets = {"log_prob": log_prob.detach(), "advantage": advantage, "target": target}
        return self.ranks.dealt(rollout.with_extras(**rollout.extras | targets).sequences())

    def minibatches_of(
        self, sequences: Trajectory, count: int, epochs: int
    ) -> Iterator[Trajectory]:
        """Each epoch, all sequences once, in `count` random groups: this rank's part of each."""
        columns = self.settings.num_envs * self.spaces.seats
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

    def apply_settings(self, old: Settings, new: Settings, names: Collection[str]) -> None:
        super().apply_settings(old, new, names)
        if "rollout_growth" in changes.between(old, new):
            self.rollout_lengths.set_span(0)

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
