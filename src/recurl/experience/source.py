"""Where rollouts come from. Nothing that learns knows which source it has."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from recurl.envs.vector.base import Totals
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore


class Episode(NamedTuple):
    env: int
    reward: float  # the raw, undiscounted sum
    length: int
    success: bool | None
    env_return: float | None = None  # info["episode"]["r"]: the return before wrappers shaped it
    info: Totals | None = None
    agent_returns: dict[str, float] | None = None  # where agents take turns: those of the learner


def agent_means(episodes: Iterable[Episode]) -> dict[str, float]:
    """Each agent's mean return, over the episodes in which the learner played it."""
    each = ({name: (x, 1) for name, x in (e.agent_returns or {}).items()} for e in episodes)
    return dict(sorted(means(summed(each)).items()))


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
    """Gives rollouts for a policy. They may differ in length, and are the caller's to keep.

    It is `Stateful`. A subclass must write `collect`; the rest has defaults.
    """

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        """About `length` steps in every column, with the state stored every `stride` rows."""
        raise NotImplementedError

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        """Whole episodes only, of `at_most` steps each, until every column has `at_least` steps."""
        raise RecurlError(f"{type(self).__name__} cannot give whole episodes.")

    def backend(self, policy: Policy) -> str:
        """How `collect` runs with this policy: "compiled", or "Python" and why."""
        return "Python"

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        return []

    def take_info(self) -> Totals:
        """Of the steps since the last call."""
        return {}

    def restart(self) -> None:
        """The next rollout begins new episodes."""

    def expect_checkpoints(self) -> None:
        """From now on, notes whatever `state_dict` needs."""

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        raise CannotRestore("their source keeps no state")

    def close(self) -> None:
        pass


class SourceWrapper(Source):
    """Passes all on to `source`. A subclass changes the rollouts in `around`."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def around(self, policy: Policy, collect: Callable[[], Trajectory]) -> Trajectory:
        return collect()

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        return self.around(policy, lambda: self.source.collect(policy, length, stride))

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        arguments = policy, at_least, at_most, stride
        return self.around(policy, lambda: self.source.collect_episodes(*arguments))

    def backend(self, policy: Policy) -> str:
        return self.source.backend(policy)

    def take_episodes(self) -> list[Episode]:
        return self.source.take_episodes()

    def take_info(self) -> Totals:
        return self.source.take_info()

    def restart(self) -> None:
        self.source.restart()

    def expect_checkpoints(self) -> None:
        self.source.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        return self.source.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.source.load_state_dict(saved)

    def close(self) -> None:
        self.source.close()
