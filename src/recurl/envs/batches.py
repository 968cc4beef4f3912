"""Several envs behind one `step`: our own lean loop, or any Gymnasium vector env."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy import ndarray

from recurl.envs.checks import BadValue
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.trials import EPISODE_START
from recurl.errors import RecurlError

_LATE_MASK = (
    "The env gives info['action_mask'] from step but not from reset. "
    "Give it from both, or set action_masks=False."
)


class Step(NamedTuple):
    """What B envs answered. Every array is new, and the caller's to keep."""

    observations: Arrays  # with "action_mask" and "episode_start" where the env has them
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    success: dict[int, bool]  # by env, for the episodes that ended with info["is_success"]
    final: Arrays | None = None  # last observations of the envs that were reset within this step


class Native(NamedTuple):
    """Envs that compiled code can step, from several threads at once on disjoint ranges.

    It is valid until the batch's next `native`, `reset` or `replay`, and not for a copy of it.
    `entry` is the address of `int64 entry(int64 data, int64 start, int64 stop)`, which steps the
    envs from `start` to before `stop` as `step` would. If it returns other than 0, call the
    batch's `explain_failure`. Every array is C-contiguous, and `entry` writes all but `actions`.
    """

    entry: int
    data: int
    actions: ndarray  # [B, *action_space.shape], in the space's own dtype and range
    observations: Arrays  # with "action_mask" where the env has one and it is in use
    reward: ndarray  # float64 [B]
    terminated: ndarray  # bool [B]
    truncated: ndarray  # bool [B]
    success: ndarray  # int8 [B]; -1 unless an episode has ended with info["is_success"]


class EnvBatch(Protocol):
    size: int
    resets_next_step: bool
    """An ended env spends its next step on a reset, ignoring the action. If false, see `final`."""

    def reset(self, seed: int) -> Arrays: ...
    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        """The answers of the `waiting` envs, whose episodes are over, will not be used."""

    def close(self) -> None: ...


