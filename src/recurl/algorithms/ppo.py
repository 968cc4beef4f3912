"""Proximal policy optimisation (Schulman et al. 2017), with memory."""

import torch
from torch import Tensor

from recurl.agents.actor_critic import ActorCritic
from recurl.agents.learner import Losses
from recurl.agents.schedules import scheduled
from recurl.experience.trajectory import Trajectory
from recurl.settings import PPOSettings


class PPO(ActorCritic):
    """Several passes over each rollout, in minibatches of whole sequences.

    With r = pi(a | history) / pi_old(a | history) and advantage A, a step's loss is

        -min(r A, clip(r, 1 - e, 1 + e) A) + value_coef (V - target)^2 - entropy_coef H(pi)
    """

    settings_class = PPOSettings
    settings: PPOSettings

    @property
    def batch_rows(self) -> int:
        return super().batch_rows // self.settings.minibatches

    def update(self, rollout: Trajectory) -> None:
        settings = self.settings
        sequences = self.sequences_with_targets(rollout)
        for batch in self.minibatches_of(sequences, settings.minibatches, settings.epochs):
            losses = self.losses(batch)
            if settings.target_kl and self.mean_kl(batch, losses) > 1.5 * settings.target_kl:
                break
            self.optimize(losses, batch.valid)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        settings = self.settings
        clip = scheduled(settings.clip_range, settings.clip_range_schedule, self.progress)
        bonus = scheduled(settings.entropy_coef, settings.entropy_coef_schedule, self.progress)
        log_prob, entropy, value = self.evaluate_actions(batch)

        # Masked before exp: a row with no action has no ratio, and might overflow.
        log_ratio = torch.where(batch.valid, log_prob - batch.extras["log_prob"], 0)
        ratio, advantage = log_ratio.exp(), batch.extras["advantage"]
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

        with torch.no_grad():
            kl, clipped = ratio - 1 - log_ratio, (ratio - 1).abs() > clip
            self.tracker.add(batch.valid, kl=kl, clip_fraction=clipped, entropy=entropy)
        terms = {
            "policy": -surrogate,
            "value": settings.value_coef * (value - batch.extras["target"]).square(),
            "entropy": -bonus * entropy,
        }
        return Losses(terms, kl=kl)
