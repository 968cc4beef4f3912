"""The error that recurl raises for bad input."""

import difflib
import importlib
from collections.abc import Iterable, Mapping
from typing import Any


class RecurlError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints only that."""


class BadValue(RecurlError):
    """Something wrong in row `index` of a batch; the caller knows which env and step that is."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def unknown(
    kind: str, name: object, known: Iterable[str], synonyms: Mapping[str, str] | None = None
) -> RecurlError:
    """The error for a `name` that is not among `known`, suggesting its synonym or the nearest.

    A synonym may be a sentence instead, for a name that has no counterpart.
    """
    names = {option.lower(): option for option in sorted(known)}
    message, synonym = f"Unknown {kind} {name!r}.", (synonyms or {}).get(str(name), "")
    if synonym.endswith("."):
        return RecurlError(f"{message} {synonym}")
    exact = [word for word in (str(name).removesuffix("s"), synonym) if word in names]
    if synonym and not exact:  # a name that only looks alike would mislead
        return RecurlError(f"{message} Its counterpart, {synonym}, does not apply here.")
    nearest = exact or difflib.get_close_matches(str(name).lower(), names, n=1)
    if nearest:
        message += f" Did you mean {names[nearest[0]]!r}?"
    if len(names) <= 12 or (not nearest and len(names) <= 60):
        message += f" Choose from: {', '.join(names.values())}."
    return RecurlError(message)


def optional(module: str, extra: str) -> Any:
    """A module that comes with one of recurl's extras; without it, an error that says so."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RecurlError(
            f"This needs the package {module.partition('.')[0]} ({error}). "
            f'Install recurl again with that extra: pip install ".[{extra}]" in its folder, or '
            f'pip install "recurl[{extra}] @ git+URL".'
        ) from error
