"""Wrappers that normalise by running statistics, which no saved agent or new env would have.

An agent switches them off, reads raw values, and keeps those statistics itself.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import vector, wrappers

from recurl.envs.layers import layers
from recurl.envs.subprocesses import for_each_env
from recurl.errors import RecurlError

OBSERVATIONS, REWARDS = "observations", "rewards"
Normalized = dict[str, str]
"""For OBSERVATIONS and REWARDS, the name of the wrapper that normalises them."""

_GYMNASIUMS = {
    wrappers.NormalizeObservation: OBSERVATIONS,
    wrappers.vector.NormalizeObservation: OBSERVATIONS,
    wrappers.NormalizeReward: REWARDS,
    wrappers.vector.NormalizeReward: REWARDS,
}
_CHANGES = {
    OBSERVATIONS: (gym.ObservationWrapper, vector.VectorObservationWrapper),
    REWARDS: (gym.RewardWrapper, vector.VectorRewardWrapper),
}
_ONLY_REARRANGE = ("FlattenObservation", "ReshapeObservation", "DelayObservation")
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "recurl.")
_WAS = "_recurl_normalized"  # on a wrapper that is switched off: what it normalised


def switch_off(env: Any) -> Normalized:
    """Makes `env` give raw values, in place. A clip of the normalised values goes too."""
    found: Normalized = {}
    for own in for_each_env(env, _switch_off_member):
        found |= own
    for layer in reversed(list(layers(env))):
        if normalized := vars(layer).get(_WAS) or _normalized_by(layer):
            found |= normalized
            _bypass(layer, normalized)
        elif _has_running_statistics(layer):
            raise RecurlError(
                f"{type(layer).__name__} keeps running statistics, which evaluation and a saved "
                "agent would lack. Leave them out: the settings normalize_observations and "
                "normalize_rewards do the same, and are saved. space_rules=2 keeps them."
            )
        for kind, name in found.items():
            if _WAS not in vars(layer) and not normalized and _depends_on_scale(layer, kind):
                if not _is_clip(layer):
                    raise RecurlError(
                        f"The agent takes over the statistics of {name}, but "
                        f"{type(layer).__name__} lies outside it and may expect normalised {kind}. "
                        f"Leave {name} out, or make it the outer one."
                    )
                _bypass(layer, {})
    return found


def without_trained(env: Any) -> tuple[Any, Normalized]:
    """`env` without an outermost `VecNormalize` that has statistics, which a model may need."""
    return (env.venv, _normalized_by(env)) if _is_trained_vec_normalize(env) else (env, {})


def with_running_statistics(env: Any) -> list[str]:
    """The names of the wrappers whose statistics still move."""
    inner = [name for names in for_each_env(env, _running_in)[:1] for name in names]
    return [*_running_in(env), *inner]


def _running_in(env: Any, index: int = 0) -> list[str]:
    return [type(layer).__name__ for layer in layers(env) if _has_running_statistics(layer)]


def _switch_off_member(env: Any, index: int) -> Normalized:
    return {} if env is None else switch_off(env)


def _normalized_by(layer: Any) -> Normalized:
    kinds = [_GYMNASIUMS[type(layer)]] if type(layer) in _GYMNASIUMS else []
    if _is_vec_normalize(layer):
        kinds = [OBSERVATIONS] * layer.norm_obs + [REWARDS] * layer.norm_reward
    return dict.fromkeys(kinds, type(layer).__name__)


def _bypass(layer: Any, normalized: Normalized) -> None:
    if _is_trained_vec_normalize(layer):
        raise RecurlError(
            "The env has a VecNormalize with statistics inside another wrapper. The agent keeps "
            "its own, and would have to switch that one off: pass the env without it."
        )
    vars(layer)[_WAS] = normalized
    if _is_vec_normalize(layer):
        layer.norm_obs = layer.norm_reward = False
        layer.observation_space = layer.venv.observation_space
        return
    is_vector = isinstance(layer, vector.VectorEnv)
    layer.__class__ = vector.VectorWrapper if is_vector else gym.Wrapper  # which pass all through
    for name in ("observation_space", "single_observation_space")[: 1 + is_vector]:
        setattr(layer, name, getattr(layer.env, name))


def _depends_on_scale(layer: Any, kind: str) -> bool:
    """Whether a wrapper may do something else to raw values than to normalised ones."""
    if isinstance(layer, _CHANGES[kind]):
        return type(layer).__name__ not in _ONLY_REARRANGE
    methods = (getattr(type(layer), name, None) for name in ("step", "step_wait"))
    return not all(method.__module__.startswith(_LIBRARIES) for method in methods if method)


def _is_clip(layer: Any) -> bool:
    """Whether it is a library's transform that leaves small values alone, and limits large ones."""
    names = "observation", "observations", "reward", "rewards"
    name = next((name for name in names if hasattr(type(layer), name)), None)
    if name is None or not type(layer).__module__.startswith(_LIBRARIES):
        return False
    shape = () if name == "reward" else (layer.num_envs,) if name == "rewards" else None
    shape = layer.env.observation_space.shape if shape is None else shape

    def answer(value: float) -> np.ndarray:
        return np.array(getattr(layer, name)(np.full(shape, value, np.float32)[()]))

    try:
        keeps_small = all(np.array_equal(answer(x), np.full(shape, x)) for x in (-0.5, 0.25))
        return keeps_small and all(np.array_equal(answer(x), answer(2 * x)) for x in (-1e6, 1e6))
    except Exception:  # whatever it is, it is no clip
        return False


def _is_vec_normalize(layer: Any) -> bool:
    return type(layer).__module__.startswith("stable_baselines3.") and "ret_rms" in vars(layer)


def _is_trained_vec_normalize(layer: Any) -> bool:
    if not (_is_vec_normalize(layer) and (layer.norm_obs or layer.norm_reward)):
        return False
    return bool(layer.ret_rms.count > 1)


def _has_running_statistics(layer: Any) -> bool:
    own = vars(layer)
    if _WAS in own or not own.get("_update_running_mean", True):
        return False
    if _is_vec_normalize(layer):
        return layer.training and bool(_normalized_by(layer))
    return any(type(value).__name__.startswith("RunningMean") for value in own.values())
