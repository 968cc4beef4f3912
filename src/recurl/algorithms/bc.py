"""Behaviour cloning, from logged episodes or from a teacher (Ross et al. 2011), with memory."""

import math

import torch
from torch import Tensor

from recurl.agents.imitation import Imitator
from recurl.agents.optim import Adam
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import policy_distribution
from recurl.settings import BCSettings

STD_RATE = 10  # times the learning rate: log std has far to go, and no layers to help it


class BC(Imitator):
    """Maximum likelihood of the actions in `data`, or of a `teacher`'s while the student acts.

    With the demonstrated action a*, a step's loss is

        -log pi(a* | history)
    """

    settings_class = BCSettings
    settings: BCSettings

    def build(self) -> None:
        settings, rate = self.settings, self.settings.learning_rate
        self.distribution = policy_distribution(self.spaces, settings.initial_std).to(self.device)
        self.network = self.make_network(action=self.distribution.size)
        self.optimizer = Adam(self.network.parameters(), rate)
        if log_std := list(self.distribution.parameters()):
            self.optimizer.add_param_group({"params": log_std, "lr": STD_RATE * rate})

    def update(self, rollout: Trajectory) -> None:
        settings, sequences = self.settings, rollout.sequences()
        for batch in sequences.minibatches(settings.minibatches, settings.passes, self.rng):
            self.optimize(self.losses(batch), batch.valid)
            with torch.no_grad():  # or a deterministic teacher would drive it to 0
                for log_std in self.distribution.parameters():
                    log_std.clamp_(min=math.log(settings.min_std))

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        parameters, label = self.unroll(self.network, batch)["action"], batch.extras["label"]
        log_prob, entropy = self.distribution.score(parameters, label)

        with torch.no_grad():
            miss = (self.distribution.mode(parameters) - label).abs()
            chosen = len(self.spaces.start)
            figures = {"accuracy": (miss[..., :chosen] == 0).all(-1)} if chosen else {}
            figures |= {"action_error": miss[..., chosen:].mean(-1)} if self.spaces.floats else {}
            self.tracker.add(batch.valid, **figures, entropy=entropy)
        return {"policy": -log_prob}
