"""An env as a stack of wrappers, whichever library's they are."""

import inspect
from collections.abc import Iterator
from typing import Any

from recurl.errors import RecurlError

# Where Gymnasium, Stable-Baselines3, PettingZoo and recurl's own adapter keep what they wrap.
_INNER = ("pettingzoo_env", "env", "venv", "aec_env")
_ABSENT = object()


def layers(env: Any) -> Iterator[Any]:
    """`env` and what it wraps, from the outside inwards. A batch of envs is the last."""
    while hasattr(env, "step") and hasattr(env, "__dict__"):
        yield env
        env = next((vars(env)[name] for name in _INNER if name in vars(env)), None)


def members(env: Any) -> list[Any]:
    """The envs of a vector env that steps them in this process; of any other env, none."""
    *_, inner = layers(env)
    found = vars(inner).get("envs")
    return found if isinstance(found, list) and all(hasattr(x, "step") for x in found) else []


def layers_of_first(env: Any) -> list[Any]:
    """`layers`, which for a vector env go on through the first of its `members`."""
    return [*layers(env), *(layer for first in members(env)[:1] for layer in layers(first))]


def name_of(env: Any) -> str:
    """Its id, or else its class."""
    inner = layers_of_first(env)[-1]
    return getattr(vars(inner).get("spec"), "id", None) or type(inner).__name__


def package_of(env: Any) -> str:
    return type(layers_of_first(env)[-1]).__module__.partition(".")[0]


def get_attr(env: Any, name: str) -> Any:
    return getattr(_owner(env, name), name)


def set_attr(env: Any, name: str, value: Any) -> None:
    setattr(_owner(env, name), name, value)


def _owner(env: Any, name: str) -> Any:
    """The outermost layer that has `name` itself. Some wrappers forward reads, but not writes."""
    stack = list(layers(env))
    for layer in stack:
        if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT:
            return layer
    if not hasattr(stack[-1], name):  # or a misspelt name would be set, and change nothing
        raise RecurlError(f"Neither {type(stack[-1]).__name__} nor its wrappers have {name!r}.")
    return stack[-1]
