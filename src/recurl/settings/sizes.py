"""Sizes that suit the number of envs."""

from collections.abc import Collection

from recurl.settings.common import Settings
from recurl.settings.on_policy import PolicyGradientSettings


def for_fewer_envs(settings: Settings, envs: int, given: Collection[str] = ()) -> dict[str, int]:
    """Sizes with which `envs` envs give an update about as many sequences as `settings` do.

    The sequences keep their length. What was `given` stays, and replay needs no change.
    """
    # One env counts as two: its steps are so alike that it needs more frequent updates.
    factor = round(settings.num_envs / max(envs, 2))
    has_teacher = getattr(settings, "teacher", None) is not None
    is_on_policy = has_teacher or isinstance(settings, PolicyGradientSettings)
    if factor < 2 or "rollout_length" in given or not is_on_policy:
        return {}
    sizes = {"rollout_length": factor * settings.rollout_length}
    if "bptt_length" not in given and (reach := settings.gradient_reach):
        sizes["bptt_length"] = reach
    return sizes
