"""REINFORCE (Williams 1992), with memory."""

from torch import Tensor

from recurl.agents.base import Agent
from recurl.experience.source import Source
from recurl.experience.trajectory import Trajectory
from recurl.losses import masked_normalize
from recurl.networks.distributions import policy_distribution
from recurl.returns import discounted_returns
from recurl.settings import REINFORCESettings


class REINFORCE(Agent):
    """One gradient step on whole episodes, recomputed in a batched pass; nothing is bootstrapped.

    With return G, baseline V, and A = G - V standardised over the batch, a step's loss is

        -A log pi(a | history) + value_coef (V - G)^2 - entropy_coef H(pi)
    """

    settings_class = REINFORCESettings
    settings: REINFORCESettings

    def build(self) -> None:
        settings = self.settings
        self.distribution = policy_distribution(self.spaces, settings.initial_std).to(self.device)
        baseline = {"value": 1} if settings.baseline else {}
        self.network = self.make_network(action=self.distribution.size, **baseline)
        self.optimizer = self.make_optimizer(self.parameters(), eps=1e-8)

    @property
    def stride(self) -> int | None:
        return self.settings.bptt_length

    def collect(self, collector: Source) -> Trajectory:
        at_least, at_most = self.settings.rollout_length, self.settings.max_episode_length
        return collector.collect_episodes(self.policy(), at_least, at_most, self.stride)

    def update(self, rollout: Trajectory) -> None:
        reward, gamma = self.reward_scale(rollout.reward), self.settings.gamma
        target = advantage = discounted_returns(
            reward, rollout.terminated, rollout.truncated, gamma
        )
        if self.settings.baseline:
            advantage = target - rollout.extras["value"].squeeze(-1)
        if rollout.valid.sum() > 1:
            advantage = masked_normalize(advantage, rollout.valid)
        extras = rollout.extras | {"advantage": advantage, "target": target}
        sequences = rollout.with_extras(**extras).sequences()
        self.optimize_in_parts(sequences, self.settings.pass_rows)

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        outputs = self.unroll(self.network, batch)
        log_prob, entropy = self.distribution.score(outputs["action"], batch.action)
        self.tracker.add(batch.valid, entropy=entropy)
        losses = {
            "policy": -batch.extras["advantage"] * log_prob,
            "entropy": -self.settings.entropy_coef * entropy,
        }
        if self.settings.baseline:
            error = outputs["value"].squeeze(-1) - batch.extras["target"]
            losses["value"] = self.settings.value_coef * error.square()
        return losses
