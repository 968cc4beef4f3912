"""Stable-Baselines3's `VecEnv` as a Gymnasium vector env. That library is never imported here."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from recurl.envs.adapters.tensor import on_host
from recurl.errors import BadValue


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
        vec_env = sys.modules["stable_baselines3.common.vec_env"].VecEnv
        # SuperSuit's is a wrapper round a batch that has no `seed`, `has_attr` or `reset_infos`.
        self._is_bridge = not isinstance(layers(env)[-1], vec_env)
        self._resets = 0
        self._reset_info: object = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self._is_bridge:
            self.env.seed(seed)
        elif seed is not None and isinstance(inner := layers(self.env)[-1], VectorEnv):
            inner.reset(seed=seed)  # its generators run on through the next reset
        observations = self.env.reset()
        return observations, _joined(self._reset_infos())

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, dones, infos = self._step(actions)
        ended, truncated = np.array(dones, bool), np.zeros(self.num_envs, bool)
        if not ended.any():
            return observations, rewards, ended, truncated, _joined(infos)
        finals: list[Any] = [None] * self.num_envs
        lasts: list[dict[str, Any]] = [{}] * self.num_envs
        # SuperSuit's step has the reset's info over its own.
        after_reset, current = infos if self._is_bridge else self._reset_infos(), list(infos)
        for index in np.flatnonzero(ended).tolist():
            last = {k: v for k, v in infos[index].items() if k != "terminal_observation"}
            lasts[index] = {"final_info": last}
            truncated[index] = infos[index].get("TimeLimit.truncated", False)
            finals[index] = infos[index].get("terminal_observation")
            if finals[index] is None and truncated[index]:
                raise BadValue("a time limit came without info['terminal_observation']", index)
            if finals[index] is None:  # nothing bootstraps from it, so any will do
                finals[index] = list(iterate(self.observation_space, observations))[index]
            current[index] = after_reset[index]
        info = _joined(current) | _joined(lasts)
        return observations, rewards, ended & ~truncated, truncated, info | {"final_obs": finals}

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Sequence[Any]:
        """What each env's method answers, as in Gymnasium's own vector envs."""
        if name == "has_wrapper_attr":
            return [not self._is_bridge and self.env.has_attr(*arguments)] * self.num_envs
        return self.env.env_method(name, *arguments, **keywords)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for index, value in enumerate(values):  # its own would set it on the outermost wrapper
            self.env.env_method("set_wrapper_attr", name, value, indices=[index])

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def count_resets(self) -> int:
        """Grows if the envs were reset since the last call, by anyone, in whatever process."""
        latest = self._reset_infos()[0]
        self._resets, self._reset_info = self._resets + (latest is not self._reset_info), latest
        return self._resets

    def _step(self, actions: Any) -> Any:
        *wrappers, inner = layers(self.env)
        if not (self._is_bridge and isinstance(inner, VectorEnv)):
            return self.env.step(actions)
        wrappers[-1].venv = _WithTimeLimits(inner)
        try:
            return self.env.step(actions)
        finally:
            wrappers[-1].venv = inner

    def _reset_infos(self) -> Sequence[dict[str, Any]]:
        innermost = layers(self.env)[-2 if self._is_bridge else -1]  # wrappers' lists stay empty
        return innermost.reset_infos or [{}] * self.num_envs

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


class _WithTimeLimits:
    """SuperSuit's wrapper merges its batch's two flags into one, so this tells them in the info."""

    def __init__(self, batch: Any) -> None:
        self._batch, self.step_async = batch, batch.step_async

    def step_wait(self) -> Any:
        *answer, infos = self._batch.step_wait()
        for info, terminated, truncated in zip(infos, *answer[2:], strict=True):
            if truncated and not terminated and "terminal_observation" in info:
                info["TimeLimit.truncated"] = True
        return *answer, infos


def _joined(infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As a vector env's info: each key's value for every env, and under "_key" which gave one."""
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        joined[key] = [info.get(key) for info in infos]
        joined[f"_{key}"] = [key in info for info in infos]
    return joined
