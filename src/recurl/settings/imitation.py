"""Settings of behaviour cloning."""

from dataclasses import dataclass

from recurl.settings.fields import setting
from recurl.settings.roles import ActorSettings


@dataclass(frozen=True, kw_only=True)
class BCSettings(ActorSettings):
    learning_rate: float = 3e-3
    learning_rate_schedule: str = "linear"
    normalize_rewards: bool = False

    data: str | None = setting(
        None,
        "a Minari data set's id or folder; from Python, also episodes",
        refers=True,
        fixed="agent",
    )
    teacher: str | None = setting(
        None,
        "a saved agent or run; from Python, also an agent or a function",
        refers=True,
        fixed="agent",
    )
    teacher_input: str | None = setting(
        None, "the key of a Dict observation that is the teacher's whole observation", fixed="agent"
    )
    batch_size: int = setting(16, "episodes of the data that are read side by side", least=1)
    validation_share: float = setting(
        0.1,
        "of the data's episodes, held out for validation_loss",
        least=0,
        most=0.5,
        fixed="agent",
    )
    bptt_length: int | None = setting(
        None, "steps that gradient flows back at most; none: the whole rollout", least=1
    )
    epochs: int | None = setting(
        None, "passes over each rollout; by default 2 with data, and 8 with a teacher", least=1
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

    @property
    def passes(self) -> int:
        """A teacher's labels cost env steps and are seen once, while data comes round again."""
        return self.epochs or (2 if self.teacher is None else 8)
