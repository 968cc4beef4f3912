"""What recurl reads from an env's info. Every kind of batch reads it here."""

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs import masks
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.trials import LAST_STEP
from recurl.errors import BadValue, RecurlError

Infos = Sequence[Mapping[str, Any]]

SUCCESS, ENV_RETURN, LOGGED = range(3)
"""The columns of a `report`. The keys of `log_info` begin at LOGGED."""
REPORTED = ("is_success", "episode")
UNDER_WAY = "recurl/under_way"  # from a vector env's reset: see `EnvBatch.under_way`

# By the names of Gymnasium, its versions before 1.0, and Stable-Baselines3.
FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
# By those of Gym and Stable-Baselines3, rsl_rl, and Brax.
TIME_OUT = ("TimeLimit.truncated", "time_outs", "truncation")


def report(infos: Infos, ended: Sequence[bool], keys: tuple[str, ...]) -> ndarray | None:
    """[B, LOGGED + keys]: an ended episode's success and own return, then the values of `keys`.

    NaN stands for what an env did not give. None if there is nothing at all.
    """
    found = None
    if keys:
        found = np.full((len(infos), LOGGED + len(keys)), np.nan)
        found[:, LOGGED:] = logged(infos, keys)
    for index in itertools.compress(range(len(infos)), ended):
        success, episode = map(infos[index].get, REPORTED)
        if success is None and episode is None:
            continue
        if found is None:
            found = np.full((len(infos), LOGGED), np.nan)
        found[index, :LOGGED] = np.nan if success is None else bool(success), _own_return(episode)
    return found


def native_report(success: ndarray, info: ndarray | None = None) -> ndarray | None:
    """The `report` of compiled envs: flags [..., B] that are -1 for none, and [..., B, keys]."""
    if info is None and success.max() < 0:
        return None
    found = np.full((*success.shape, LOGGED), np.nan)
    found[..., SUCCESS] = np.where(success < 0, np.nan, success)
    return found if info is None else np.concatenate([found, info], -1)


def logged(infos: Infos, keys: tuple[str, ...]) -> ndarray:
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


def first_of(info: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The value under the first of these names that `info` has; or None."""
    return next((info[name] for name in names if info.get(name) is not None), None)


def is_time_out(info: Mapping[str, Any], has_ended: bool) -> bool:
    """Whether one env's info says that a time limit cut its episode, whatever its flags say."""
    # The last two names could mean anything, so alone they end no episode.
    flag = first_of(info, TIME_OUT if has_ended else TIME_OUT[:1])
    return np.size(flag) == 1 and bool(np.asarray(flag).item() == 1)


def by_env(info: Mapping[str, Any], size: int, keys: Collection[str] | None = None) -> Infos:
    """A vector env's info as one for each env; with `keys`, of those alone."""
    flags = {f"_{key}" for key in info}
    wanted = [key for key in info if key not in flags and (keys is None or key in keys)]
    infos: list[dict[str, Any]] = [{} for _ in range(size)] if wanted else [{}] * size
    for key in wanted:
        values: Any = by_env(info[key], size) if isinstance(info[key], Mapping) else info[key]
        is_column = isinstance(values, list | tuple) or np.ndim(values)
        values = values if is_column and len(values) == size else [values] * size
        for index in itertools.compress(range(size), info.get(f"_{key}", [True] * size)):
            infos[index][key] = values[index]
    return infos


class MaskReader:
    """Finds at a reset where the envs give their action masks, and reads them there."""

    def __init__(self, spaces: Spaces, use_masks: bool) -> None:
        self._spaces, self.is_on = spaces, use_masks and spaces.choices is not None
        self._key: str | None = None
        self._has_method = False

    def find(self, infos: Infos, env: Any, has_method: Callable[[], bool]) -> None:
        """From a reset's `infos`. `has_method()` is whether the envs have `action_masks`."""
        if not self.is_on:
            return
        self._key = next(filter(None, map(mask_key, infos)), None)
        self._has_method = self._key is None and has_method()
        if not (self._key or self._has_method or self._spaces.mask_leaves):
            warn_of_other_masks(infos[0], env, self._spaces)

    def read(self, infos: Infos, call: Callable[[str], Sequence[Any]] | None) -> Arrays:
        """The "action_mask", if any. `call` is the batch's; without it, methods allow all."""
        if key := self._key:
            return {"action_mask": masks.of_envs([info.get(key) for info in infos], self._spaces)}
        if self._has_method:
            own = call("action_masks") if call else [None] * len(infos)
            return {"action_mask": masks.of_envs(own, self._spaces)}
        if self.is_on and ("action_mask" in infos[0] or "action_masks" in infos[0]):
            raise late_mask()
        return {}


def late_mask() -> RecurlError:
    return RecurlError(
        "The env gives info['action_mask'] from step but not from reset. "
        "Give it from both, or set action_masks=False."
    )


def mask_key(info: Mapping[str, Any]) -> str | None:
    return next((key for key in masks.NAMES if key in info), None)


def warn_of_other_masks(info: Mapping[str, Any], env: Any, spaces: Spaces) -> None:
    """For an env in which no mask was found: it may have one under another library's name."""
    found = [f"info[{key!r}]" for key in masks.OTHER_NAMES if key in info]
    names, inner = ("action_mask", *masks.OTHER_NAMES), getattr(env, "unwrapped", env)
    found += [f"The env's {name}" for name in names if hasattr(inner, name)]
    if found:
        warnings.warn(
            f"{found[0]} is not obeyed. Give {spaces.flags_under()} flags as info['action_mask'], "
            "or from a method action_masks; or set action_masks=False.",
            stacklevel=1,
        )


def _own_return(episode: Any) -> float:
    """From info["episode"], as `RecordEpisodeStatistics` and SB3's `Monitor` give it."""
    value = np.asarray(episode.get("r") if isinstance(episode, Mapping) else None)
    return float(value.item()) if value.size == 1 and value.dtype.kind in "iuf" else np.nan


def _number(key: str, value: Any, env: int) -> float:
    try:
        return np.nan if value is None else np.asarray(value, float).item()
    except (TypeError, ValueError):
        problem = f"info[{key!r}] must be one number for log_info, not {value!r:.80}"
        raise BadValue(problem, env) from None
