"""Errors for envs that do not keep to Gymnasium's interface."""

from collections.abc import Mapping
from typing import Any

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
