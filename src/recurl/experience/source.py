"""Where rollouts come from. Nothing that learns knows which source it has."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy

Totals = dict[str, tuple[float, int]]
"""For each key of `log_info`: the sum of its values, and the number of steps that had one."""


class Episode(NamedTuple):
    env: int
    reward: float  # the raw, undiscounted sum
    length: int
    success: bool | None
    env_return: float | None = None  # info["episode"]["r"]: the return before wrappers shaped it
    info: Totals | None = None


def summed(parts: Iterable[Totals | None]) -> Totals:
    totals: Totals = {}
    for key, (total, steps) in (item for part in parts for item in (part or {}).items()):
        before = totals.get(key, (0.0, 0))
        totals[key] = before[0] + total, before[1] + steps
    return totals


def means(totals: Totals) -> dict[str, float]:
    """Each key's mean over the steps that had it; a key that none had is left out."""
    return {key: total / steps for key, (total, steps) in totals.items() if steps}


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

    def take_info(self) -> Totals:
        """Of the steps since the last call."""
        return {}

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
