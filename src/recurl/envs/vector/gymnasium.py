"""A Gymnasium vector env as a batch."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy import ndarray

from recurl.envs import api_checks, infos, layers, masks, randomness
from recurl.envs.adapters.tensor import OnHost, TensorEnvs
from recurl.envs.checks import scalars
from recurl.envs.infos import Infos, MaskReader, by_env
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.subprocesses import guard
from recurl.envs.vector.base import EnvBatch, Step
from recurl.errors import RecurlError

# For each vector env: which of its envs have just ended, and actions to send them.
_PENDING_RESETS: weakref.WeakKeyDictionary[Any, tuple[ndarray, Any]] = weakref.WeakKeyDictionary()


class GymnasiumEnvs(EnvBatch):
    """In any of the three autoreset modes. One that names none is read by what it shows."""

    def __init__(
        self, env: VectorEnv, spaces: Spaces, use_masks: bool, log_info: tuple[str, ...] = ()
    ) -> None:
        self.env, self.size, self._spaces, self._log_info = env, env.num_envs, spaces, log_info
        inner = env.unwrapped
        self._inner: Any = inner
        if isinstance(inner, SyncVectorEnv):
            randomness.require_distinct(inner.envs)
        if getattr(inner, "is_async", False) is True:
            raise RecurlError("An EnvPool must answer for all envs at once: leave out batch_size.")
        self._forgets_resets = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        self.uses_cores = isinstance(inner, AsyncVectorEnv)
        self._mode = api_checks.autoreset_mode(env)
        self.resets_next_step = self._mode in (None, AutoresetMode.NEXT_STEP)
        self._masks, self._ended = MaskReader(spaces, use_masks), np.zeros(self.size, bool)
        self._keys = {*masks.NAMES, *log_info, *infos.REPORTED, *infos.TIME_OUT, "final_info"}
        self._uninterrupted = guard(env)

    def reset(self, seed: int) -> Arrays:
        with self._uninterrupted():
            self._flush_resets()
            randomness.seed_vector_env(self.env, seed)
            observations, info = self.env.reset(seed=seed)
        if not isinstance(info, dict):
            raise RecurlError("A vector env's info must be a dict; leave out DictInfoToList.")
        self._ended, self.under_way = np.zeros(self.size, bool), info.get(infos.UNDER_WAY)
        own = by_env(info, self.size, masks.NAMES + masks.OTHER_NAMES)
        self._masks.find(own, self.env, lambda: self._has_members("action_masks"))
        with self._uninterrupted():
            return self._observed(observations, own)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        with self._uninterrupted():
            try:
                answer = self.env.step(self._spaces.unpacked(actions))
            except (EOFError, ConnectionError) as error:
                self._report_dead_workers(error)
                raise
            step = self._read(*answer)
        if self._forgets_resets and self.resets_next_step:
            ended = np.flatnonzero(self._ended)
            _PENDING_RESETS[self._inner] = ended, self._spaces.one_by_one(actions)
        return step

    def close(self) -> None:
        self.env.close()

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if self._has_members(name):
            with self._uninterrupted():
                return list(self._inner.call(name, *arguments, **keywords))
        own = layers.get_attr(self.env, name)
        return [own(*arguments, **keywords) if callable(own) else own] * self.size

    def get_attr(self, name: str) -> list[Any]:
        if self._has_members(name):
            return self.call("get_wrapper_attr", name)
        return [layers.get_attr(self.env, name)] * self.size

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        if self._has_members(name):
            with self._uninterrupted():
                self._inner.set_attr(name, list(values))
        else:
            layers.set_attr(self.env, name, api_checks.one_for_all(name, values))

    def for_training(self, on_device: bool) -> EnvBatch:
        if not isinstance(self.env, OnHost):
            return self
        self.env.tensors.keeps_episodes = True
        tensors = TensorEnvs(self.env.tensors, self._spaces, self._masks.is_on, self._log_info)
        return tensors if on_device else self

    def _read(self, observations: Any, reward: Any, *flags_and_info: Any) -> Step:
        *flags, info = flags_and_info
        reward = scalars("the reward", reward, float)
        terminated, truncated = (scalars("an episode's end", flag, bool) for flag in flags)
        ended = terminated | truncated
        current = by_env(info, self.size, None if self.gives_infos else self._keys)
        lasts = [_of_step(own) for own in current] if "final_info" in info else current
        for index in np.flatnonzero(terminated).tolist():
            if infos.is_time_out(lasts[index], True):
                terminated[index], truncated[index] = False, True
        finals = infos.first_of(info, infos.FINAL_OBSERVATION) if ended.any() else None
        self._check_mode(finals is not None, (reward != 0) | ended)

        arrays, self._ended = self._observed(observations, current), ended
        step = Step(
            arrays, reward, terminated, truncated, infos=lasts if self.gives_infos else None
        )
        step = step._replace(report=infos.report(lasts, ended.tolist(), self._log_info))
        if not ended.any():
            return step
        if self._mode is AutoresetMode.DISABLED:
            observations, after = self.env.reset(options={"reset_mask": ended.copy()})
            fresh = self._observed(observations, by_env(after, self.size, masks.NAMES))
            for name, array in fresh.items():
                array[~ended] = arrays[name][~ended]
            final = arrays if finals is None else self._final(step, info, lasts)
            return step._replace(observations=fresh, restarted=ended, final=final)
        if self.resets_next_step:  # an env inside may still have reset itself
            return (
                step
                if finals is None
                else step._replace(observations=self._final(step, info, lasts))
            )
        if finals is None:
            raise RecurlError("A vector env with same-step autoreset must give info['final_obs'].")
        final = self._final(step, info, lasts) | self._masks.read(lasts, None)
        return step._replace(restarted=ended, final=final)

    def _check_mode(self, has_finals: bool, has_played: ndarray) -> None:
        is_gymnasiums = isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv)
        if is_gymnasiums or not self.resets_next_step:
            return
        if has_finals and self._mode is None:
            self._mode, self.resets_next_step = AutoresetMode.SAME_STEP, False
            self.corrections += 1
        elif has_finals or (self._mode is None and (has_played & self._ended).any()):
            raise api_checks.undeclared_reset()

    def _observed(self, observations: Any, own: Infos) -> Arrays:
        masks = self._masks.read(own, getattr(self._inner, "call", None))
        return self._spaces.flatten(observations, self.size) | masks

    def _final(self, step: Step, info: dict[str, Any], lasts: Infos) -> Arrays:
        """The step's observations, with the final ones of `info` for the envs that have ended."""
        final = {name: array.copy() for name, array in step.observations.items()}
        own = by_env(info, self.size, infos.FINAL_OBSERVATION)
        for index in np.flatnonzero(self._ended).tolist():  # other rows may hold anything
            # The env's own is the right one, if it has reset itself inside the vector env.
            last = infos.first_of(lasts[index], infos.FINAL_OBSERVATION[1:])
            last = infos.first_of(own[index], infos.FINAL_OBSERVATION) if last is None else last
            if last is not None or self._mode is AutoresetMode.SAME_STEP:
                for name, array in self._spaces.flatten(last, None).items():
                    final[name][index] = array[0]
        return final

    def _has_members(self, name: str) -> bool:
        """Whether the envs are objects of their own, with `name`; or a worker would die of it."""
        call = getattr(self._inner, "call", None)
        with self._uninterrupted():
            return call is not None and all(call("has_wrapper_attr", name))

    def _flush_resets(self) -> None:
        """Without shared memory, Gymnasium's workers keep a pending autoreset across `reset`."""
        if self._forgets_resets and (pending := _PENDING_RESETS.pop(self._inner, None)):
            for index in pending[0]:
                pipe = self._inner.parent_pipes[index]
                pipe.send(("step", pending[1][index]))
                pipe.recv()

    def _report_dead_workers(self, error: Exception) -> None:
        """All that `AsyncVectorEnv` says of a killed worker is that its pipe broke."""
        for index, worker in enumerate(getattr(self._inner, "processes", ())):
            worker.join(0.05)
            if worker.exitcode:
                raise RecurlError(
                    f"The worker of env {index} died with exit code {worker.exitcode}. "
                    "Step that env alone to see why; -9 often means that memory ran out."
                ) from error


def _of_step(info: Any) -> Any:
    """One env's info from its step, and not from a reset that followed it."""
    if not isinstance(last := info.get("final_info"), dict):
        return info
    # A vector env's wrapper puts this one outside.
    return {"episode": info["episode"]} | last if info.get("episode") is not None else last
