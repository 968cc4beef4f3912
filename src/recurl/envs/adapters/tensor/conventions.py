"""One `step` for the several conventions of tensor envs. It never reads a tensor's values."""

import inspect
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

from recurl.envs import api_checks, infos
from recurl.envs.adapters.tensor.values import (
    checked,
    is_tensor,
    loaded_torch,
    space_of,
    tensors_in,
)
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError

if TYPE_CHECKING:
    from torch import Tensor


class TensorStep(NamedTuple):
    """What B envs answered. The tensors are new, and the caller's to keep; `extras` are not."""

    observations: dict[str, "Tensor"]  # by the names of the leaves
    reward: "Tensor"
    terminated: "Tensor"
    truncated: "Tensor"  # and not terminated
    final: dict[str, "Tensor"] | None  # from before the reset; only ended envs' rows count
    success: "Tensor | None"
    extras: Mapping[str, Any]
    log: dict[str, Any]  # what the env asks to have logged


class TensorAdapter:
    """`step(actions)` of `env` returns one of these, after resetting the envs that have ended:

        observations, rewards, dones, extras                    rsl_rl
        observations, privileged, rewards, dones, extras        rsl_rl 1 and legged_gym
        observations, rewards, terminated, truncated, extras    Isaac Lab

    Only a Gymnasium vector env may reset a step later.
    """

    def __init__(self, env: Any, first: Any) -> None:
        """`first` is what `observe` gave."""
        self.env, size = env, attribute(env, "num_envs")
        if not isinstance(size, numbers.Integral) or int(size) < 1:
            raise RecurlError(f"The env's num_envs must be a whole number above 0, not {size!r}.")
        self.size = int(size)
        observation = space_of(first, self.size)
        if isinstance(env, VectorEnv):
            observation = env.single_observation_space
        self.spaces = Spaces(observation, _action_space(env))
        if not self.spaces.is_plain:
            raise RecurlError(
                "A tensor env's actions must be a float Box, Discrete, MultiDiscrete or "
                f"MultiBinary, not {self.spaces.action}."
            )
        self.device = tensors_in(first)[0].device
        self.mode = _autoreset_mode(env)  # None until a vector env that names none has shown it
        self.keeps_episodes = False
        """Whether the next `reset` leaves the episodes' lengths as the user has staggered them."""
        self._action_shape = self.size, *_action_shape(env, self.spaces.action)
        self._is_finite = getattr(attribute(env, "cfg"), "is_finite_horizon", False) is True
        self._mask_method = attribute(env, "action_masks")
        self._dtypes = {x.name: self.tensor(np.empty(0, x.dtype)).dtype for x in self.spaces.leaves}

    @property
    def resets_next_step(self) -> bool:
        return self.mode is not AutoresetMode.SAME_STEP

    def tensor(self, array: np.ndarray) -> "Tensor":
        """A copy on the env's device."""
        return loaded_torch().tensor(array, device=self.device)

    def reset(self, seed: int) -> tuple[dict[str, "Tensor"], Mapping[str, Any], np.ndarray | None]:
        """The observations, the extras, and which envs stand within an episode, if any does."""
        env, answer = self.env, None
        lengths = _staggered_lengths(env) if self.keeps_episodes else None
        is_readable, self.keeps_episodes = hasattr(env, "get_observations"), False
        under_way = None if lengths is None else lengths.numpy(force=True).ravel() > 0
        if lengths is None or not is_readable:
            answer, has_begun = self._begin_episodes(seed)
            _put_back(env, lengths)
            under_way = under_way if has_begun else np.ones(self.size, bool)
        is_pair = isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)
        extras = answer[1] if is_pair else attribute(env, "extras")  # type: ignore[index]
        observations = self._leaves(observe(env) if is_readable else _first(answer))
        return (
            observations,
            self._with_mask(extras if isinstance(extras, Mapping) else {}),
            under_way,
        )

    def step(self, actions: "Tensor") -> TensorStep:
        """`actions` [B, ...] are in the env's own range and dtype."""
        answer = self.env.step(actions.reshape(self._action_shape))
        is_sequence = isinstance(answer, tuple | list)
        if not (is_sequence and len(answer) in (4, 5) and isinstance(answer[-1], Mapping)):
            kinds = [type(part).__name__ for part in (answer if is_sequence else [answer])]
            raise RecurlError(
                "A tensor env's step must return (observations, rewards, dones, extras) or "
                "(observations, rewards, terminated, truncated, extras), where extras is a dict; "
                f"got ({', '.join(kinds):.80})."
            )
        observations, *middle, extras = answer
        if len(middle) == 3 and hasattr(self.env, "get_privileged_observations"):
            observations = _groups(observations, {"critic": middle.pop(0)})
        elif len(middle) == 2:
            observations = _groups(observations, extras.get("observations"))
        reward = self._each("the rewards", middle[0]).float().clone()
        final = infos.first_of(extras, infos.FINAL_OBSERVATION)
        success = extras.get("is_success")
        is_gymnasiums = isinstance(self.env, VectorEnv)  # whose "episode" has a row for every env
        log = extras.get("log", None if is_gymnasiums else extras.get("episode"))
        if final is not None and self.resets_next_step:
            if self.mode is not None:
                raise api_checks.undeclared_reset()
            self.mode = AutoresetMode.SAME_STEP
        return TensorStep(
            self._leaves(observations),
            reward,
            *self._endings(middle[1:], extras),
            None if final is None else self._leaves(final, "final_"),
            None if success is None else self._each("extras['is_success']", success) != 0,
            self._with_mask(extras),
            {str(k).lstrip("/"): v for k, v in log.items()} if isinstance(log, Mapping) else {},
        )

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    def _with_mask(self, extras: Mapping[str, Any]) -> Mapping[str, Any]:
        own = None if infos.mask_key(extras) else self._mask_method
        return extras if own is None else {**extras, "action_mask": own() if callable(own) else own}

    def _endings(self, flags: list[Any], extras: Mapping[str, Any]) -> tuple["Tensor", "Tensor"]:
        if len(flags) == 2:
            terminated = self._each("terminated", flags[0]) != 0
            truncated = (self._each("truncated", flags[1]) != 0) & ~terminated
            done = terminated | truncated
        else:
            done = self._each("the dones", flags[0]) != 0
            truncated = done & False
        if (flagged := infos.first_of(extras, infos.TIME_OUT)) is not None:
            # Only with `done`: legged_gym's flags stand until the next reset.
            truncated = truncated | (done & (self._each("extras['time_outs']", flagged) != 0))
        truncated = truncated & (not self._is_finite)
        return done & ~truncated, truncated

    def _each(self, name: str, value: Any) -> "Tensor":
        if checked(name, value).shape not in ((self.size,), (self.size, 1)):
            raise RecurlError(f"{name} must have shape ({self.size},), not {tuple(value.shape)}.")
        return value.detach().reshape(self.size).to(self.device)

    def _leaves(self, observations: Any, prefix: str = "") -> dict[str, "Tensor"]:
        """Copies, since envs write into the same buffers at every step."""
        leaves = {}
        for leaf in self.spaces.leaves:
            name, shape = prefix + leaf.name, (self.size, *leaf.shape)
            try:
                value = leaf.pick(observations)
            except RecurlError:
                raise RecurlError(f"{name} is missing; the first observations had it.") from None
            if checked(name, value).shape != shape:
                raise RecurlError(f"{name} must have shape {shape}, not {tuple(value.shape)}.")
            leaves[leaf.name] = value.detach().to(self.device, self._dtypes[leaf.name], copy=True)
        return leaves

    def _begin_episodes(self, seed: int) -> tuple[Any, bool]:
        """The answer of `reset`, if the env has one; and whether all episodes are now new."""
        env, reset = self.env, getattr(self.env, "reset", None)
        if reset and _takes(reset, seed=seed):
            return reset(seed=seed), True
        if _takes(getattr(env, "seed", None), seed):
            env.seed(seed)
        if reset and _takes(reset):
            return reset(), True
        return None, self._run_out_of_time()

    def _run_out_of_time(self) -> bool:
        """rsl_rl's envs need have no `reset`, but they let their episodes' lengths be set."""
        env, idle = self.env, self.spaces.to_env(self.spaces.no_action(self.size))
        if not (hasattr(env, "episode_length_buf") and hasattr(env, "max_episode_length")):
            return False
        if not env.episode_length_buf.any():
            return True
        for margin in (1, 0):  # an episode ends at the limit, or just past it
            lengths = env.episode_length_buf * 0 + env.max_episode_length - margin
            env.episode_length_buf = lengths.to(env.episode_length_buf)
            step = self.step(self.tensor(idle))
            if (step.terminated | step.truncated).all():
                return True
        return False


