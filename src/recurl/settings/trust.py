"""A setting that came from a file must not make recurl import a module."""

import shlex
import sys
from collections.abc import Mapping

from recurl.errors import RecurlError


def require_imported(core: object) -> None:
    """An error if `core` is `module:Class`, and the user has not imported that module."""
    module, colon, _ = core.strip().partition(":") if isinstance(core, str) else ("", "", "")
    if colon and module not in sys.modules:
        raise RecurlError(
            f"The core {core!r} needs the module {module!r}, and a file cannot make recurl run "
            f"code. If you trust it, import it first, or pass --allow-import {shlex.quote(module)}."
        )


def require_imported_cores(settings: Mapping[str, object]) -> None:
    """`require_imported` for each core in settings, or among the choices of a search space."""
    for name, value in settings.items():
        for core in value if isinstance(value, list) else [value]:
            if name in ("core", "critic_core"):
                require_imported(core)
