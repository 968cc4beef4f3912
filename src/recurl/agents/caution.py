"""When SAC goes by the lower of its twin critics, and when by their mean."""

from recurl.experience.trajectory import Trajectory
from recurl.settings import SACSettings


class Caution:
    """Resolves `pessimism="auto"`. It is `Stateful`.

    The lower twin pays where a mistake can end the episode, and where values may run away: on
    logged actions, or without a layer norm. Once called for it stays, as a good policy seldom
    shows the danger again.
    """

    def __init__(self) -> None:
        self.is_called_for = False

    def observe(self, rollout: Trajectory, settings: SACSettings) -> None:
        self.is_called_for |= _may_run_away(settings) or bool(rollout.terminated.any())

    def pessimism(self, settings: SACSettings) -> float:
        is_due = self.is_called_for or _may_run_away(settings)
        return float(is_due if settings.pessimism == "auto" else settings.pessimism)

    def state_dict(self) -> dict[str, bool]:
        return {"is_called_for": self.is_called_for}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.is_called_for = bool(saved["is_called_for"])


def _may_run_away(settings: SACSettings) -> bool:
    return bool(settings.data) or not settings.critic_layer_norm
