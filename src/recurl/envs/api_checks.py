"""Errors for envs that do not keep to Gymnasium's interface."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from recurl.errors import RecurlError

_RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def check_answer(method: str, answer: Any) -> None:
    """An error unless `answer` is what `reset` or `step` should return."""
    if not (isinstance(answer, tuple | list) and len(answer) == len(_RETURNS[method])):
        raise RecurlError(f"{_rule(method)}, not {described(answer)}.")
    if not isinstance(answer[-1], Mapping):
        raise RecurlError(f"{_rule(method)}, where info is a dict, not {answer[-1]!r:.60}.")


def autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """The mode that a vector env names."""
    # The attribute first: up to Gymnasium 1.3 the metadata is shared by the env's class.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode) if mode else None


def undeclared_reset() -> RecurlError:
    return RecurlError(
        "This vector env seems to reset within the step that ends an episode, but does not say so: "
        "it gives a final observation then, or pays or ends in the next step. Set its "
        "metadata['autoreset_mode'] to AutoresetMode.SAME_STEP, and give info['final_obs']. If "
        "that next step only resets, set it to AutoresetMode.NEXT_STEP."
    )


def one_for_all(name: str, values: Sequence[Any]) -> Any:
    """The value of an attribute for a batch of envs that is one object."""
    if any(value is not values[0] for value in values):
        raise RecurlError(f"The envs are one object, so {name!r} takes one value for all.")
    return values[0]


def described(answer: Any) -> str:
    return f"{len(answer)} values" if isinstance(answer, tuple) else f"{answer!r:.60}"


def explain(method: str, error: Exception) -> None:
    """Raises a clearer error, if `error` came from a wrapper or a call that met such a slip."""
    trace, text = error.__traceback__, str(error)
    while trace and trace.tb_next:
        trace = trace.tb_next
    home = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    if not (
        isinstance(error, TypeError | ValueError) and home.startswith(("gymnasium.", "recurl."))
    ):
        return
    if method == "reset" and "got an unexpected keyword" in text:
        raise RecurlError(
            "The env's reset must be reset(self, *, seed=None, options=None)."
        ) from error
    if "unpack" in text:
        raise RecurlError(f"{_rule(method)}; a wrapper says: {text}.") from error


def _rule(method: str) -> str:
    return f"The env's {method} must return ({', '.join(_RETURNS[method])})"
