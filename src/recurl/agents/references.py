"""Settings that name something outside the agent: `warm_start`, `teacher` and `data`."""

import os
from typing import Any

import recurl
from recurl.errors import RecurlError
from recurl.settings.fields import is_label


def given(keywords: dict[str, Any], name: str) -> Any:
    """What was passed as `name`: an object, a path as text, or None."""
    value = keywords.get(name)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


def check_not_a_label(name: str, value: Any) -> None:
    """A saved agent or a config only describes what was passed from Python."""
    if is_label(value):
        raise RecurlError(
            f"{name} was a Python object, {value}, which is not saved. Pass {name} again; "
            "recurl.load and recurl.resume take it too."
        )


def agent_at(name: str, path: str) -> Any:
    try:
        return recurl.load(os.path.expanduser(path))
    except RecurlError as error:
        raise RecurlError(f"Cannot open {name}: {error}") from error
