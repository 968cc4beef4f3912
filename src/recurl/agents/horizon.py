"""How far ahead SAC looks."""

from collections.abc import Iterable

from recurl.experience.source import Episode
from recurl.experience.trajectory import Trajectory
from recurl.settings import SACSettings

_LONGEST = 300
_STEPS_FOR_EACH = 600  # of training, for each step of the horizon


class Horizon:
    """With `horizon_growth`, the default discount rises as episodes terminate. It is `Stateful`.

    A short horizon learns sooner, but hides most of what a fall costs, so the policy trades its
    episode for speed. At each termination,

        horizon = max(horizon, min(steps / 600, the longest recent episode, 300))
        discount = max(gamma, 1 - 1 / horizon)
    """

    def __init__(self) -> None:
        self.length = 1

    def grow(self, rollout: Trajectory, recent: Iterable[Episode], steps: int) -> None:
        if rollout.terminated.any():
            longest = max((episode.length for episode in recent), default=0)
            self.length = max(self.length, min(steps // _STEPS_FOR_EACH, longest, _LONGEST))

    def discount(self, settings: SACSettings) -> float:
        is_chosen = settings.gamma != SACSettings.gamma  # as in an edited copy of a run's config
        if is_chosen or not settings.horizon_growth:
            return settings.gamma
        return max(settings.gamma, 1 - 1 / self.length)

    def state_dict(self) -> dict[str, int]:
        return {"length": self.length}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self.length = max(1, int(saved["length"]))
