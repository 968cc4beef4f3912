"""Teachers: each says what it would have done at the steps of a student's rollout."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from numpy import ndarray
from torch import nn

from recurl.cores.base import State, shapes, to_device
from recurl.envs import masks, normalizers
from recurl.envs.spaces import Arrays, Spaces
from recurl.errors import BadValue, RecurlError, unknown
from recurl.experience.offline.dataset import check_allowed, read_actions
from recurl.experience.source import Source, SourceWrapper
from recurl.experience.trajectory import Trajectory
from recurl.ops.state import reset
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore


class Teacher:
    """A function from a student's rollout to the same with the extra "label" [T, B, K].

    It reads the rollouts in order, and keeps a memory of its own for each column.
    """

    has_memory = False

    def __init__(self, spaces: Spaces, key: str | None) -> None:
        """With a `key`, it observes only that part of the env's Dict."""
        if key is not None and not isinstance(spaces.observation, Dict):
            raise RecurlError(
                f"teacher_input names a key, but the env observes {spaces.observation}."
            )
        if key is not None and key not in spaces.keys:
            raise RecurlError(f"In teacher_input: {unknown('observation key', key, spaces.keys)}")
        self._spaces, self._key = spaces, key

    @torch.no_grad()
    def __call__(self, rollout: Trajectory) -> Trajectory:
        try:
            label = self.label(rollout)
            self._check_masks(label.reshape(-1, label.shape[2]), rollout)
        except BadValue as error:
            env = error.index % rollout.valid.shape[1]
            raise RecurlError(f"The teacher, on env {env}: {error}.") from None
        extra = torch.from_numpy(label).to(rollout.action.device)
        return rollout.with_extras(**rollout.extras, label=extra)

    def label(self, rollout: Trajectory) -> ndarray:
        """Its action [T, B, K] at each valid row. A `BadValue` has an index into [T * B]."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any] | None:
        return None if self.has_memory else {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self.has_memory:
            raise CannotRestore("the teacher's memory was not saved")

    def _observation(self, arrays: dict[str, Any]) -> Any:
        observation = self._spaces.unflatten(arrays)
        return observation if self._key is None else observation[self._key]

    def _check_masks(self, label: ndarray, rollout: Trajectory) -> None:
        leaves = self._spaces.mask_leaves
        names = rollout.inputs.keys() & {"action_mask", *(leaf.name for leaf in leaves)}
        if arrays := {k: rollout.inputs[k].flatten(0, 1).numpy(force=True) for k in names}:
            mask = arrays.get("action_mask", True) & (
                masks.observed(arrays, leaves) if leaves else True
            )
            is_idle = ~rollout.valid.numpy(force=True).reshape(-1, 1)
            check_allowed(label, mask | is_idle, self._spaces)


class Labelled(SourceWrapper):
    """The rollouts of `source`, each passed through the teacher."""

    def __init__(self, source: Source, teacher: Teacher) -> None:
        super().__init__(source)
        self._teacher = teacher

    def around(self, policy: Policy, collect: Callable[[], Trajectory]) -> Trajectory:
        try:
            return self._teacher(collect())
        except BaseException:
            self.restart()  # the teacher's memory has fallen out of step
            raise

    def state_dict(self) -> dict[str, Any] | None:
        saved = self.source.state_dict()
        return saved and saved | {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["position"] is not None:
            self._teacher.load_state_dict(saved.get("teacher") or {})
        self.source.load_state_dict(saved)


class PolicyTeacher(Teacher):
    """One of recurl's policies. Its previous action is the student's, which the env was given."""

    def __init__(self, policy: Policy, spaces: Spaces, key: str | None) -> None:
        super().__init__(spaces, key)
        self._policy = copy.deepcopy(policy)  # its agent may train on
        seen = spaces if key is None else Spaces(spaces.observation[key], spaces.action)  # type: ignore[index]
        prefix = "obs" if key is None else f"obs[{key!r}]"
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

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        columns = len(saved.get("before", {}).get("reward", ()))
        if not columns or shapes(saved["memory"]) != shapes(self._policy.initial_state(columns)):
            raise CannotRestore("the saved memory is another teacher's")
        self._memory = to_device(saved["memory"], self._policy.network.device)
        self._before = saved["before"]


class FunctionTeacher(Teacher):
    """The user's code, called on one observation at a time, in the env's own terms."""

    def __init__(self, teacher: Any, spaces: Spaces, key: str | None) -> None:
        super().__init__(spaces, key)
        self._original, self._function = teacher, _function_of(teacher)
        names = _parameters(self._function)
        self._options = {"deterministic": True} if "deterministic" in names else {}
        self._takes_state = {"state", "episode_start"} <= names
        self.has_memory = self._takes_state or callable(getattr(teacher, "reset", None))
        self.normalizer = _normalizer_of(getattr(teacher, "__self__", teacher))
        self._own: dict[int, Any] = {}  # for each column: its state, or its copy of the teacher

    def label(self, rollout: Trajectory) -> ndarray:
        spaces, first = self._spaces, rollout.first.numpy(force=True).ravel()
        arrays = {k: v.flatten(0, 1).numpy(force=True).copy() for k, v in rollout.inputs.items()}
        rows, columns = np.flatnonzero(rollout.valid.numpy(force=True)), rollout.valid.shape[1]
        actions = []
        with _teaching(self._original, "one observation at a time, as the env gives it"):
            for row in rows.tolist():
                observation = self._observation({k: array[row] for k, array in arrays.items()})
                actions.append(_copied(self._call(observation, row % columns, first[row])))
        labels = spaces.no_action(len(first))
        try:
            labels[rows] = read_actions(actions, spaces, clips=True)
        except BadValue as error:
            raise BadValue(str(error), int(rows[error.index])) from None
        return labels.reshape(rollout.action.shape)

    def _call(self, observation: Any, column: int, first: bool) -> Any:
        if self.normalizer is not None:
            observation = self.normalizer.normalize_obs(observation)
        if self._takes_state:
            state = None if first else self._own[column]
            answer = self._function(
                observation, state=state, episode_start=np.array([first]), **self._options
            )
            action, self._own[column] = _pair(answer)
            return action
        if not self.has_memory:
            return self._function(observation, **self._options)
        if column not in self._own:
            self._own[column] = copy.deepcopy(self._original)
        if first:
            self._own[column].reset()
        return _function_of(self._own[column])(observation, **self._options)


class BatchTeacher(Teacher):
    """The user's code on a tensor env: it gets each step's observations as tensors [B, ...].

    One that has a memory takes `state` and `episode_start`, or has `reset(dones)` as in rsl_rl. If
    its `reset` takes nothing, as in Isaac Lab's exports, each env gets a copy and a batch of one.
    """

    def __init__(self, teacher: Any, spaces: Spaces, key: str | None, device: str) -> None:
        super().__init__(spaces, key)
        self._function, self._device = _function_of(teacher), device
        self._takes_state = {"state", "episode_start"} <= _parameters(teacher)
        self._reset = getattr(getattr(teacher, "__self__", teacher), "reset", None)
        self.has_memory = self._takes_state or self._reset is not None
        self._resets_some = self._reset is not None and bool(_parameters(self._reset))
        self._state: Any = None
        self._copies: list[Any] = []

    def label(self, rollout: Trajectory) -> ndarray:
        spaces, valid = self._spaces, rollout.valid.numpy(force=True)
        columns, labels = np.arange(valid.shape[1]), spaces.no_action(valid.size)
        # Each call needs a row of every env. Where a reset takes a step, final ones fill in.
        is_step = ~rollout.padding.numpy(force=True) if np.ptp(valid.sum(0)) else valid
        for t in np.nonzero(is_step.T)[1].reshape(len(columns), -1).T:
            arrays = {k: rollout.inputs[k][t, columns].to(self._device) for k in rollout.inputs}
            with _teaching(self._function, "the tensors of all envs at once"):
                actions = self._call(arrays, rollout.first[t, columns].to(self._device))
            if len(action := read_actions(actions, spaces, clips=True)) != len(columns):
                raise RecurlError(
                    f"On a tensor env the teacher gets all {len(columns)} observations at once, "
                    f"and must return as many actions, not {len(action)}."
                )
            labels[t * len(columns) + columns] = action
        return labels.reshape(rollout.action.shape)

    def _call(self, arrays: dict[str, torch.Tensor], first: torch.Tensor) -> Any:
        if self._takes_state:
            given = {"state": self._state, "episode_start": first}
            action, self._state = _pair(self._function(self._observation(arrays), **given))
            return action
        if self._reset is None or self._resets_some:
            if self._reset is not None and first.any():
                self._reset(None if first.all() and "dones" in _parameters(self._reset) else first)
            return self._function(self._observation(arrays))
        self._copies = self._copies or [copy.deepcopy(self._function) for _ in first]
        actions = []
        for env, (own, starts) in enumerate(zip(self._copies, first.tolist(), strict=True)):
            if starts:
                getattr(own, "__self__", own).reset()
            actions.append(own(self._observation({k: x[env : env + 1] for k, x in arrays.items()})))
        return torch.cat(actions)


def _function_of(teacher: Any) -> Callable[..., Any]:
    if not callable(function := getattr(teacher, "predict", teacher)) or isinstance(teacher, type):
        raise RecurlError(
            "teacher must be an agent, its folder, a function of the observation, or an object "
            f"with predict; got {teacher!r:.80}. Episodes are passed as data=."
        )
    return function


def _normalizer_of(model: Any) -> Any:
    """A model of Stable-Baselines3 leaves normalising to the env that it trained on."""
    if not hasattr(model, "get_vec_normalize_env"):
        return None
    normalizer, env = model.get_vec_normalize_env(), model.get_env()
    # It keeps its last observation in both forms, also in its file.
    raw, seen = model._last_original_obs, model._last_obs
    if normalizer is None and raw is not None and repr(raw) != repr(seen):
        raise RecurlError(
            "The teacher trained behind a VecNormalize, and lacks its statistics. Load it with "
            "them: load(path, env=VecNormalize.load(statistics, env))."
        )
    names = [] if env is None else normalizers.with_running_statistics(env)
    if "NormalizeObservation" in names:
        raise RecurlError(
            "The teacher trained behind NormalizeObservation, whose statistics it lacks. Pass a "
            "function that applies them, and then calls predict."
        )
    return normalizer


@contextlib.contextmanager
def _teaching(teacher: Any, given: str) -> Iterator[None]:
    """A module is in eval mode meanwhile, or it would drop units and move its statistics."""
    owner = getattr(teacher, "__self__", teacher)
    modules = [m for m in owner.modules() if m.training] if isinstance(owner, nn.Module) else []
    for module in modules:
        module.training = False
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised by the teacher, which is given {given}.")
        raise
    finally:
        for module in modules:
            module.training = True


def _pair(answer: Any) -> tuple[Any, Any]:
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise RecurlError("A teacher that takes a state must return (action, state).")
    return answer


def _copied(action: Any) -> Any:
    return action.numpy(force=True).copy() if torch.is_tensor(action) else copy.deepcopy(action)


def _parameters(function: Any) -> set[str]:
    if schema := getattr(function, "schema", None):  # a method of a scripted module
        return {argument.name for argument in schema.arguments} - {"self"}
    try:
        return set(
            inspect.signature(
                function.forward if isinstance(function, nn.Module) else function
            ).parameters
        )
    except ValueError:  # it has no signature to read
        return set()
