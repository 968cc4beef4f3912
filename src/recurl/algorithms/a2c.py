"""Advantage actor-critic (Mnih et al. 2016), synchronous, with memory."""

from recurl.agents.actor_critic import ActorCritic
from recurl.agents.learner import Losses
from recurl.experience.trajectory import Trajectory
from recurl.settings import A2CSettings


class A2C(ActorCritic):
    """One gradient step on each rollout.

    With advantage A, a step's loss is

        -A log pi(a | history) + value_coef (V - target)^2 - entropy_coef H(pi)
    """

    settings_class = A2CSettings
    settings: A2CSettings

    def update(self, rollout: Trajectory) -> None:
        (batch,) = self.minibatches_of(self.sequences_with_targets(rollout), 1, 1)
        self.optimize(self.losses(batch), batch.valid)

    def losses(self, batch: Trajectory) -> Losses:
        log_prob, entropy, value = unroll = self.evaluate_actions(batch)
        self.tracker.add(batch.valid, entropy=entropy)
        terms = {
            "policy": -batch.extras["advantage"] * log_prob,
            "value": self.value_weight * (value - batch.extras["target"]).square(),
            "entropy": -self.entropy_weight * entropy,
        }
        return Losses(terms, unroll=unroll)
