"""What a run is to do, apart from the agent's own settings."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from recurl import credentials
from recurl.errors import RecurlError, unknown
from recurl.settings.fields import convert_fields, setting

ENV_ARGUMENTS = ("env_kwargs", "eval_env_kwargs")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """None of this changes what an update computes, except that schedules span `steps`."""

    steps: int = setting(100_000, "env steps in all; a task's preset has its own default", least=1)
    stop_at_return: float | None = setting(None, "stop once the last 20 episodes average this")
    checkpoint_every: int | None = setting(
        None, "env steps between checkpoints; none: about 30 seconds", least=1
    )
    eval_every: int | None = setting(
        None, "env steps between evaluations, which keep the best agent", least=1
    )
    eval_episodes: int = setting(20, "episodes in each evaluation", least=1)
    eval_env: str | None = setting(None, "the env to evaluate on; none: the one trained on")
    eval_env_kwargs: dict[str, Any] = setting({}, "arguments for that env, as key=value")
    keep_checkpoints: int = setting(2, "how many of the newest checkpoints stay", least=1)
    tensorboard: bool = setting(False, "write TensorBoard events beside metrics.csv")

    def __post_init__(self) -> None:
        convert_fields(self)

    @property
    def has_eval_env(self) -> bool:
        return bool(self.eval_env or self.eval_env_kwargs)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        for name in changes.keys() - vars(self).keys():
            raise unknown("keyword", name, vars(self))
        return replace(self, **changes)


def without_eval_env(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """The keywords that a `Plan` can hold, and `eval_env` if that is more than an id."""
    if isinstance(env := keywords.get("eval_env"), str | None):
        return dict(keywords), None
    return {**keywords, "eval_env": None}, env


def require_credentials(key: str, kwargs: Mapping[str, Any]) -> None:
    """An error if `kwargs`, which a file has under `key`, still lack a credential."""
    if names := credentials.missing_from(kwargs):
        raise RecurlError(
            f"Credentials are not saved. Give {', '.join(names)} again, with "
            f"--{key.replace('_', '-')} {shlex.quote(names[0])}=..."
        )


def split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that belong to a `Plan`, and the others, which are the agent's settings."""
    names = vars(Plan()).keys()
    return {k: v for k, v in keywords.items() if k in names}, {
        k: keywords[k] for k in keywords if k not in names
    }
