"""What a study is to do, apart from the agents' own settings. No torch is imported."""

from dataclasses import dataclass
from typing import Any

from recurl.settings.fields import convert_fields, setting


@dataclass(frozen=True, kw_only=True)
class StudyPlan:
    trials: int = setting(30, "trials in all; the first has the default settings", least=1)
    steps: int = setting(100_000, "env steps of a trial; a task's preset has its own", least=1)
    jobs: int | None = setting(
        None, "trials at a time; none: one for each core, or each CPU of the cluster", least=1
    )
    prune: bool = setting(True, "stop trials that fall far behind")
    finalists: int = setting(3, "best trials that are run again, beside the defaults", least=1)
    reruns: int = setting(3, "fresh seeds on which each of those is run", least=1, most=1000)
    eval_episodes: int = setting(20, "episodes in each evaluation", least=1)
    eval_env: str | None = setting(None, "the env to score on; none: the one trained on")
    eval_env_kwargs: dict[str, Any] = setting({}, "arguments for that env, as key=value")
    same_env: bool = setting(False, "carry on a study although its env seems to have changed")

    def __post_init__(self) -> None:
        convert_fields(self)


MAY_CHANGE = ("trials", "jobs", "prune", "finalists", "reruns", "same_env", "device", "workers")
"""In a study that has begun. With other values of the rest, its scores would not compare."""
