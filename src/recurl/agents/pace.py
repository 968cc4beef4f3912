"""Keeps a solved task solved, by telling advantages that are signal from those that are noise.

Once the critic foresees every reward, what is left of the advantages is its own error. Dividing by
their deviation blows that up to full size, and Adam and Muon take full steps on any gradient. The
policy then walks at random until it fails.
"""

from typing import Any

from recurl.agents.ranks import Ranks
from recurl.agents.schedules import settled
from recurl.experience.trajectory import Trajectory
from recurl.ops.means import Spread

_SMOOTHING = 0.2  # so that one failed episode does not bring back the full rate
_SETTLING_STEPS = 200_000


class Pace:
    """With d the advantages' deviation and f the floor: scale = max(d, f); signal = (d / scale)^2.

    Both are in units of the normalised return. A small reward on top of a large steady one has
    small advantages that are real. So f is at most 0.3 of the rewards' deviation if they vary, and
    of a step's cost if a steady one is ended by reaching a goal.
    """

    def __init__(self) -> None:
        self.scale = 1.0  # of the latest advantages
        self.signal = 1.0  # averaged over the last few rollouts
        self.uncounted_steps = 0.0  # in which the rate did not decay

    def measure(
        self, rollout: Trajectory, advantages: Spread, rewards: Spread, floor: float, ranks: Ranks
    ) -> float:
        """Takes in its advantages and normalised rewards on all ranks; returns d / scale."""
        deviation = advantages.deviation
        if rewards.varies:
            floor = min(floor, 0.3 * rewards.deviation)
        elif rewards.mean < 0 and ranks.count(rollout.terminated):
            floor = min(floor, 0.3 * -rewards.mean)
        self.scale = max(deviation, floor) or 1.0
        share = deviation / self.scale if floor else 1.0
        self.signal += _SMOOTHING * (share**2 - self.signal)
        return share

    def rate(self, steps: int) -> float:
        """The share of the learning rate on the "auto" schedule, after so many `steps`."""
        return self.signal * settled(max(0, steps - self.uncounted_steps), _SETTLING_STEPS)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "signal": self.signal, "uncounted_steps": self.uncounted_steps}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scale, self.signal = float(saved["scale"]), float(saved["signal"])
        self.uncounted_steps = float(saved["uncounted_steps"])
