"""Proximal policy optimisation (Schulman et al. 2017), with memory."""

from recurl.agents.actor_critic import ActorCritic
from recurl.agents.learner import Losses
from recurl.agents.schedules import scheduled
from recurl.agents.self_play import kl_from_actor
from recurl.experience.trajectory import Trajectory
from recurl.objectives.ppo import ppo_loss
from recurl.settings import PPOSettings


class PPO(ActorCritic):
    """Several passes over each rollout, in minibatches of whole sequences.

    With r = pi(a | history) / pi_old(a | history) and advantage A, a step's loss is

        -min(r A, clip(r, 1 - e, 1 + e) A) + value_coef (V - target)^2 - entropy_coef H(pi)

    Add to it with `|`. To change it, paste the dozen lines of `definition` in objectives/ppo.py.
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

    def losses(self, batch: Trajectory) -> Losses:
        settings = self.settings
        clip = scheduled(settings.clip_range, settings.clip_range_schedule, self.progress)
        bonus = scheduled(self.entropy_weight, settings.entropy_coef_schedule, self.progress)
        scores = self.evaluate_actions(batch)
        losses = ppo_loss(scores, batch, clip, self.value_weight, bonus, self.tracker)
        if settings.self_play_kl:
            losses["self_play"] = settings.self_play_kl * kl_from_actor(scores[0], batch)
        return losses
