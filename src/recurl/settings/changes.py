"""Settings that change after an agent was made: each is applied or refused, never ignored."""

from collections.abc import Collection
from typing import Any

from recurl.errors import RecurlError
from recurl.settings.common import Settings
from recurl.settings.fields import fixed_with
from recurl.settings.off_policy import WINDOW_LENGTHS, QLambdaSettings, SACSettings
from recurl.settings.on_policy import LENGTHS, ActorCriticSettings, PPOSettings, giving_way


def between(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ."""
    pairs = {name: (value, getattr(new, name, None)) for name, value in vars(old).items()}
    return [name for name, (a, b) in pairs.items() if a is not b and _text(a) != _text(b)]


def _text(value: object) -> str:
    """A plain dict's, since `env_kwargs` print without their credentials."""
    return repr(dict(value) if isinstance(value, dict) else value)


def check(old: Settings, new: Settings, fixed: Collection[str], when: str) -> None:
    """An error if one of the `fixed` settings differs."""
    for name in between(old, new):
        if name in fixed:
            is_final = name in fixed_with(type(old), "weights")
            way = "Train a new agent." if is_final else f"Pass {name} to recurl.load."
            raise RecurlError(
                f"{name} cannot change {when}, where it is {getattr(old, name)!r:.80}. {way}"
            )


def implied(old: Settings, new: Settings, given: Collection[str] = ()) -> dict[str, Any]:
    """What gives way to the settings that change, as it does to those given at the start.

    SAC's discount may have left its `gamma`, so one that is `given` again counts as a change.
    """
    names = set(between(old, new))
    changes: dict[str, Any] = {}
    if isinstance(new, QLambdaSettings) and isinstance(old, QLambdaSettings):
        is_switched = (old.trace_lambda is None) != (new.trace_lambda is None)
        chosen = names if is_switched else names - {"trace_lambda"}
        changes |= new.giving_way(chosen, new.trace_lambda is not None)
        changes |= {"window_growth": False} if names & WINDOW_LENGTHS else {}
    if isinstance(new, ActorCriticSettings) and names & LENGTHS:
        changes["rollout_growth"] = "none"
    if isinstance(new, PPOSettings):
        changes |= giving_way(names, new.normalize_rewards or "normalize_rewards" not in names)
    if isinstance(new, SACSettings):
        changes |= new.giving_way(names | {"gamma"}.intersection(given))
        if new.core_learning_rate != SACSettings.core_learning_rate:  # it was chosen
            changes.pop("core_learning_rate", None)
    if new.learning_rate_schedule != "auto":
        changes.pop("learning_rate_schedule", None)
    return {name: value for name, value in changes.items() if name not in names}
