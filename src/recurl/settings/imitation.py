"""Settings of learning from logged episodes and from teachers."""

from dataclasses import dataclass
from typing import Any

from recurl.settings.common import Settings
from recurl.settings.fields import setting
from recurl.settings.roles import ActorSettings

COLUMNS = ("episode", "time", "observations", "actions", "reward", "action_space", "ends")
"""The settings that are `read_table`'s keywords, for `data` that names a file."""


def _of_table(help: str, default: str | None = None) -> Any:
    return setting(default, f"if data is a table, {help}", fixed="agent")


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    data: str | None = setting(
        None,
        "a CSV or Parquet file, or a Minari data set; from Python, also a table or episodes",
        refers=True,
        fixed="agent",
    )
    episode: str | None = _of_table("the column that tells episodes apart")
    time: str | None = _of_table("the column that orders an episode's rows")
    observations: tuple[str, ...] | None = _of_table("the columns that were observed")
    actions: tuple[str, ...] | None = _of_table("the columns of the action")
    reward: str | None = _of_table("the column of the reward")
    action_space: str | None = _of_table("each action's range, as 0:1,-5:5, or choices, as 3,2")
    ends: str = _of_table("truncated, terminated, or a column of termination flags", "truncated")


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(ActorSettings, DataSettings):
    learning_rate: float = 3e-3
    learning_rate_schedule: str = "linear"

    batch_size: int = setting(16, "episodes of the data that are read side by side", least=1)
    validation_share: float = setting(
        0.1,
        "of the data's episodes, held out for the validation metrics",
        least=0,
        most=0.5,
        fixed="agent",
    )
    bptt_length: int | None = setting(
        None, "steps that gradient flows back at most; none: the whole rollout", least=1
    )
    minibatches: int = setting(4, "groups of whole sequences in each pass", least=1)
    initial_std: float = setting(
        0.3,
        "initial standard deviation of continuous actions, with the bounds scaled to -1 and 1",
        above=0,
        fixed="weights",
    )
    min_std: float = setting(0.1, "lower bound on that standard deviation", above=0)

    @property
    def gradient_reach(self) -> int:
        return min(self.bptt_length or self.rollout_length, self.rollout_length)


@dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    normalize_rewards: bool = False

    teacher: str | None = setting(
        None,
        "a saved agent or run; from Python, also an agent or a function",
        refers=True,
        fixed="agent",
    )
    teacher_input: str | None = setting(
        None, "the key of a Dict observation that is the teacher's whole observation", fixed="agent"
    )
    epochs: int | None = setting(
        None, "passes over each rollout; by default 2 with data, and 8 with a teacher", least=1
    )

    @property
    def passes(self) -> int:
        """A teacher's labels cost env steps and are seen once, while data comes round again."""
        return self.epochs or (2 if self.teacher is None else 8)


@dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings):
    prev_action: bool = True
    batch_size: int = 64
    minibatches: int = 8

    expectile: float = setting(
        0.7, "of the logged actions' values; 0.5 is their mean, and 1 the best", above=0, most=1
    )
    sharpness: float = setting(
        1.0, "inverse temperature of the weights, on advantages of size 1; 0 clones all", least=0
    )
    episode_share: float = setting(
        0.1,
        "the policy favours the best episodes, down to this share in effect; 1 is plain IQL",
        above=0,
        most=1,
        fixed="agent",
    )
    max_weight: float = setting(50.0, "upper bound on a step's weight", above=0)
    td_lambda: float = setting(
        0.7, "how far targets follow the logged rewards; 0: one step", least=0, most=1
    )
    critic_sizes: tuple[int, ...] = setting(
        (64, 64), "each Q head's hidden layers", least=1, fixed="weights"
    )
    target_rate: float = setting(
        0.05, "Polyak averaging coefficient (tau) of the target Q heads", above=0, most=1
    )
    epochs: int = setting(1, "passes over each rollout", least=1)
