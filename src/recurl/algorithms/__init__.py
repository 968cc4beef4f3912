"""One short file for each algorithm; none imports another."""

import importlib
from typing import TYPE_CHECKING

from recurl.settings import ALGORITHMS, OfflineSettings

if TYPE_CHECKING:
    from recurl.agents.base import Agent

NAMES = {
    key: f"{module}:{name}"
    for key, (module, name, settings) in ALGORITHMS.items()
    if not issubclass(settings, OfflineSettings)
}
"""Those that need nothing but an env."""


def by_name(name: str) -> "type[Agent]":
    module, class_name, _ = ALGORITHMS[name.lower()]
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