def attribute(env: Any, name: str) -> Any:
    """The env's own, or that of the env inside its Gymnasium wrappers; or None."""
    find = getattr(env, "get_wrapper_attr", None)
    try:
        return find(name) if find else getattr(env, name)
    except AttributeError:
        return None


def observe(env: Any) -> Any:
    """A batch of observations as the env gives them. One that cannot just be asked is reset."""
    if not hasattr(env, "get_observations"):
        lengths, observations = _staggered_lengths(env), _first(env.reset())
        _put_back(env, lengths)
        return observations
    answer = env.get_observations()
    if isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping):
        return _groups(answer[0], answer[1].get("observations"))
    privileged = getattr(env, "get_privileged_observations", lambda: None)()
    return _groups(answer, {"critic": privileged})


def _staggered_lengths(env: Any) -> "Tensor | None":
    lengths = attribute(env, "episode_length_buf")
    return lengths.clone() if is_tensor(lengths) and lengths.any() else None


def _put_back(env: Any, lengths: "Tensor | None") -> None:
    """After a reset, as rsl_rl's `init_at_random_ep_len` staggers the time-outs."""
    if lengths is not None:
        attribute(env, "episode_length_buf").copy_(lengths)


def _first(answer: Any) -> Any:
    return answer[0] if isinstance(answer, tuple) and len(answer) == 2 else answer


