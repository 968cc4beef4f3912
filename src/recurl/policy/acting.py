"""Acting on observations that the caller supplies: `predict`, and the stateful actor."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State, shapes
from recurl.envs.adapters.tensor.values import to_numpy
from recurl.envs.checks import ValueChecker, check_finite, check_observed_mask, read_mask
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError
from recurl.ops.backend import in_float32
from recurl.policy.policy import EPISODES, Policy, sent_by_value

CRITIC = "recurl/critic/"  # how the keys begin that `inspect` adds to a state


@torch.no_grad()
def predict(
    policy: Policy,
    observation: Any,
    state: State | None,
    episode_start: Any,
    reward: Any,
    mask: Any,
) -> tuple[Any, State]:
    """`Policy.step` behind Stable-Baselines3's convention, with checks, in the env's own terms."""
    spaces = policy.spaces
    if type(observation) is not ndarray:  # it may hold tensors, as may the rest then
        given = observation, episode_start, reward, mask
        observation, episode_start, reward, mask = map(to_numpy, given)
    size = batch_size(spaces, observation)
    inputs, batch = spaces.flatten(observation, size), size or 1
    start = _per_env("episode_start", False if episode_start is None else episode_start, batch)
    initial = policy.initial_state(batch) | policy.nothing_carried(batch)
    if state is None and initial and episode_start is not None and not start.all():
        warnings.warn(
            "state is None in the middle of an episode, so the memory starts anew. Pass the state "
            "that the last call returned.",
            stacklevel=4,
        )
    start = start.astype(bool) | (state is None)
    state = _checked(state, initial, batch)

    first = start
    if EPISODES in state:
        first = start & (state[EPISODES].numpy() % policy.history.trial_episodes == 0)
    if policy.history.prev_reward and reward is None and not first.all():
        raise RecurlError("This agent reads the previous reward: pass it as reward=.")
    reward = np.where(first, 0, _per_env("reward", 0 if reward is None else reward, batch))
    try:
        ValueChecker(spaces).check(inputs)
        check_finite("the reward", reward)
        if mask is not None:
            inputs["action_mask"] = read_mask(mask, spaces, np.zeros(batch, bool))
        check_observed_mask(inputs, spaces, np.zeros(batch, bool))
    except BadValue as error:
        raise RecurlError(f"Env {error.index}: {error}.") from None
    if mask is None and policy.preprocessor.has_seen_masks and not spaces.mask_leaves:
        raise RecurlError(
            "This agent was trained with action masks, so it has not learned to avoid forbidden "
            "actions. Pass the env's mask as action_mask=, or all ones to allow every action."
        )

    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    with in_float32(policy.network.device):
        action, state = policy.step(
            tensors, state, torch.from_numpy(start), torch.tensor(reward).float()
        )
    packed = spaces.packed(action.numpy())
    return spaces.unpacked(packed) if size else spaces.one_by_one(packed)[0], state


def batch_size(spaces: Spaces, observation: Any) -> int | None:
    """How many observations these are; None for a single one."""
    leaf = spaces.leaves[0]
    shape = spaces.first_shape(observation)
    return shape[0] if len(shape) == len(leaf.shape) + 1 and shape[0] > 0 else None


def _checked(state: State | None, initial: State, batch: int) -> State:
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if not name.startswith(CRITIC)}
    if state is not None and shapes(state) != shapes(initial):
        raise RecurlError(
            f"state must be what predict returned for {batch} env(s), {shapes(initial)}, or "
            f"None to start anew; got {shapes(state)}."
        )
    return state or initial


class Actor:
    """Keeps the memory between calls: `action = actor(obs)`, and `actor.reset()` with the env.

    For a batch of envs, pass `episode_start` with one flag each instead of calling `reset`.
    """

    def __init__(self, policy: Policy, on_step: Callable[[], None] | None = None) -> None:
        self.state: State | None = None
        self._policy, self._on_step = policy, on_step
        self._starting = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_step": None}  # it leads to the agent's envs, and their keys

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
        agent_id: Any = None,
    ) -> Any:
        """The action for a raw observation, or a batch; the keywords are `predict`'s."""
        start = True if self._starting or self.state is None else episode_start
        observation = self._policy.spaces.completed(observation, agent_id)
        if self._on_step:
            self._on_step()
        action, self.state = predict(
            self._policy, observation, self.state, start, reward, action_mask
        )
        self._starting = False
        return action


sent_by_value(Actor)


def _per_env(name: str, value: Any, batch: int) -> ndarray:
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise RecurlError(
            f"{name} must be one number or flag for each env, not {value!r:.80}."
        ) from None
    if array.ndim and array.size != batch:
        raise RecurlError(f"{name} needs one value for each of {batch} env(s), not {array.size}.")
    return np.full(batch, array.ravel())
