"""Envs that are stepped in turn, in this process."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from numpy import ndarray

from recurl.envs import api_checks, masks, randomness
from recurl.envs.infos import env_return, logged, mask_key, warn_of_other_masks
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.trials import EPISODE_START
from recurl.envs.vector.base import LATE_MASK, Step, scalars
from recurl.errors import BadValue, RecurlError


class SerialEnvs:
    """Steps envs in turn. Unlike `SyncVectorEnv` it merges no infos and copies only once."""

    resets_next_step = True

    def __init__(
        self,
        envs: Sequence[Env],
        spaces: Spaces,
        use_masks: bool,
        first: int = 0,
        log_info: tuple[str, ...] = (),
    ) -> None:
        self.envs, self.size, self._spaces = envs, len(envs), spaces
        self._first = first  # the index of `envs[0]`, if these are a share of more
        self.ended = [False] * self.size
        self._use_masks = use_masks and spaces.choices is not None
        self._mask_methods: list[Any] = []
        self._mask_key: str | None = None
        self._log_info, self._is_new = log_info, True
        self._answers: list[tuple[Any, ...]] = []

    def reset(self, seed: int) -> Arrays:
        arrays, infos = self._allocate(), []
        for index, env in enumerate(self.envs):
            randomness.seed_env(env, seed + index)
            try:
                answer = env.reset(seed=seed + index)
            except Exception as error:
                api_checks.explain("reset", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            api_checks.check_answer("reset", answer)
            self._write(arrays, index, answer[0])
            infos.append(answer[1])
        self.ended = [False] * self.size
        self._mask_key = mask_key(infos[0]) if self._use_masks else None
        if self._use_masks and self.envs[0].has_wrapper_attr("action_masks"):
            self._mask_methods = [functools.partial(_own_mask, env) for env in self.envs]
        elif self._use_masks and not (self._mask_key or self._spaces.mask_leaves):
            warn_of_other_masks(infos[0], self.envs[0], self._spaces.flags_under())
        if self._is_new:
            self._is_new = False
            randomness.warn_of_own_generators(self.envs)
        return arrays | self._signals(infos)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        arrays, answers, leaf = self._allocate(), [], self._spaces.leaves[0]
        rows, shape, dtype = arrays[leaf.name], None if leaf.path else leaf.shape, leaf.dtype
        for index, (env, action, ended) in enumerate(
            zip(self.envs, self._spaces.one_by_one(actions), self.ended, strict=True)
        ):
            try:
                if waiting is not None and waiting[index]:
                    answer = self._answers[index]
                elif ended:
                    observation, info = env.reset()
                    answer = observation, 0.0, False, False, info
                else:
                    answer = env.step(action)
            except Exception as error:
                api_checks.explain("reset" if ended else "step", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            if type(answer) is not tuple or len(answer) != 5:
                api_checks.check_answer("step", answer)
            value = answer[0]  # copied at once: envs may share one array
            if type(value) is ndarray and value.shape == shape and value.dtype is dtype:
                rows[index] = value  # the usual case, with no call
            else:
                self._write(arrays, index, value)
            answers.append(answer)
        self._answers = answers
        _, rewards, terminations, truncations, infos = zip(*answers, strict=True)
        terminated = scalars("terminated", terminations, bool)
        truncated = scalars("truncated", truncations, bool)
        self.ended = (terminated | truncated).tolist()
        success, returns = {}, {}
        if type(infos[0]) is not dict:
            api_checks.check_answer("step", answers[0])
        for index in itertools.compress(range(self.size), self.ended):
            if type(info := infos[index]) is not dict:
                api_checks.check_answer("step", answers[index])
            if "is_success" in info:
                success[index] = bool(info["is_success"])
            if "episode" in info and (own := env_return(info)) is not None:
                returns[index] = own
        reward = scalars("the reward", rewards, float)
        figures = logged(infos, self._log_info) if self._log_info else None
        arrays |= self._signals(infos)
        return Step(arrays, reward, terminated, truncated, success, None, figures, returns or None)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _allocate(self) -> Arrays:
        leaves = self._spaces.leaves
        return {leaf.name: np.empty((self.size, *leaf.shape), leaf.dtype) for leaf in leaves}

    def _write(self, arrays: Arrays, index: int, observation: Any) -> None:
        try:
            for leaf in self._spaces.leaves:
                value = leaf.pick(observation) if leaf.path else observation
                is_plain = type(value) is ndarray and value.shape == leaf.shape
                is_plain = is_plain and (value.dtype == leaf.dtype or leaf.dtype.kind == "f")
                arrays[leaf.name][index] = value if is_plain else leaf.read(value, leaf.shape)
        except RecurlError as error:
            raise BadValue(str(error).rstrip("."), index) from None

    def _signals(self, infos: Sequence[dict[str, Any]]) -> Arrays:
        signals = {}
        if EPISODE_START in infos[0]:
            signals["episode_start"] = np.array([info[EPISODE_START] for info in infos])
        if key := self._mask_key:
            signals["action_mask"] = masks.of_envs([info.get(key) for info in infos], self._spaces)
        elif methods := self._mask_methods:
            signals["action_mask"] = masks.of_envs([get() for get in methods], self._spaces)
        elif self._use_masks and ("action_mask" in infos[0] or "action_masks" in infos[0]):
            raise RecurlError(LATE_MASK)
        return signals


def _own_mask(env: Env) -> Any:
    own = env.get_wrapper_attr("action_masks")
    return own() if callable(own) else own
