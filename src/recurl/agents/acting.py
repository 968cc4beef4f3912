"""Acting on observations that the caller supplies: `predict`, and the stateful actor."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State, shapes
from recurl.envs.checks import BadValue, ValueChecker, check_finite, read_mask
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.collector import Policy, history
from recurl.settings import Settings

PREV_ACTION = "recurl/prev_action"
EPISODES = "recurl/episodes"  # begun in the current trial


class Predictor:
    """A policy behind Stable-Baselines3's `predict` convention. It keeps no state itself."""

    def __init__(
        self, policy: Policy, spaces: Spaces, settings: Settings, expects_mask: bool
    ) -> None:
        self._policy, self._spaces, self._settings = policy, spaces, settings
        self._expects_mask = expects_mask
        self._checker = ValueChecker(spaces)

    def __call__(
        self, observation: Any, state: State | None, episode_start: Any, reward: Any, mask: Any
    ) -> tuple[Any, State]:
        spaces, settings = self._spaces, self._settings
        leaf = spaces.leaves[0]
        shape = np.shape(leaf.pick(observation))
        is_batch = len(shape) == len(leaf.shape) + 1 and shape[0] > 0
        batch = shape[0] if is_batch else 1
        inputs = spaces.flatten(observation, batch if is_batch else None)
        first = _per_env("episode_start", False if episode_start is None else episode_start, batch)
        first = first.astype(bool) | (state is None)
        state = self._resume(state, batch)

        carried = {}
        if settings.trial_episodes > 1:
            begun = state.pop(EPISODES).numpy()
            inputs["episode_start"], first = first, first & (begun % settings.trial_episodes == 0)
            carried[EPISODES] = torch.from_numpy(
                np.where(first, 1, begun + inputs["episode_start"])
            )
        if settings.prev_reward and reward is None and not first.all():
            raise RecurlError("This agent reads the previous reward: pass it as reward=.")
        reward = np.where(first, 0, _per_env("reward", 0 if reward is None else reward, batch))
        before = state.pop(PREV_ACTION).numpy() if settings.prev_action else spaces.no_action(batch)
        inputs |= history(settings, before, reward)
        try:
            self._checker.check(inputs)
            check_finite("the reward", reward)
            if mask is not None:
                inputs["action_mask"] = read_mask(mask, spaces, np.zeros(batch, bool))
        except BadValue as error:
            raise RecurlError(f"Env {error.index}: {error}.") from None

        if mask is None and self._expects_mask:
            message = "This agent was trained with action masks; pass action_mask= to obey one."
            warnings.warn(message, stacklevel=3)

        outputs, state = self._policy.read(inputs, state, first)
        action = self._policy.choose(outputs)
        if settings.prev_action:
            carried[PREV_ACTION] = torch.from_numpy(action)
        action = spaces.to_env(action)
        return action if is_batch else action[0], state | carried

    @torch.no_grad()
    def _resume(self, state: State | None, batch: int) -> State:
        """A shallow copy of `state`, checked; or the initial state."""
        initial = dict(self._policy.initial_state(batch))
        if self._settings.prev_action:
            initial[PREV_ACTION] = torch.from_numpy(self._spaces.no_action(batch))
        if self._settings.trial_episodes > 1:
            initial[EPISODES] = torch.zeros(batch, dtype=torch.int64)
        if state is not None and shapes(state) != shapes(initial):
            raise RecurlError(
                f"state must be what predict returned for {batch} env(s), {shapes(initial)}, or "
                f"None to start anew; got {shapes(state)}."
            )
        return {name: value.detach() for name, value in (state or initial).items()}


class Actor:
    """Keeps the memory between calls: `action = actor(obs)`, and `actor.reset()` with the env.

    For a batch of envs, pass `episode_start` with one flag each instead of calling `reset`.
    """

    def __init__(self, predictor: Callable[[], Predictor]) -> None:
        self.state: State | None = None
        self._predictor = predictor
        self._starting = False

    def reset(self) -> None:
        """The next observation starts an episode."""
        self._starting = True
        if self.state is not None and EPISODES not in self.state:  # a trial's memory goes on
            self.state = None

    def __call__(
        self,
        observation: Any,
        episode_start: Any = None,
        *,
        reward: Any = None,
        action_mask: Any = None,
    ) -> Any:
        """The action for a raw observation, or a batch; the keywords are `predict`'s."""
        start = True if self._starting else episode_start
        action, self.state = self._predictor()(observation, self.state, start, reward, action_mask)
        self._starting = False
        return action


def _per_env(name: str, value: Any, batch: int) -> ndarray:
    array = np.asarray(value, float)
    if array.ndim and array.size != batch:
        raise RecurlError(f"{name} needs one value for each of {batch} env(s), not {array.size}.")
    return np.resize(array, batch)
