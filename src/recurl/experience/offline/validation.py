"""How well a policy agrees with episodes that are held out of its data."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.envs.spaces import Spaces
from recurl.experience.offline.dataset import Dataset
from recurl.policy.policy import Policy

_FEW_STEPS = 2048  # so many cost less than an update


def agreement(chosen: Tensor, logged: Tensor, spaces: Spaces) -> dict[str, Tensor]:
    """Of actions [T, B, K], each [T, B]: whether all choices match, and how far floats are apart.

    That distance is a mean over the entries, with their bounds at -1 and 1.
    """
    miss, count = (chosen - logged).abs(), len(spaces.start)
    figures = {"accuracy": (miss[..., :count] == 0).all(-1)} if count else {}
    if spaces.is_unit_box:
        miss = (chosen.clamp(-1, 1) - logged).abs()
    return figures | ({"action_error": miss[..., count:].mean(-1)} if spaces.floats else {})


class Validation:
    """`figures` are the latest means of -log pi(a | history) and of `agreement`."""

    checkpoint_only = True

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self._steps = 0

    def hold_out(self, data: Dataset, episodes: ndarray) -> None:
        self._data, self._steps = data, int(data.lengths[episodes].sum())
        self._episodes = episodes[np.argsort(data.lengths[episodes])]  # for little padding

    def is_due(self, before: int, steps: int) -> bool:
        """Whether to measure at `steps`: each time as many were learned from as are held out."""
        if not self._steps:
            return False
        is_round = steps // self._steps > before // self._steps
        return is_round or not self.figures or self._steps <= _FEW_STEPS

    @torch.no_grad()
    def measure(self, policy: Policy, size: int, length: int) -> None:
        """Reads every episode from its start: `size` at once, and `length` steps at a time."""
        data, totals = self._data, dict[str, float]()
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
                logged = torch.from_numpy(data.action[rows]).to(policy.network.device)
                figures = {"loss": -policy.distribution.score(outputs["action"], logged)[0]}
                chosen = policy.distribution.mode(outputs["action"])
                for name, x in (figures | agreement(chosen, logged, policy.spaces)).items():
                    total = float(x.numpy(force=True)[time < lengths].sum())
                    totals[name] = totals.get(name, 0.0) + total
        self.figures = {f"validation_{k}": total / self._steps for k, total in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.figures)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.figures = {name: float(value) for name, value in saved.items()}
