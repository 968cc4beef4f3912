"""The Gymnasium env that is made of a user's `reset` and `step`."""

import dis
import inspect
import itertools
import linecache
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy import ndarray

from recurl.envs.compiled.sources import with_neighbours
from recurl.envs.leaves import codes
from recurl.errors import RecurlError

_NUMBERS = {"b": np.dtype(bool), "i": np.dtype(np.int64), "f": np.dtype(float)}
_HELD: dict[str, tuple[type, Any]] = {  # what a variable is, and what else may be put into it
    "b": (bool, np.bool_),
    "i": (int, (int, np.integer, np.bool_)),
    "f": (float, (int, np.integer, np.floating, np.bool_)),
}
_ARGUMENTS = {"reset": "env, obs, rng", "step": "env, action, obs, rng"}


class Variable(NamedTuple):
    """The type of one attribute. The axes of a table, a constant array, may have any length."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    is_state: bool


class Variables(SimpleNamespace):
    """The argument `env` in Python. A number takes its declared type, as in machine code."""

    __slots__ = ("_declared",)

    def __init__(self, declared: Mapping[str, Variable], /, **values: Any) -> None:
        object.__setattr__(self, "_declared", declared)
        vars(self).update(values)

    def __setattr__(self, name: str, value: Any) -> None:
        variable = self._declared.get(name)
        if variable and not variable.shape:
            kind, holds = _HELD[variable.dtype.kind]
            if type(value) is not kind and isinstance(value, holds):
                value = kind(value)
        self.__dict__[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Variables, (self._declared,), vars(self)


class CompiledEnv(gym.Env[Any, Any]):
    """A Gymnasium env made of two functions, which recurl compiles when it trains on it.

    Args:
        reset: `reset(env, obs, rng)` begins an episode, and writes its first observation.
        step: `step(env, action, obs, rng)` writes the next observation, and returns
            `reward, terminated, truncated`.
        observation_space: `obs` is an array of its shape, filled with zeros; or a dict or tuple
            of such arrays.
        action_space: `action` is an int for Discrete, and else an int64 or float64 array.
        state: The numbers and arrays that the functions change, as attributes of `env`, with
            their first values. `action_mask` and `is_success` are also reported in `info`.
        constants: The numbers and arrays that they only read.
        render_mode: For a subclass that defines `render`.
    """

    _declared: Mapping[str, Variable] = {}
    _logged: tuple[str, ...] = ()  # see `log_variables`

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[Any, Any, Any]],
        observation_space: gym.Space,
        action_space: gym.Space,
        *,
        state: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._functions = _plain("reset", reset), _plain("step", step)
        _check_observing(*self._functions)
        self.observation_space, self.action_space = observation_space, action_space
        self.render_mode = render_mode
        declared: dict[str, Variable] = {}
        self._variables: Any = Variables(declared)  # in a batch, a view of the batch's table
        for values, is_state in ((state or {}, True), (constants or {}, False)):
            for name, value in values.items():
                if name in declared or not _is_free(name, type(self)):
                    raise RecurlError(f"{name!r} cannot name a variable of an env. Rename it.")
                declared[name] = _declare(name, value, is_state)
                setattr(self._variables, name, _converted(name, value, declared[name]))
                vars(self).pop(name, None)
        self._declared = declared
        self._has_mask, self._has_success = "action_mask" in declared, "is_success" in declared
        self._first_success = getattr(self._variables, "is_success", -1)
        self._check_reports()

    def __getattr__(self, name: str) -> Any:
        if name in self._declared:
            return getattr(self._variables, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._declared:
            setattr(self._variables, name, _converted(name, value, self._declared[name]))
            return
        super().__setattr__(name, value)
        if name == "action_space":  # looked up once, as a step takes only microseconds
            is_discrete = isinstance(value, Discrete)
            self._choices = range(value.start, value.start + value.n) if is_discrete else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """`options` that name constants replace them, for this reset only."""
        gym.Env.reset(self, seed=seed)  # not that of a second base class, which lends its picture
        constants = [k for k in options or () if k in self._declared]
        usual = {k: getattr(self, k) for k in constants if not self._declared[k].is_state}
        observation = _blank(self.observation_space)
        if self._has_success:
            self._variables.is_success = self._first_success
        try:
            for name in usual:
                setattr(self, name, options[name])  # type: ignore[index]
            if self._functions[0](self._variables, observation, self.np_random) is not None:
                raise RecurlError(RETURNS["reset"])
        finally:
            for name, value in usual.items():
                setattr(self, name, value)
        if self.render_mode == "human":
            self.render()
        return _finished(observation), self._mask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        variables, observation = self._variables, _blank(self.observation_space)
        choices = self._choices
        action = checked_choice(self, action, choices) if choices else self._widened(action)
        answer = self._functions[1](variables, action, observation, self.np_random)
        try:
            reward, terminated, truncated = answer
            reward = float(reward)
        except (TypeError, ValueError):
            raise RecurlError(RETURNS["step"]) from None
        info = self._mask() if self._has_mask else {}
        for name in self._logged:
            info[name] = getattr(variables, name)
        if self._has_success and variables.is_success >= 0:
            info["is_success"] = bool(variables.is_success)
        if self.render_mode == "human":
            self.render()
        return _finished(observation), reward, bool(terminated), bool(truncated), info

    def _mask(self) -> dict[str, Any]:
        return {"action_mask": self._variables.action_mask.copy()} if self._has_mask else {}

    def _widened(self, action: Any) -> Any:
        space, array = self.action_space, np.asarray(action)
        if array.shape == space.shape and array.dtype.kind in "biuf":
            if isinstance(space, Box):
                return array.astype(float)
            if (whole := array.astype(space.dtype)) in space and (whole == array).all():
                return array.astype(np.int64)
        raise RecurlError(f"{type(self).__name__} has no action {action!r}. Pass one of {space}.")

    def _check_reports(self) -> None:
        success, mask = self._declared.get("is_success"), self._declared.get("action_mask")
        if success and (success.shape or success.dtype.kind == "f" or not success.is_state):
            raise RecurlError("is_success must be one flag in state: {'is_success': False}.")
        if mask is None:
            return
        if not isinstance(self.action_space, Discrete | MultiDiscrete | MultiBinary):
            raise RecurlError("An action_mask needs discrete actions.")
        flags = int(codes(self.action_space)[0].sum())
        if mask != (bool, (flags,), True):
            raise RecurlError(f"action_mask must be in state, as np.ones({flags}, bool).")


RETURNS = {
    "reset": "reset(env, obs, rng) must return nothing. Write the observation into obs.",
    "step": "step(env, action, obs, rng) must return a number and two flags: "
    "reward, terminated, truncated. Write the observation into obs.",
}


def log_variables(env: Any, names: tuple[str, ...]) -> None:
    """If `env` holds a `CompiledEnv`, its steps' infos get the numbers of these names."""
    if names and isinstance(core := env.unwrapped, CompiledEnv):
        numbers = (name for name, variable in core._declared.items() if not variable.shape)
        core._logged = tuple(name for name in numbers if name in names and name != "is_success")


