"""The statistics by which a model's env normalises, which the converted agent takes over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import ObservationWrapper, wrappers
from gymnasium.spaces import Box
from numpy import ndarray
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from recurl.envs.layers import layers
from recurl.envs.leaves import Path
from recurl.envs.subprocesses import for_each_env
from recurl.errors import RecurlError
from recurl.sb3.translation import refusal

_HARMLESS = (VecCheckNan, VecMonitor, VecTransposeImage)


class Moments(NamedTuple):
    """A value x becomes clip((x - mean) / sqrt(variance + epsilon), -limit, limit)."""

    samples: float
    mean: ndarray
    variance: ndarray
    epsilon: float
    limit: float = np.inf

    @property
    def deviation(self) -> ndarray:
        return np.sqrt(self.variance + self.epsilon)


class Statistics(NamedTuple):
    observations: dict[Path, Moments]  # by the path of each array that is normalised
    returns: Moments | None
    wrappers: frozenset[type]  # the classes that they come from
    are_new: bool  # the observations' have seen no more than a reset


def of_env(env: Any) -> Statistics:
    """Each env of a `VecEnv` has Gymnasium's wrappers to itself; their statistics are pooled."""
    outer = [layer for layer in layers(env) if isinstance(layer, VecEnvWrapper)]
    members = for_each_env(env, _of_member) or [_of_member(env)]
    observations, returns = (_pooled(found) for found in zip(*members, strict=True))
    kinds = {wrappers.NormalizeObservation: observations, wrappers.NormalizeReward: returns}
    found: set[type] = {kind for kind, moments in kinds.items() if moments}
    by_path: dict[Path, Moments] = {(): observations} if observations else {}
    if observations and (others := [x for x in outer if _changes_observations(x)]):
        raise refusal(f"a {type(others[0]).__name__} outside NormalizeObservation")

    if normalizer := next((x for x in outer if isinstance(x, VecNormalize)), None):
        found.add(VecNormalize)
        if (normalizer.norm_obs and observations) or (normalizer.norm_reward and returns):
            raise refusal("a VecNormalize round envs that normalise too")
        if normalizer.norm_obs:
            own, constants = normalizer.obs_rms, (normalizer.epsilon, normalizer.clip_obs)
            keyed = {(k,): v for k, v in own.items()} if isinstance(own, dict) else {(): own}
            by_path = {path: _read(running, *constants) for path, running in keyed.items()}
        if normalizer.norm_reward:
            returns = _read(normalizer.ret_rms, normalizer.epsilon)
    are_new = any(
        m.samples < len(members) + 1 if m.samples >= 1 else not m.mean.any()  # unless set by hand
        for m in by_path.values()
    )
    return Statistics(by_path, returns, frozenset(found), are_new)


def for_model(model: Any, given: Statistics | None, raw_space: Any) -> Statistics:
    """Those of the env that `convert` was given, or of the model's own. An error if they are lost.

    `raw_space` is the given env's observation space.
    """
    own = None if model.get_env() is None else of_env(model.get_env())
    if given and given.observations and not given.are_new:
        found = given
    else:
        found = own or given or Statistics({}, None, frozenset(), False)
    is_lost = found.are_new and model.num_timesteps > 0
    if model._last_original_obs is not None and (is_lost or VecNormalize not in found.wrappers):
        raise RecurlError(
            "The model was trained in a VecNormalize, whose statistics are not in its file, and "
            "without them it acts otherwise. Pass env=VecNormalize.load(path, venv) to convert; "
            "if only rewards were normalised, env=VecNormalize(venv, norm_obs=False)."
        )
    # NormalizeObservation leaves one trace in a file: it has taken the space's bounds away.
    lost_bounds = _is_unbounded(model.observation_space) and _is_unbounded(raw_space) is False
    if is_lost or (own is None and lost_bounds and not found.observations):
        raise RecurlError(
            "The model seems to have been trained on normalised observations, but its file holds "
            "no statistics, and the env has none. Pass convert the env that it was trained on, or "
            "one whose normalising wrapper has that one's obs_rms."
        )
    return found


def without_vec_normalize(env: Any) -> Any:
    """`env` without the `VecEnv` wrappers whose work the agent does."""
    if not isinstance(env, VecEnv):
        return env
    stack = list(layers(env))
    depths = [depth for depth, layer in enumerate(stack) if isinstance(layer, VecNormalize)]
    if not depths:
        return stack[isinstance(env, VecTransposeImage)]
    *outer, normalizer = stack[: depths[-1] + 1]
    if others := [type(layer).__name__ for layer in outer if type(layer) not in _HARMLESS]:
        raise refusal(f"a {others[0]} outside its VecNormalize")
    if type(normalizer).normalize_obs is not VecNormalize.normalize_obs:
        raise refusal(f"the normalize_obs of {type(normalizer).__name__}")
    return normalizer.venv


def _of_member(env: Any, index: int = 0) -> tuple[Moments | None, Moments | None]:
    """Of one env's observations and returns. It runs in the env's process."""
    observations = returns = None
    for layer in reversed(list(layers(env))):
        if type(layer) is wrappers.NormalizeReward:
            returns = _read(layer.return_rms, layer.epsilon)
        elif type(layer) is wrappers.NormalizeObservation and observations is None:
            observations = _read(layer.obs_rms, layer.epsilon)
        elif observations and _changes_observations(layer):
            observations = observations._replace(limit=min(observations.limit, _clip_of(layer)))
        elif isinstance(layer, wrappers.NormalizeObservation):
            raise refusal(f"the statistics of {type(layer).__name__}")
    return observations, returns


def _changes_observations(layer: Any) -> bool:
    if isinstance(layer, VecEnvWrapper):
        return type(layer) not in (*_HARMLESS, VecNormalize)
    return isinstance(layer, ObservationWrapper | wrappers.FrameStackObservation)


def _clip_of(layer: Any) -> float:
    """The limit of a wrapper that clips observations to the same size on both sides."""
    if type(layer) is wrappers.TransformObservation:
        values = -1e30, -0.5, 0.25, 1e30
        found = [layer.func(np.full(layer.env.observation_space.shape, x)) for x in values]
        limit = float(np.max(found[-1]))
        if np.shape(found[0]) == layer.env.observation_space.shape and all(
            np.allclose(y, np.clip(x, -limit, limit)) for x, y in zip(values, found, strict=True)
        ):
            return limit
    raise refusal(f"a {type(layer).__name__} outside NormalizeObservation")


def _read(running: Any, epsilon: float, limit: float = np.inf) -> Moments:
    mean, variance = (np.array(value, float) for value in (running.mean, running.var))
    return Moments(float(running.count), mean, variance, epsilon, limit)


def _pooled(members: Sequence[Moments | None]) -> Moments | None:
    if not (found := [moments for moments in members if moments]):
        return None
    counts = [moments.samples for moments in found]
    mean = np.average([moments.mean for moments in found], 0, counts)
    variance = np.average([m.variance + (m.mean - mean) ** 2 for m in found], 0, counts)
    return found[0]._replace(samples=sum(counts), mean=mean, variance=variance)


def _is_unbounded(space: Any) -> bool | None:
    return bool(np.isinf([space.low, space.high]).all()) if isinstance(space, Box) else None
