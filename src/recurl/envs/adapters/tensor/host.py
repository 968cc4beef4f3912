"""A tensor env as a Gymnasium vector env in NumPy, for evaluation and for learning from replay."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from recurl.envs.adapters.tensor.batch import TensorEnvs, TensorStep, attribute, observe
from recurl.envs.adapters.tensor.values import tensors_in, to_numpy


def on_host(env: Any) -> Any:
    """`env`; if it is a tensor env, in an adapter."""
    is_batch = not isinstance(env, type) and attribute(env, "num_envs") is not None
    if not (is_batch and hasattr(env, "step")) or "torch" not in sys.modules:
        return env
    if not isinstance(env, gym.Env | VectorEnv):
        is_readable = hasattr(env, "get_observations") or hasattr(env, "reset")
        return OnHost(TensorEnvs(env, observe(env))) if is_readable else env
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):  # NumPy under a wrapper
        return env
    if attribute(env, "device") is None or not tensors_in(first := observe(env)):
        return env
    return OnHost(TensorEnvs(env, first))


class OnHost(VectorEnv):
    """It waits for the device at every step; `tensors` does not.

    Where an env gives no final observation, the one before it stands in.
    """

    def __init__(self, tensors: TensorEnvs) -> None:
        self.tensors, self.env, self.num_envs = tensors, tensors.env, tensors.size
        self.single_observation_space = tensors.spaces.observation
        self.single_action_space = tensors.spaces.action
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        is_late = tensors.resets_next_step
        self.autoreset_mode = AutoresetMode.NEXT_STEP if is_late else AutoresetMode.SAME_STEP
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self._latest: dict[str, np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._latest = to_numpy(self.tensors.reset(seed or 0))
        return self.tensors.spaces.nest(self._latest), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step, nest = self.tensors.step(self.tensors.tensor(actions)), self.tensors.spaces.nest
        final = self._latest if step.final is None else to_numpy(step.final)
        self._latest = to_numpy(step.observations)
        reward, terminated, truncated = map(to_numpy, step[1:4])
        info, ended = self._figures(step), terminated | truncated
        if ended.any() and not self.tensors.resets_next_step:
            lasts = np.full(self.num_envs, None)
            for index in np.flatnonzero(ended):
                lasts[index] = nest({name: rows[index] for name, rows in final.items()})
            info |= {"final_obs": lasts, "_final_obs": ended, "final_info": dict(info)}
        return nest(self._latest), reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.tensors.close()

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the env here, which is the user's."""

    def _figures(self, step: TensorStep) -> dict[str, Any]:
        """The extras that are one number for all envs, or one for each, as arrays [B]."""
        figures = {}
        for name, value in {**step.extras, **step.log}.items():
            is_flat = getattr(value, "shape", None) in ((), (self.num_envs,), (self.num_envs, 1))
            if isinstance(value, int | float) or (is_flat and not hasattr(value, "keys")):
                figures[str(name)] = np.resize(to_numpy(value), self.num_envs)
        figures.pop("action_mask", None)
        return figures
