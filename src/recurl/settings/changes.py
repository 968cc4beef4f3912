"""Settings that change after an agent was made: each is applied or refused, never ignored."""

from collections.abc import Collection
from typing import Any

from recurl.errors import RecurlError
from recurl.settings.common import Settings
from recurl.settings.fields import fixed_with
from recurl.settings.on_policy import LENGTHS, ActorCriticSettings


def between(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ."""
    pairs = {name: (value, getattr(new, name, None)) for name, value in vars(old).items()}
    return [name for name, (a, b) in pairs.items() if a is not b and repr(a) != repr(b)]


def check(old: Settings, new: Settings, fixed: Collection[str], when: str) -> None:
    """An error if one of the `fixed` settings differs."""
    for name in between(old, new):
        if name in fixed:
            is_final = name in fixed_with(type(old), "weights")
            way = "Train a new agent." if is_final else f"Pass {name} to recurl.load."
            raise RecurlError(
                f"{name} cannot change {when}, where it is {getattr(old, name)!r:.80}. {way}"
            )


def implied(old: Settings, new: Settings) -> dict[str, Any]:
    """A length that is chosen later stops the growth, as one given at the start does."""
    names = set(between(old, new))
    is_chosen = names & LENGTHS and "rollout_growth" not in names
    return {"rollout_growth": "none"} if is_chosen and isinstance(new, ActorCriticSettings) else {}
