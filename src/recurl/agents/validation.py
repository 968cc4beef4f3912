"""The loss on episodes that are held out of the data."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.experience.demonstrations import Demonstrations

_FEW_STEPS = 2048  # so many cost less than an update


class Validation:
    def __init__(self, data: Demonstrations, episodes: ndarray) -> None:
        self._data, self._steps = data, int(data.lengths[episodes].sum())
        self._episodes = episodes[np.argsort(data.lengths[episodes])]  # for little padding

    def is_due(self, before: int, steps: int) -> bool:
        """Whether to measure at `steps`: each time as many were learned from as are held out."""
        is_round = steps // self._steps > before // self._steps
        return is_round or not before or self._steps <= _FEW_STEPS

    @torch.no_grad()
    def loss(self, agent: Any) -> float:
        """The mean of -log pi(a | history), with every episode read from its start."""
        data, policy, total = self._data, agent.policy(), 0.0
        size, length = agent.settings.batch_size, agent.settings.rollout_length
        for episodes in np.array_split(self._episodes, -(-len(self._episodes) // size)):
            lengths, state = data.lengths[episodes], policy.initial_state(len(episodes))
            for start in range(0, lengths.max(), length):
                time = np.arange(start, min(start + length, lengths.max()))[:, None]
                rows = data.starts[episodes] + np.minimum(time, lengths)
                inputs = data.inputs(rows.ravel(), policy.history)
                features, first = policy.features(
                    {name: torch.from_numpy(array) for name, array in inputs.items()},
                    torch.from_numpy(rows == data.starts[episodes]).flatten(),
                )
                outputs, state = policy.network(features, state, first.view(rows.shape))
                action = torch.from_numpy(data.action[rows]).to(agent.device)
                log_prob, _ = policy.distribution.score(outputs["action"], action)
                total -= float(log_prob.numpy(force=True)[time < lengths].sum())
        return total / self._steps
