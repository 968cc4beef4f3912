"""What recurl reads from an env's info."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs import masks
from recurl.envs.trials import LAST_STEP
from recurl.errors import BadValue


def logged(infos: Sequence[Mapping[str, Any]], keys: tuple[str, ...]) -> ndarray:
    """[B, keys]; NaN where an info lacks the key."""
    rows = [[info.get(LAST_STEP, info).get(key) for key in keys] for info in infos]
    try:
        return np.array(rows, float).reshape(len(infos), len(keys))
    except (TypeError, ValueError):
        return np.array(
            [
                [_number(*pair, env) for pair in zip(keys, row, strict=True)]
                for env, row in enumerate(rows)
            ]
        )


def env_return(info: Mapping[str, Any]) -> float | None:
    """The episode's return as Gymnasium's `RecordEpisodeStatistics` and SB3's `Monitor` give it."""
    episode = info.get("episode")
    value = np.asarray(episode.get("r") if isinstance(episode, Mapping) else None)
    return float(value.item()) if value.size == 1 and value.dtype.kind in "iuf" else None


def by_env(info: Mapping[str, Any], key: str, size: int) -> list[Any]:
    """Each env's entry of a vector env's info; None where it gave none."""
    present, values = info.get(f"_{key}", [key in info] * size), info.get(key)
    if isinstance(values, Mapping):
        flags = {f"_{k}" for k in values}
        inner = {k: by_env(values, k, size) for k in values if k not in flags}
        values = [{k: entries[index] for k, entries in inner.items()} for index in range(size)]
    return [values[index] if present[index] else None for index in range(size)]  # type: ignore[index]


def mask_key(info: Mapping[str, Any]) -> str | None:
    return next((key for key in masks.NAMES if key in info), None)


def warn_of_other_masks(info: Mapping[str, Any], env: Any, flags: int) -> None:
    """For an env in which no mask was found: it may have one under another library's name."""
    found = [f"info[{key!r}]" for key in masks.OTHER_NAMES if key in info]
    names = ("action_mask", *masks.OTHER_NAMES)
    found += [f"The env's {name}" for name in names if hasattr(env.unwrapped, name)]
    if found:
        warnings.warn(
            f"{found[0]} is not obeyed. Give {flags} flags as info['action_mask'], or from a "
            "method action_masks; or set action_masks=False.",
            stacklevel=1,
        )


def _number(key: str, value: Any, env: int) -> float:
    try:
        return np.nan if value is None else np.asarray(value, float).item()
    except (TypeError, ValueError):
        problem = f"info[{key!r}] must be one number for log_info, not {value!r:.80}"
        raise BadValue(problem, env) from None