def checked_choice(env: gym.Env, action: Any, choices: range) -> int:
    """`action` as a Python int; several times quicker than `action_space.contains`."""
    try:
        index = operator.index(action)
    except TypeError:
        index = choices.stop
    if index in choices:
        return index
    raise RecurlError(
        f"{type(env).__name__} has no action {action!r}. "
        f"Pass one integer from {choices[0]} to {choices[-1]}."
    )


def place(code: CodeType, line: int | None = None) -> str:
    """A line of a function, by default its first, as a traceback shows it."""
    file, line = code.co_filename, line or code.co_firstlineno
    return f'  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()


class _Entries(dict[Any, Any]):
    """A Dict observation while it is written: `obs[key] = value` fills that entry's array."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key][...] = value


def _blank(space: Any) -> Any:
    if (shape := space.shape) is not None:
        return np.zeros(shape, space.dtype)
    if isinstance(space, Dict):
        return _Entries({key: _blank(part) for key, part in space.items()})
    if isinstance(space, Tuple):
        return tuple(map(_blank, space))
    raise RecurlError(f"A CompiledEnv cannot observe {space}, which has no fixed shape.")


def _finished(observation: Any) -> Any:
    if type(observation) is ndarray:
        return observation if observation.ndim else observation[()]
    if isinstance(observation, dict):
        return {key: _finished(part) for key, part in observation.items()}
    return tuple(map(_finished, observation))


def _is_free(name: object, env_class: type) -> bool:
    is_name = isinstance(name, str) and name.isidentifier() and not name.startswith("_")
    return is_name and name not in ("observation_space", "action_space", *_members(env_class))


@lru_cache
def _members(env_class: type) -> list[str]:
    return dir(env_class)


def _declare(name: str, value: Any, is_state: bool) -> Variable:
    array = _numbers(name, value)
    if not array.ndim:
        return Variable(_NUMBERS.get(array.dtype.kind, _NUMBERS["i"]), (), is_state)
    shape = array.shape if is_state else (None,) * array.ndim
    return Variable(array.dtype.newbyteorder("="), shape, is_state)


def _converted(name: str, value: Any, variable: Variable) -> Any:
    """A Python number, a copy of an array in the state, or a table with no copy if possible."""
    array, (dtype, shape, is_state) = _numbers(name, value), variable
    fits = array.shape == shape if is_state else array.ndim == len(shape)
    if not (fits and np.can_cast(array.dtype, dtype, "same_kind")):
        raise RecurlError(
            f"The env's {name} holds {dtype} of shape {shape}, and cannot become {value!r:.80}."
        )
    array = array.astype(dtype, order="C", copy=is_state)
    return array if shape else array.item()


def _numbers(name: str, value: Any) -> ndarray:
    try:
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    except ValueError:  # ragged
        pass
    raise RecurlError(f"The env's {name} must be a number or an array of them, not {value!r:.80}.")


def _plain(role: str, function: Any) -> FunctionType:
    function = getattr(function, "py_func", function)  # if the user has compiled it already
    if not isinstance(function, FunctionType):
        raise RecurlError(
            f"{role} must be a plain function {role}({_ARGUMENTS[role]}), not {function!r:.80}. "
            "Put what it needs into state or constants."
        )
    code, names = function.__code__, _ARGUMENTS[role]
    if code.co_argcount != len(names.split()) or code.co_flags & inspect.CO_VARARGS:
        raise RecurlError(f"{role} must take ({names}).\n{place(code)}")
    return function


@lru_cache
def _check_observing(reset: FunctionType, step: FunctionType) -> None:
    """Helpers are told by their parameter's name. Compiling finds those that call it otherwise."""
    names = {reset.__code__.co_varnames[1], step.__code__.co_varnames[2]}
    for code in (function.__code__ for function in with_neighbours(reset, step)):
        for name in names.intersection(code.co_varnames[: code.co_argcount]):
            refuse_rebinding(code, name)


def refuse_rebinding(code: CodeType, observation: str) -> None:
    for before, store in itertools.pairwise(dis.get_instructions(code)):
        stored = store.argval[0] if isinstance(store.argval, tuple) and store.argval else None
        is_store = store.opname.startswith(("STORE_FAST", "STORE_DEREF"))
        if is_store and observation in (store.argval, stored) and not before.argrepr.endswith("="):
            line = store.positions.lineno if store.positions else None
            raise RecurlError(
                f"`{observation} = ...` would leave the observation at zero. Write into it: "
                f"`{observation}[:] = ...`.\n{place(code, line)}"
            )
