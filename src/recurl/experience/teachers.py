"""Teachers: each says what it would have done at the steps of a student's rollout."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from numpy import ndarray

from recurl.cores.base import State, reset, shapes, to_device
from recurl.envs.spaces import Arrays, Spaces
from recurl.errors import BadValue, RecurlError, unknown
from recurl.experience.demonstrations import read_actions
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy


class Teacher:
    """It reads a student's rollouts in order, and keeps a memory of its own for each column."""

    def label(self, rollout: Trajectory) -> ndarray:
        """Its action [T, B, K] at each valid row. A `BadValue` has an index into [T * B]."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any] | None:
        """Its memory; None if that cannot be saved."""
        raise NotImplementedError

    def load_state_dict(self, saved: dict[str, Any] | None) -> bool:
        """False unless it now remembers the running episodes."""
        raise NotImplementedError


class PolicyTeacher(Teacher):
    """One of recurl's policies. Its previous action is the student's, which the env was given."""

    def __init__(self, policy: Policy, spaces: Spaces, key: str | None) -> None:
        self._policy, self._spaces = copy.deepcopy(policy), spaces  # its agent may train on
        seen, prefix = _seen(spaces, key), "obs" if key is None else f"obs[{key!r}]"
        try:
            policy.spaces.check_within(seen)
        except RecurlError as error:
            hint = " If the teacher observes one of the keys, name that as teacher_input."
            is_apt = spaces.keys and not policy.spaces.keys and key is None
            raise RecurlError(
                f"The teacher does not fit. {error}{hint if is_apt else ''}"
            ) from None
        self._sources = {leaf.name: prefix + leaf.name[3:] for leaf in policy.spaces.leaves}
        self._sources |= {name: name for name in ("action_mask", "episode_start")}
        self._memory: State = {}
        self._before: Arrays = {}  # each column's last action and reward

    def label(self, rollout: Trajectory) -> ndarray:
        policy, history = self._policy, self._policy.history
        action, reward, first, valid = (
            x.numpy(force=True)
            for x in (rollout.action, rollout.reward, rollout.first, rollout.valid)
        )
        inputs = {
            name: rollout.inputs[source].numpy(force=True)
            for name, source in self._sources.items()
            if source in rollout.inputs
        }
        if len(self._before.get("reward", ())) != first.shape[1]:
            self._before = {"action": np.zeros_like(action[0]), "reward": np.zeros_like(reward[0])}
            with torch.no_grad():
                self._memory = policy.initial_state(first.shape[1])
        labels, before = np.zeros_like(action), self._before
        for t in np.flatnonzero(valid.any(1)):
            row = {name: array[t] for name, array in inputs.items()}
            row |= history.inputs(before["action"], before["reward"], self._spaces.is_unit_box)
            outputs, after = policy.read(row, self._memory, first[t])
            labels[t] = policy.choose(outputs)
            if not valid[t].all():  # padding is read again by the next rollout
                idle = torch.from_numpy(~valid[t]).to(policy.network.device)
                after = reset(after, self._memory, idle)
            self._memory = after
            before["action"] = np.where(valid[t, :, None], action[t], before["action"])
            before["reward"] = np.where(valid[t], reward[t], before["reward"])
        taken = policy.spaces.to_env(labels.reshape(first.size, -1))  # clipped, as for an env
        return read_actions(taken, self._spaces, clips=True).reshape(action.shape)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self._memory, "before": self._before}

    def load_state_dict(self, saved: dict[str, Any] | None) -> bool:
        if not (saved and saved.get("before")):
            return False
        columns = len(saved["before"]["reward"])
        if shapes(saved["memory"]) != shapes(self._policy.initial_state(columns)):
            return False
        self._memory = to_device(saved["memory"], self._policy.network.device)
        self._before = saved["before"]
        return True


class FunctionTeacher(Teacher):
    """The user's code, called on one observation at a time, in the env's own terms."""

    def __init__(self, teacher: Any, spaces: Spaces, key: str | None) -> None:
        _seen(spaces, key)
        self._function, self._spaces, self._key = getattr(teacher, "predict", teacher), spaces, key
        if not callable(self._function) or isinstance(teacher, type):
            raise RecurlError(
                "teacher must be an agent, its folder, a function of the observation, or an object "
                f"with predict; got {teacher!r:.80}. Episodes are passed as data=."
            )
        names = _parameters(self._function)
        self._options = {"deterministic": True} if "deterministic" in names else {}
        self._takes_state = {"state", "episode_start"} <= names
        self._resets = not self._takes_state and callable(getattr(teacher, "reset", None))
        self._original = teacher
        # A model of Stable-Baselines3 leaves normalising to the VecNormalize that it trained on.
        self._normalizer = getattr(teacher, "get_vec_normalize_env", lambda: None)()
        self._own: dict[int, Any] = {}  # for each column: its state, or its copy of the teacher

    def label(self, rollout: Trajectory) -> ndarray:
        spaces, first = self._spaces, rollout.first.numpy(force=True).ravel()
        arrays = {k: v.flatten(0, 1).numpy(force=True).copy() for k, v in rollout.inputs.items()}
        rows, columns = np.flatnonzero(rollout.valid.numpy(force=True)), rollout.valid.shape[1]
        actions = []
        for row in rows:
            observation = spaces.nest({leaf.name: arrays[leaf.name][row] for leaf in spaces.leaves})
            observation = observation if self._key is None else observation[self._key]
            try:
                action = self._call(observation, int(row % columns), bool(first[row]))
            except Exception as error:
                error.add_note("Raised by the teacher, which is given one observation at a time.")
                raise
            actions.append(
                action.numpy(force=True).copy()
                if torch.is_tensor(action)
                else copy.deepcopy(action)
            )
        labels = spaces.no_action(len(first))
        try:
            labels[rows] = read_actions(actions, spaces, clips=True)
        except BadValue as error:
            raise BadValue(str(error), int(rows[error.index])) from None
        return labels.reshape(rollout.action.shape)

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._takes_state or self._resets else {}

    def load_state_dict(self, saved: dict[str, Any] | None) -> bool:
        return self.state_dict() is not None

    def _call(self, observation: Any, column: int, first: bool) -> Any:
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        if self._takes_state:
            state = None if first else self._own[column]
            answer = self._function(
                observation, state=state, episode_start=np.array([first]), **self._options
            )
            if not (isinstance(answer, tuple) and len(answer) == 2):
                raise RecurlError("A teacher that takes a state must return (action, state).")
            action, self._own[column] = answer
            return action
        if not self._resets:
            return self._function(observation, **self._options)
        if column not in self._own:
            self._own[column] = copy.deepcopy(self._original)
        own = self._own[column]
        if first:
            own.reset()
        return getattr(own, "predict", own)(observation, **self._options)


def _seen(spaces: Spaces, key: str | None) -> Spaces:
    """The env's spaces as the teacher has them."""
    if key is None:
        return spaces
    if not isinstance(spaces.observation, Dict):
        raise RecurlError(f"teacher_input names a key, but the env observes {spaces.observation}.")
    if key not in spaces.keys:
        raise RecurlError(f"In teacher_input: {unknown('observation key', key, spaces.keys)}")
    return Spaces(spaces.observation[key], spaces.action)


def _parameters(function: Callable[..., Any]) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # it has no signature to read
        return set()
