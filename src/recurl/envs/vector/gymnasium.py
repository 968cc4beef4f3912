"""A Gymnasium vector env as a batch."""

import weakref
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy import ndarray

from recurl.envs import masks, randomness
from recurl.envs.infos import by_env, env_return, logged, mask_key, warn_of_other_masks
from recurl.envs.interrupts import guard
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.base import LATE_MASK, Step, scalars
from recurl.errors import RecurlError

# For each vector env: which of its envs have just ended, and actions to send them.
_PENDING_RESETS: weakref.WeakKeyDictionary[Any, tuple[ndarray, Any]] = weakref.WeakKeyDictionary()


class GymnasiumEnvs:
    """A Gymnasium vector env, in any of its three autoreset modes."""

    def __init__(
        self, env: VectorEnv, spaces: Spaces, use_masks: bool, log_info: tuple[str, ...] = ()
    ) -> None:
        self.env, self.size, self._spaces, self._log_info = env, env.num_envs, spaces, log_info
        inner = env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            randomness.require_distinct(inner.envs)
        if getattr(inner, "is_async", False) is True:
            raise RecurlError("An EnvPool must answer for all envs at once: leave out batch_size.")
        self._forgets_resets = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        # The attribute first: up to Gymnasium 1.3 the metadata is shared by the env's class.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._use_masks = use_masks and spaces.choices is not None
        self._mask_source: str | None = None
        self._uninterrupted = guard(env)

    def reset(self, seed: int) -> Arrays:
        with self._uninterrupted():
            return self._reset(seed)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        with self._uninterrupted():
            return self._step(actions)

    def _reset(self, seed: int) -> Arrays:
        self._flush_resets()
        randomness.seed_vector_env(self.env, seed)
        observations, info = self.env.reset(seed=seed)
        if not isinstance(info, dict):
            raise RecurlError("A vector env's info must be a dict; leave out DictInfoToList.")
        if self._use_masks and (key := mask_key(info)):
            self._mask_source = key
        elif self._use_masks and hasattr(self.env.unwrapped, "call"):
            has_method = self.env.unwrapped.call("has_wrapper_attr", "action_masks")
            self._mask_source = "method" if all(has_method) else None
        if self._use_masks and not (self._mask_source or self._spaces.mask_leaves):
            warn_of_other_masks(info, self.env, self._spaces.flags_under())
        return self._gather(observations, info)

    def _step(self, actions: ndarray) -> Step:
        given = self._spaces.unpacked(actions)
        try:
            observations, reward, terminated, truncated, info = self.env.step(given)
        except (EOFError, ConnectionError) as error:
            self._report_dead_workers(error)
            raise
        reward = scalars("the reward", reward, float)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        arrays, final = self._gather(observations, info), None
        ended = terminated | truncated
        if self._forgets_resets and self.resets_next_step:
            _PENDING_RESETS[self.env.unwrapped] = (
                np.flatnonzero(ended),
                self._spaces.one_by_one(actions),
            )
        success, returns = {}, {}
        if ended.any():
            lasts = self._of_step(info, ("is_success", "episode"))
            for index in np.flatnonzero(ended).tolist():
                if (flag := lasts[index]["is_success"]) is not None:
                    success[index] = bool(flag)
                if (own := env_return(lasts[index])) is not None:
                    returns[index] = own
        keys = self._log_info
        figures = logged(self._of_step(info, keys), keys) if keys else None
        if self.resets_next_step and ended.any() and "final_obs" in info:
            raise RecurlError(
                "This vector env resets within the step that ends an episode, but does not say "
                "so. Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP."
            )
        if ended.any() and self._mode is AutoresetMode.SAME_STEP:
            final = self._final(arrays, info, ended)
        elif ended.any() and self._mode is AutoresetMode.DISABLED:
            fresh = self._gather(*self.env.reset(options={"reset_mask": ended.copy()}))
            final, arrays = arrays, {name: array.copy() for name, array in arrays.items()}
            for name, array in arrays.items():
                array[ended] = fresh[name][ended]
        return Step(arrays, reward, terminated, truncated, success, final, figures, returns or None)

    def close(self) -> None:
        self.env.close()

    def _of_step(self, info: dict[str, Any], keys: tuple[str, ...]) -> list[dict[str, Any]]:
        """These `keys` of each env's info from the step, and not from a reset that followed it."""
        columns = {key: by_env(info, key, self.size) for key in keys}
        if isinstance(final := info.get("final_info"), dict):
            was_reset = np.flatnonzero(info.get("_final_info", [True] * self.size))
            for key, column in columns.items():
                if key in final or key != "episode":  # a vector wrapper puts that one outside
                    lasts = by_env(final, key, self.size)
                    for index in was_reset:
                        column[index] = lasts[index]
        return [{key: columns[key][index] for key in keys} for index in range(self.size)]

    def _flush_resets(self) -> None:
        """Without shared memory, Gymnasium's workers keep a pending autoreset across `reset`."""
        if self._forgets_resets and (pending := _PENDING_RESETS.pop(self.env.unwrapped, None)):
            for index in pending[0]:
                pipe = self.env.unwrapped.parent_pipes[index]  # type: ignore[attr-defined]
                pipe.send(("step", pending[1][index]))
                pipe.recv()

    def _report_dead_workers(self, error: Exception) -> None:
        """All that `AsyncVectorEnv` says of a killed worker is that its pipe broke."""
        for index, worker in enumerate(getattr(self.env.unwrapped, "processes", ())):
            worker.join(0.05)
            if worker.exitcode:
                raise RecurlError(
                    f"The worker of env {index} died with exit code {worker.exitcode}. "
                    "Step that env alone to see why; -9 often means that memory ran out."
                ) from error

    def _gather(self, observations: Any, info: dict[str, Any]) -> Arrays:
        arrays = self._spaces.flatten(observations, self.size)
        if self._mask_source == "method":
            own = self.env.unwrapped.call("action_masks")  # type: ignore[attr-defined]
            arrays["action_mask"] = masks.of_envs(own, self._spaces)
        elif key := self._mask_source:
            arrays["action_mask"] = masks.of_envs(by_env(info, key, self.size), self._spaces)
        elif self._use_masks and mask_key(info):
            raise RecurlError(LATE_MASK)
        return arrays

    def _final(self, arrays: Arrays, info: dict[str, Any], ended: ndarray) -> Arrays:
        if "final_obs" not in info:
            raise RecurlError("A vector env with same-step autoreset must give info['final_obs'].")
        final = {name: array.copy() for name, array in arrays.items()}
        for index in np.flatnonzero(ended):  # the other rows may be None, or garbage
            for name, array in self._spaces.flatten(info["final_obs"][index], None).items():
                final[name][index] = array[0]
        if self._mask_source:  # a method would answer for the new episode: then allow all
            last = info.get("final_info", {})
            own = by_env(last, mask_key(last) or "action_mask", self.size)
            final["action_mask"] = masks.of_envs(own, self._spaces)
        return final
