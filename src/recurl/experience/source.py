"""Where rollouts come from. Nothing that learns knows which source it has."""

from typing import Any, NamedTuple

from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy


class Episode(NamedTuple):
    env: int
    reward: float  # the raw, undiscounted sum
    length: int
    success: bool | None


class Source:
    """Gives rollouts for a policy. They may differ in length, and are the caller's to keep."""

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        """About `length` steps in every column, with the state stored every `stride` rows."""
        raise NotImplementedError

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        """Whole episodes only, of `at_most` steps each, until every column has `at_least` steps."""
        raise RecurlError(f"{type(self).__name__} cannot give whole episodes.")

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        raise NotImplementedError

    def restart(self) -> None:
        """The next rollout begins new episodes."""
        raise NotImplementedError

    def expect_checkpoints(self) -> None:
        """From now on, notes whatever `state_dict` needs."""

    def state_dict(self) -> dict[str, Any] | None:
        """Where it stands; None if it could not be brought back there."""
        raise NotImplementedError

    def load_state_dict(self, saved: dict[str, Any] | None, policy: Policy) -> bool:
        """Goes back to where it stood, for this `policy`. If false, new episodes will begin."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError
