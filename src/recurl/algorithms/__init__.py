"""One short file for each algorithm; none imports another."""

import importlib
from typing import TYPE_CHECKING

from recurl.settings import ALGORITHMS, OfflineSettings

if TYPE_CHECKING:
    from recurl.agents.base import Agent

ONLINE = [
    key for key, one in ALGORITHMS.items() if not issubclass(one.settings_class, OfflineSettings)
]
"""Those that need nothing but an env."""


def by_name(name: str) -> "type[Agent]":
    module, class_name, _ = ALGORITHMS[name.lower()]
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
