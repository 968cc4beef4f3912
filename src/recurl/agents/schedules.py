"""How a setting changes over training."""

import math
from typing import Any


def default_start(settings: Any, steps: int) -> int:
    """The step count from which a call's schedules run. Exploration never starts over."""
    return 0 if hasattr(settings, "epsilon_fraction") else steps


def scheduled(value: float, schedule: str, progress: float) -> float:
    """`value` at `progress` 0; at 1, `value` still if "constant", and 0 otherwise."""
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value
