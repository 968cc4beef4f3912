"""A tensor env as a Gymnasium vector env in NumPy, for evaluation and for learning from replay."""

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from recurl.envs import infos
from recurl.envs.adapters.tensor.conventions import TensorAdapter, attribute, observe
from recurl.envs.adapters.tensor.values import map_tensors, tensors_in, to_numpy


def on_host(env: Any) -> Any:
    """`env`; if it is a tensor env, in an adapter."""
    is_batch = not isinstance(env, type) and attribute(env, "num_envs") is not None
    if not (is_batch and hasattr(env, "step")) or "torch" not in sys.modules:
        return env
    if not isinstance(env, gym.Env | VectorEnv):
        is_readable = hasattr(env, "get_observations") or hasattr(env, "reset")
        return OnHost(TensorAdapter(env, observe(env))) if is_readable else env
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):  # NumPy under a wrapper
        return env
    if attribute(env, "device") is None or not tensors_in(first := observe(env)):
        return env
    return OnHost(TensorAdapter(env, first))


class OnHost(VectorEnv):
    """It waits for the device at every step; `TensorEnvs` does not.

    Where an env gives no final observation, the one before it stands in.
    """

    def __init__(self, tensors: TensorAdapter) -> None:
        self.tensors, self.env, self.num_envs = tensors, tensors.env, tensors.size
        self.single_observation_space = tensors.spaces.observation
        self.single_action_space = tensors.spaces.action
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": tensors.mode}
        self._latest: dict[str, np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, extras, under_way = self.tensors.reset(seed or 0)
        self._latest = to_numpy(observations)
        info = self._info(extras) | {infos.UNDER_WAY: under_way}
        return self.tensors.spaces.nest(self._latest), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step, nest = self.tensors.step(self.tensors.tensor(actions)), self.tensors.spaces.nest
        final = self._latest if step.final is None else to_numpy(step.final)
        self._latest = to_numpy(step.observations)
        reward, terminated, truncated = map(to_numpy, step[1:4])
        info, ended = self._info({**step.extras, **step.log}), terminated | truncated
        info |= {key: truncated for key in infos.TIME_OUT if key in info}  # as they have been read
        if ended.any() and not self.tensors.resets_next_step:
            info["final_obs"] = [
                nest({name: rows[index] for name, rows in final.items()}) if has_ended else None
                for index, has_ended in enumerate(ended.tolist())
            ]
        return nest(self._latest), reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.tensors.close()

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the env here, which is the user's."""

    def _info(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of the extras, but for further observations. A column [B, 1] becomes [B]."""
        skipped = (*infos.FINAL_OBSERVATION, "observations", "log")
        own = {str(key): value for key, value in extras.items() if key not in skipped}
        column = (self.num_envs, 1)
        return map_tensors(lambda x: to_numpy(x[:, 0] if x.shape == column else x).copy(), own)
