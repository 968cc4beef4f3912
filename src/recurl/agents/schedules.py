"""How a setting changes over training."""

import math

from recurl.errors import RecurlError
from recurl.settings import EpsilonSettings, Settings

_OVERSHOOT = 0.1  # of `schedule_steps`, since each call of `learn` is rounded up to a whole update
_LAST_PROGRESS = 0.95


class Schedule:
    """How far the schedules have come, in a call that trains from `steps` to `end`.

    They span `schedule_steps`; or else run from `since`, or from the call's start, to its end.
    Exploration never starts over, so where epsilon has a schedule they run from step 0.
    """

    def __init__(self, settings: Settings, steps: int, end: int, since: int | None) -> None:
        usual = 0 if isinstance(settings, EpsilonSettings) else steps
        self._start, self._end = usual if since is None else since, end
        span = settings.schedule_steps
        if span and _ends_learning(settings) and end > max(steps, span * (1 + _OVERSHOOT)):
            raise RecurlError(
                f"The learning rate falls to 0 at schedule_steps={span:,}, so training to step "
                f"{end:,} would learn nothing after that. Raise schedule_steps, or set it to none."
            )

    def progress(self, settings: Settings, steps: int) -> float:
        """From 0 to 1."""
        if not (span := settings.schedule_steps):
            return min(1.0, (steps - self._start) / (self._end - self._start))
        return steps / span if steps < span else _LAST_PROGRESS if _ends_learning(settings) else 1.0


def _ends_learning(settings: Settings) -> bool:
    return scheduled(1.0, settings.learning_rate_schedule, 1.0) == 0


def settled(steps: float, settling_steps: int) -> float:
    """1 / sqrt(1 + steps / settling_steps): a decay that needs no end of training."""
    return 1 / math.sqrt(1 + steps / settling_steps)


def scheduled(value: float, schedule: str, progress: float) -> float:
    """`value` at `progress` 0; at 1, `value` if "constant", a fifth if "harmonic", else 0."""
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "harmonic":
        return value / (1 + 4 * progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    return value
