"""Several envs behind one `step`: our own lean loop, or any Gymnasium vector env."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy import ndarray

from recurl.envs import masks, randomness, slips
from recurl.envs.checks import BadValue
from recurl.envs.infos import by_env, env_return, logged, mask_key, warn_of_other_masks
from recurl.envs.interrupts import guard
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.trials import EPISODE_START
from recurl.errors import RecurlError

_LATE_MASK = (
    "The env gives info['action_mask'] from step but not from reset. "
    "Give it from both, or set action_masks=False."
)
# For each vector env: which of its envs have just ended, and actions to send them.
_PENDING_RESETS: weakref.WeakKeyDictionary[Any, tuple[ndarray, Any]] = weakref.WeakKeyDictionary()


class Step(NamedTuple):
    """What B envs answered. Every array is new, and the caller's to keep."""

    observations: Arrays  # with "action_mask" and "episode_start" where the env has them
    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    success: dict[int, bool]  # by env, for the episodes that ended with info["is_success"]
    final: Arrays | None = None  # last observations of the envs that were reset within this step
    info: ndarray | None = None  # [B, keys of log_info]; NaN where an env gave none
    env_returns: dict[int, float] | None = None  # by env, for the episodes that ended with one
    absent: ndarray | None = None  # of teams: the columns with no agent, whose action was ignored
    teams: "Step | None" = None  # of teams: the same step env by env, with success and info

    @property
    def has_figures(self) -> bool:
        return self.info is not None or bool(self.env_returns) or self.teams is not None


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
        """`actions` are `Spaces.packed`. The answers of the `waiting` envs will not be used."""

    def close(self) -> None: ...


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
                slips.explain("reset", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            slips.check_answer("reset", answer)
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
                slips.explain("reset" if ended else "step", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            if type(answer) is not tuple or len(answer) != 5:
                slips.check_answer("step", answer)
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
        success, returns = {}, {}
        if type(infos[0]) is not dict:
            slips.check_answer("step", answers[0])
        for index in itertools.compress(range(self.size), self.ended):
            if type(info := infos[index]) is not dict:
                slips.check_answer("step", answers[index])
            if "is_success" in info:
                success[index] = bool(info["is_success"])
            if "episode" in info and (own := env_return(info)) is not None:
                returns[index] = own
        reward = _scalars("the reward", rewards, float)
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
            raise RecurlError(_LATE_MASK)
        return signals


class VectorEnvs:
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
        reward = _scalars("the reward", reward, float)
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
            last = info.get("final_info", {})
            own = by_env(last, mask_key(last) or "action_mask", self.size)
            final["action_mask"] = masks.of_envs(own, self._spaces)
        return final


def _own_mask(env: Env) -> Any:
    own = env.get_wrapper_attr("action_masks")
    return own() if callable(own) else own


def _scalars(name: str, values: Any, dtype: type) -> ndarray:
    try:
        array: ndarray = np.array(values, dtype)
        return array if array.ndim == 1 else array.reshape(len(values))
    except (TypeError, ValueError):
        for index, value in enumerate(values):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise BadValue(f"{name} must be one number, not {value!r:.80}", index) from None
        return np.array([np.asarray(value).item() for value in values], dtype)
