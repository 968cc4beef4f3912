"""The networks and targets that on-policy actor-critics share."""

import functools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from recurl.agents.base import Agent
from recurl.agents.growth import Span, next_span
from recurl.agents.learner import Losses
from recurl.agents.optim import Optimizer, follow_kl
from recurl.agents.unroll import Unroll
from recurl.errors import RecurlError
from recurl.experience.source import Source
from recurl.experience.tensor_collector import on_device
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.networks.distributions import policy_distribution
from recurl.networks.network import SideBySide
from recurl.returns import gae
from recurl.settings import ActorCriticSettings, PPOSettings, Settings, changes


class ActorCritic(Agent):
    """An "action" head and a "value" head, on one core or on one each."""

    settings_class = ActorCriticSettings
    settings: ActorCriticSettings

    # What `rollout_growth` has made of the lengths; see `growth.Span`.
    _span: int | None = None
    _lead_in: int | None = None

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
        return collector.collect(self.policy(), self._rollout_length, self.stride)

    @property
    def stride(self) -> int | None:
        length = self._grown.length or self.settings.bptt_length
        return length if length and length < self._rollout_length else None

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
        return sequences.minibatches(self._groups_for(count), epochs, self.rng)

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
            self._span = self._lead_in = None

    @property
    def _grown(self) -> Span:
        """A checkpoint brings the lengths back also where `resume` has turned the growth off."""
        if self.settings.rollout_growth == "none":
            return Span(0)
        return Span(self._span or 0, self._lead_in or 0)

    @property
    def _rollout_length(self) -> int:
        span, lead_in = self._grown
        return lead_in or span * self.settings.sequences_per_env or self.settings.rollout_length

    def _groups_for(self, count: int) -> int:
        """Longer sequences make more minibatches, so that a step is learned from as often."""
        settings, span = self.settings, self._grown.length
        if count == 1 or not span:
            return count
        pairs = settings.num_envs * self.spaces.seats * settings.sequences_per_env // 2
        return max(count, min(pairs, round(count * span / settings.gradient_reach)))

    def _after_rollout(self, rollout: Trajectory) -> None:
        settings, recent = self.settings, self.tracker.recent
        if settings.rollout_growth != "none" and settings.core != "none":
            span = next_span(self._grown.length, rollout, self._rollout_length, recent, settings)
            self._span, self._lead_in = self.ranks.largest(*span)
            self.tracker.add(sequence_length=self._span or settings.gradient_reach)
        reach = self._grown.length or settings.gradient_reach
        self._late_rewards.look(rollout, recent, settings, reach)

    def _make_source(self) -> Source:
        return on_device(super()._make_source(), self.settings.log_info)