class SerialEnvs:
    """Steps envs in turn. Unlike `SyncVectorEnv` it merges no infos and copies only once."""

    resets_next_step = True

    def __init__(
        self, envs: Sequence[Env], spaces: Spaces, use_masks: bool, first: int = 0
    ) -> None:
        self.envs, self.size, self._spaces = envs, len(envs), spaces
        self._first = first  # the index of `envs[0]`, if these are a share of more
        self.ended = [False] * self.size
        self._use_masks = use_masks and spaces.choices is not None
        self._mask_methods: list[Any] = []
        self._mask_in_info = False
        self._answers: list[tuple[Any, ...]] = []

    def reset(self, seed: int) -> Arrays:
        arrays, infos = self._allocate(), []
        for index, env in enumerate(self.envs):
            try:
                answer = env.reset(seed=seed + index)
            except Exception as error:
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
                raise RecurlError("The env's reset must return (observation, info).")
            self._write(arrays, index, answer[0])
            infos.append(answer[1])
        self.ended = [False] * self.size
        self._mask_in_info = self._use_masks and "action_mask" in infos[0]
        if self._use_masks and self.envs[0].has_wrapper_attr("action_masks"):
            self._mask_methods = [functools.partial(_own_mask, env) for env in self.envs]
        elif self._use_masks:
            _warn_of_plural(infos[0])
        return arrays | self._signals(infos)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        arrays, answers, leaf = self._allocate(), [], self._spaces.leaves[0]
        rows, shape, dtype = arrays[leaf.name], None if leaf.path else leaf.shape, leaf.dtype
        for index, (env, action, ended) in enumerate(
            zip(self.envs, actions, self.ended, strict=True)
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
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            if len(answer) != 5:
                raise RecurlError(
                    "The env's step must return (observation, reward, terminated, truncated, info)."
                )
            value = answer[0]  # copied at once: envs may share one array
            if type(value) is ndarray and value.shape == shape and value.dtype is dtype:
                rows[index] = value  # the usual case, with no call
            else:
                self._write(arrays, index, value)
            answers.append(answer)
        self._answers = answers
        _, rewards, terminations, truncations, infos = zip(*answers, strict=True)
        terminated = _scalars("terminated", terminations, bool)
        truncated = _scalars("truncated", truncations, bool)
        self.ended = (terminated | truncated).tolist()
        success = {
            index: bool(infos[index]["is_success"])
            for index, ended in enumerate(self.ended)
            if ended and "is_success" in infos[index]
        }
        reward = _scalars("the reward", rewards, float)
        return Step(arrays | self._signals(infos), reward, terminated, truncated, success)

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
        if self._mask_in_info:
            signals["action_mask"] = _masks([i.get("action_mask") for i in infos], self._spaces)
        elif self._mask_methods:
            signals["action_mask"] = _masks([get() for get in self._mask_methods], self._spaces)
        elif self._use_masks and "action_mask" in infos[0]:
            raise RecurlError(_LATE_MASK)
        return signals


class VectorEnvs:
    """A Gymnasium vector env, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv, spaces: Spaces, use_masks: bool) -> None:
        self.env, self.size, self._spaces = env, env.num_envs, spaces
        # The attribute first: up to Gymnasium 1.3 the metadata is shared by the env's class.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._use_masks = use_masks and spaces.choices is not None
        self._mask_source: str | None = None

    def reset(self, seed: int) -> Arrays:
        observations, info = self.env.reset(seed=seed)
        if not isinstance(info, dict):
            raise RecurlError("A vector env's info must be a dict; leave out DictInfoToList.")
        if self._use_masks and "action_mask" in info:
            self._mask_source = "info"
        elif self._use_masks and hasattr(self.env.unwrapped, "call"):
            has_method = self.env.unwrapped.call("has_wrapper_attr", "action_masks")
            self._mask_source = "method" if all(has_method) else None
        if self._use_masks and not self._mask_source:
            _warn_of_plural(info)
        return self._gather(observations, info)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        try:
            observations, reward, terminated, truncated, info = self.env.step(actions)
        except (EOFError, ConnectionError) as error:
            self._report_dead_workers(error)
            raise
        reward = _scalars("the reward", reward, float)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        arrays, final = self._gather(observations, info), None
        ended = terminated | truncated
        last_info = info.get("final_info", info)
        flags = _by_env(last_info, "is_success", self.size)
        success = {int(i): bool(flags[i]) for i in np.flatnonzero(ended) if flags[i] is not None}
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
        return Step(arrays, reward, terminated, truncated, success, final)

    def close(self) -> None:
        self.env.close()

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
        if self._mask_source == "info":
            arrays["action_mask"] = _masks(_by_env(info, "action_mask", self.size), self._spaces)
        elif self._mask_source == "method":
            masks = self.env.unwrapped.call("action_masks")  # type: ignore[attr-defined]
            arrays["action_mask"] = _masks(masks, self._spaces)
        elif self._use_masks and "action_mask" in info:
            raise RecurlError(_LATE_MASK)
        return arrays

    def _final(self, arrays: Arrays, info: dict[str, Any], ended: ndarray) -> Arrays:
        if "final_obs" not in info:
            raise RecurlError("A vector env with same-step autoreset must give info['final_obs'].")
        final = {name: array.copy() for name, array in arrays.items()}
        for index in np.flatnonzero(ended):  # the other rows may be None, or garbage
            for name, array in self._spaces.flatten(info["final_obs"][index], None).items():
                final[name][index] = array[0]
        if self._mask_source:  # a method would answer for the new episode: then allow all
            masks = _by_env(info.get("final_info", {}), "action_mask", self.size)
            final["action_mask"] = _masks(masks, self._spaces)
        return final


def _warn_of_plural(info: dict[str, Any]) -> None:
    if "action_masks" in info and "action_mask" not in info:
        warnings.warn("info['action_masks'] is not obeyed: name it 'action_mask'.", stacklevel=1)


def _own_mask(env: Env) -> Any:
    masks = env.get_wrapper_attr("action_masks")
    return masks() if callable(masks) else masks


def _scalars(name: str, values: Any, dtype: type) -> ndarray:
    try:
        array: ndarray = np.array(values, dtype)
        return array if array.ndim == 1 else array.reshape(len(values))
    except (TypeError, ValueError):
        for index, value in enumerate(values):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise BadValue(f"{name} must be one number, not {value!r:.80}", index) from None
        return np.array([np.asarray(value).item() for value in values], dtype)


def _by_env(info: dict[str, Any], key: str, size: int) -> list[Any]:
    """Each env's entry of a vector env's info; None where it gave none."""
    present = info.get(f"_{key}", [key in info] * size)
    return [info[key][index] if present[index] else None for index in range(size)]


def _masks(masks: Sequence[Any], spaces: Spaces) -> ndarray:
    """[B, flags]. A missing mask allows everything; a tuple has one part per action entry."""
    assert spaces.choices is not None
    flags = np.ones((len(masks), spaces.choices.sum()), bool)
    for index, mask in enumerate(masks):
        if mask is not None:
            flat = np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)
            if flat.size != flags.shape[1]:
                raise BadValue(
                    f"the action mask has {flat.size} flags, not {flags.shape[1]}", index
                )
            flags[index] = flat
    return flags