def _groups(observations: Any, others: Mapping[str, Any] | None) -> Any:
    """Before its version 3, rsl_rl passed the groups other than the policy's on the side."""
    if isinstance(observations, Mapping) or others is None:
        return observations
    given = {name: group for name, group in others.items() if group is not None}
    return given | {"policy": observations} if given else observations


def _action_space(env: Any) -> Space:
    if isinstance(space := attribute(env, "single_action_space"), Space):
        return space
    if not isinstance(count := attribute(env, "num_actions"), numbers.Integral) or int(count) < 1:
        raise RecurlError(
            "A tensor env must set num_actions to a whole number above 0, or single_action_space "
            "to one of gymnasium.spaces."
        )
    return Box(-np.inf, np.inf, (int(count),), np.float32)


def _action_shape(env: Any, space: Space) -> tuple[int, ...]:
    """Isaac Lab's envs, each a `gymnasium.Env`, and rsl_rl's take a Discrete action as [B, 1]."""
    is_column = isinstance(env, Env) or attribute(env, "num_actions") == 1
    return (1,) if isinstance(space, Discrete) and is_column else tuple(space.shape or ())


def _autoreset_mode(env: Any) -> AutoresetMode | None:
    mode = api_checks.autoreset_mode(env) if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
    if mode is AutoresetMode.DISABLED:
        raise RecurlError("A tensor env must reset its ended envs by itself: turn autoreset on.")
    return mode


def _takes(method: Any, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(method).bind(*arguments, **keywords)
    except (TypeError, ValueError):
        return False
    return True
