"""Stable-Baselines3's `VecEnv` as a Gymnasium vector env. That library is never imported here."""

import copy
import logging
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from recurl.envs.adapters.tensor import on_host
from recurl.errors import BadValue

logger = logging.getLogger("recurl")

_READ = ("action_mask", "is_success")  # of an info, recurl reads no more


def adapted(env: Any) -> Any:
    """`env`; if it is a `VecEnv` or a tensor env, in an adapter."""
    home = sys.modules.get("stable_baselines3.common.vec_env")
    return FromVecEnv(env) if home and isinstance(env, home.VecEnv) else on_host(env)


def layers(env: Any) -> list[Any]:
    """A `VecEnv`'s wrappers from the outermost inwards, and last the env that they wrap."""
    return [env, *layers(env.venv)] if "venv" in vars(env) else [env]


class FromVecEnv(VectorEnv):
    """A `VecEnv` resets within the step that ends an episode, and has one flag for all endings.

    Its info tells a time limit by "TimeLimit.truncated", and holds the "terminal_observation".
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self._resets = 0
        self._reset_info: object = None
        if any("ret_rms" in vars(layer) for layer in layers(env)):
            logger.warning(
                "The env has a VecNormalize: its statistics are not saved with the agent, and "
                "returns are reported as it scales them. Leave it out; recurl normalises by itself."
            )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed)
        observations = self.env.reset()
        return observations, _joined(self._reset_infos())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self.env.step(actions)
        ended, truncated = np.array(dones, bool), np.zeros(self.num_envs, bool)
        if not ended.any():
            return observations, rewards, ended, truncated, _joined(infos)
        finals, current, after_reset = {}, list(infos), self._reset_infos()
        for index in np.flatnonzero(ended).tolist():
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
            finals[index] = infos[index].get("terminal_observation")
            if finals[index] is None and truncated[index]:
                raise BadValue("a time limit came without info['terminal_observation']", index)
            if finals[index] is None:  # nothing bootstraps from it, so any will do
                finals[index] = _row(observations, index)
            current[index] = after_reset[index]
        info = _joined(current) | {"final_obs": finals, "final_info": _joined(infos)}
        return observations, rewards, ended & ~truncated, truncated, info

    def call(self, name: str, *arguments: Any) -> Sequence[Any]:
        """What each env's method answers, as in Gymnasium's own vector envs."""
        if name == "has_wrapper_attr":
            return [self.env.has_attr(*arguments)] * self.num_envs
        return self.env.env_method(name, *arguments)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def count_resets(self) -> int:
        """Grows if the envs were reset since the last call, by anyone, in whatever process."""
        latest = self._reset_infos()[0]
        self._resets, self._reset_info = self._resets + (latest is not self._reset_info), latest
        return self._resets

    def _reset_infos(self) -> Sequence[dict[str, Any]]:
        return layers(self.env)[-1].reset_infos  # a wrapper's own list stays empty

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the env here, which is the user's."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """By themselves wrappers cannot be copied, and `VecNormalize`'s copy loses its env."""
        originals = [self, *layers(self.env)[:-1]]
        memo |= {id(original): object.__new__(type(original)) for original in originals}
        for original in originals:
            for name, value in vars(original).items():
                own = value if name == "class_attributes" else copy.deepcopy(value, memo)
                vars(memo[id(original)])[name] = own
        return memo[id(self)]


def _joined(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each key's value for every env; None where an env gave none."""
    keys = [key for key in _READ if any(key in info for info in infos)]
    return {key: [info.get(key) for info in infos] for key in keys}


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {key: _row(part, index) for key, part in batch.items()}
    return tuple(_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]
