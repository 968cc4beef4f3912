"""Behaviour cloning, from logged episodes or from a teacher (Ross et al. 2011), with memory."""

import torch
from torch import Tensor

from recurl.agents.imitation import Imitator
from recurl.experience.offline.validation import agreement
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import policy_distribution
from recurl.settings import BCSettings


class BC(Imitator):
    """Maximum likelihood of the actions in `data`, or of a `teacher`'s while the student acts.

    With the demonstrated action a*, a step's loss is

        -log pi(a* | history)
    """

    settings_class = BCSettings
    settings: BCSettings

    def build(self) -> None:
        distribution = policy_distribution(self.spaces, self.settings.initial_std)
        self.distribution = distribution.to(self.device)
        self.network = self.make_network(action=self.distribution.size)
        self.optimizer = self.make_optimizer(self.network.parameters())
        self.add_std_to_optimizer()

    def update(self, rollout: Trajectory) -> None:
        settings, sequences = self.settings, rollout.sequences()
        for batch in sequences.minibatches(settings.minibatches, settings.passes, self.rng):
            self.optimize(self.losses(batch), batch.valid)
            self.limit_std()

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        parameters, label = self.unroll(self.network, batch)["action"], batch.extras["label"]
        log_prob, entropy = self.distribution.score(parameters, label)
        with torch.no_grad():
            figures = agreement(self.distribution.mode(parameters), label, self.spaces)
            self.tracker.add(batch.valid, **figures, entropy=entropy)
        return {"policy": -log_prob}
