"""For programs written on sb3-contrib: its `RecurrentPPO`, made faster, and a way to move on.

sb3-contrib is imported when one of these names is first used. A converted agent never needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recurl.errors import optional

if TYPE_CHECKING:
    from recurl.sb3.conversion import convert as convert
    from recurl.sb3.recurrent_ppo import RecurrentPPO as RecurrentPPO

_HOMES = {"RecurrentPPO": "recurrent_ppo", "convert": "conversion"}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'recurl.sb3' has no attribute {name!r}")
    optional("sb3_contrib", "sb3")
    return getattr(importlib.import_module(f"recurl.sb3.{_HOMES[name]}"), name)
