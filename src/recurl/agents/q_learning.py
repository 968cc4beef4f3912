"""What the algorithms that learn action values share."""

import math
from typing import ClassVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.agents.methods import MethodObject
from recurl.agents.off_policy import OffPolicy
from recurl.agents.replayed import NStepReturns, Returns
from recurl.errors import RecurlError
from recurl.experience.replay import WindowReplay
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import EpsilonGreedy, JointEpsilonGreedy
from recurl.networks.network import Network
from recurl.policy.policy import Choose, Sampler
from recurl.settings import QLearningSettings

_TRACES_IN_A_WINDOW = 5  # a grown window is so many times as long as its trace, 1 / (1 - lambda)


class QLearning(OffPolicy):
    """The "action" head gives a value for each action, and acting is epsilon-greedy.

    An action of several entries (MultiDiscrete, MultiBinary) has a value for each combination.
    With more than `joint_actions` of those, it is worth the mean of a value for each entry.
    """

    settings_class: ClassVar[type[QLearningSettings]] = QLearningSettings
    settings: QLearningSettings
    network: Network
    distribution: EpsilonGreedy

    def build(self) -> None:
        if self.spaces.choices is None or self.spaces.floats:
            raise RecurlError(
                f"{type(self).__name__} needs discrete actions, not {self.spaces.action}. "
                f"Use {'SAC, ' * self.spaces.is_unit_box}PPO, A2C or REINFORCE."
            )
        counts, epsilon = self.spaces.choices.tolist(), self.settings.test_epsilon
        if len(counts) > 1 and math.prod(counts) <= self.settings.joint_actions:
            self.distribution = joint = JointEpsilonGreedy(counts, epsilon)
            self.preprocessor.mask_columns = joint.columns
        else:
            self.distribution = EpsilonGreedy(counts, epsilon)
        self.network = self.make_network(action=self.distribution.size)

    @property
    def stores_state(self) -> bool:
        return self.settings.stored_state and self.settings.bptt_length is not None

    @property
    def epsilon(self) -> float | ndarray:
        """The chance of a random action in training: one number, or one for each env."""
        raise NotImplementedError

    @MethodObject
    def explore(self) -> Choose:
        return Sampler(self.distribution, self.rng, self.epsilon)

    def update(self, rollout: Trajectory) -> None:
        self.tracker.add(epsilon=float(np.mean(self.epsilon)))
        super().update(rollout)
        if (settings := self.settings).window_growth and settings.bptt_length:
            reach = self.grown_length or settings.bptt_length
            self.tracker.add(sequence_length=reach)
            self.rollout_lengths.warn_of_late_rewards(rollout, self.tracker.recent, settings, reach)

    def _after_rollout(self, rollout: Trajectory) -> None:
        if not self.settings.window_growth:  # or the reach is known only once the replay has it
            super()._after_rollout(rollout)

    @property
    def grown_length(self) -> int:
        """The length that `window_growth` gives the windows now; 0 if they keep `bptt_length`."""
        if not (self.settings.window_growth and isinstance(self.replay, WindowReplay)):
            return 0
        length = self.replay.spanning_length
        return length if length > self.replay.length else 0

    def next_batch(self) -> Trajectory:
        if not (length := self.grown_length):
            return super().next_batch()
        assert isinstance(self.replay, WindowReplay)
        return self.replay.sample_windows(math.ceil(self.batch_rows / length), length, self.rng)

    @MethodObject
    def returns(self) -> Returns:
        """See `OffPolicy.returns`. A trace grows with the windows, to take the reward back too."""
        settings = self.settings
        steps, trace = settings.n_step, settings.trace_lambda
        if trace is not None and (length := self.grown_length):
            steps, trace = length, max(trace, 1 - _TRACES_IN_A_WINDOW / length)
        return NStepReturns(self.reward_scale, settings.gamma, steps, trace)

    def taken(self, q: Tensor, batch: Trajectory) -> Tensor:
        """The value [T, B] of each action taken; 0 where none was, as that one may be masked."""
        value = torch.where(batch.valid, self.distribution.value(q, batch.action), 0)
        self.tracker.add(batch.valid, q=value)
        return value

    @torch.no_grad()
    def best(self, q: Tensor, target_q: Tensor) -> Tensor:
        """The target's value [T, B] of the best allowed action; with `double_q`, best by `q`."""
        choice = self.distribution.mode(q if self.settings.double_q else target_q)
        return self.distribution.value(target_q, choice)
