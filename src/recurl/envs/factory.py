"""From whatever was passed as `env` to one env, or to a way of making any number of them."""

import copy
import inspect
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from recurl import credentials
from recurl.envs import normalizers, registry
from recurl.envs.adapters.pettingzoo import reading
from recurl.envs.adapters.sb3 import adapted
from recurl.envs.fingerprint import inputs_checksum
from recurl.errors import RecurlError

logger = logging.getLogger("recurl")


class MultiAgentEnv(Protocol):
    """PettingZoo's."""

    possible_agents: list[Any]


AnyEnv = gym.Env | VectorEnv | MultiAgentEnv
EnvLike = str | EnvSpec | AnyEnv | Callable[..., AnyEnv]


def is_recipe(env: object) -> bool:
    """Whether envs can be made from `env`, unlike from one that is made already."""
    return isinstance(env, str | EnvSpec) or callable(env)


def resolved(env: Any) -> Any:
    """`env`; in place of a Gymnasium `EnvSpec`, its id or else a function."""
    return (registry.id_of(env) or _FromSpec(env)) if isinstance(env, EnvSpec) else env


class EnvFactory:
    """Makes envs from an id or a function; or hands out the one env that it was given.

    If it `is_raw`, their normalising wrappers are switched off; if not, it warns of them. None
    is for envs that no agent reads, or that another factory has seen to. If it `preprocesses`, an
    Atari id gets the usual frames.
    """

    def __init__(
        self,
        env: EnvLike,
        kwargs: Mapping[str, Any],
        is_raw: bool | None = None,
        preprocesses: bool = False,
    ) -> None:
        self.env, self._preprocesses = resolved(env), preprocesses
        self.kwargs, self.can_make = credentials.Arguments(kwargs), is_recipe(self.env)
        self.normalized: normalizers.Normalized = {}
        """What the wrappers that were switched off did, once there is an env."""
        self._is_raw, self._warns = bool(is_raw), is_raw is not None
        self._spec: EnvSpec | None = None
        self._bindings = _bindings(self.env)
        if kwargs and not self.can_make:
            raise RecurlError("env_kwargs needs an env id or a function, not an env already made.")
        if not self.can_make:
            self.env = self._prepared(self.env)

    def __call__(self, **changes: Any) -> Any:
        """A new env, with these `changes` to its arguments; or the one that was given."""
        if not self.can_make:
            return self.env
        if self._spec:  # a spawned worker may not have run the line that registers it
            gym.registry.setdefault(self._spec.id, self._spec)
        kwargs = self.kwargs | changes
        if isinstance(self.env, str):
            return self._prepared(registry.make(self.env, kwargs, self._preprocesses))
        self._undo_rebinding()
        with credentials.kept_out_of_errors(kwargs, getattr(self.env, "keywords", None)):
            try:
                env = self.env(**kwargs)
            except TypeError:
                registry.check_keywords(getattr(self.env, "__name__", "The env"), self.env, kwargs)
                raise
            finally:
                self._bindings = _bindings(self.env)  # it may count its own calls
        return self._prepared(env)

    @property
    def inputs(self) -> tuple[object, ...]:
        """All that decides which env it makes."""
        if not isinstance(self.env, str):
            return self.env, self.kwargs
        return self.env, self.kwargs, *registry.registered(self.env)

    def with_kwargs(self, changes: Mapping[str, Any]) -> Self:
        other = copy.copy(self)
        other.kwargs = credentials.Arguments(self.kwargs | dict(changes))
        return other

    def is_like(self, other: Self) -> bool:
        return inputs_checksum(self.env, self.kwargs) == inputs_checksum(other.env, other.kwargs)

    def take_registration_along(self, env: Any) -> None:
        """For processes in which the id of this `env` may be unknown."""
        self._spec = gym.registry.get(getattr(getattr(env.unwrapped, "spec", None), "id", ""))

    def __getstate__(self) -> dict[str, Any]:
        self._undo_rebinding()
        return vars(self) | {"_bindings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _bindings=_bindings(state["env"]))

    def _prepared(self, env: Any) -> Any:
        env, passed_over = normalizers.without_trained(env) if self._is_raw else (env, {})
        env = _checked(env)
        if self._is_raw:
            self.normalized = passed_over | normalizers.switch_off(env)
        elif self._warns and (names := normalizers.with_running_statistics(env)):
            logger.warning(
                "The running statistics of %s are not the agent's, whose space_rules are under 3. "
                "Evaluation and a loaded agent get new ones, and so another scale.",
                " and ".join(names),
            )
        self._warns = False
        return env

    def _undo_rebinding(self) -> None:
        """Keeps `lambda: Maze(size)` at the `size` that it had, though a loop has moved on."""
        now, function = _bindings(self.env), self.env
        old = {name: value for name, value in self._bindings.items() if now.get(name) is not value}
        if not old:
            return
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(types.CellType(old.pop(name)) if name in old else c for name, c in cells)
        scope = function.__globals__ | old if old else function.__globals__
        self.env = types.FunctionType(
            function.__code__, scope, function.__name__, function.__defaults__, closure
        )
        self.env.__kwdefaults__ = function.__kwdefaults__


class _FromSpec:
    def __init__(self, spec: EnvSpec) -> None:
        self.spec, self.__qualname__ = spec, spec.id

    def __call__(self, **kwargs: Any) -> gym.Env:
        return gym.make(self.spec, **{"disable_env_checker": True, **kwargs})


def _bindings(function: object) -> dict[str, Any]:
    """The outer variables that a function reads when it is called, and its envs do not."""
    if not isinstance(function, types.FunctionType):
        return {}
    code = function.__code__
    inner = [const for const in code.co_consts if inspect.iscode(const)]
    passed_on = {name for const in inner for name in const.co_freevars}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = {
        name: function.__globals__[name] for name in function.__globals__.keys() & code.co_names
    }
    filled = ((name, cell) for name, cell in cells if cell != types.CellType())
    return found | {name: cell.cell_contents for name, cell in filled if name not in passed_on}


def _checked(env: object) -> Any:
    if isinstance(
        env := reading.unconverted(adapted(env)), gym.Env | VectorEnv
    ) or reading.is_multi_agent(env):
        return env
    reading.refuse_near_miss(env)
    raise RecurlError(
        "env must be a Gymnasium id, a gymnasium.Env or VectorEnv, a tensor env, a "
        "PettingZoo env, or a function that returns one; "
        f"got {type(env).__module__}.{type(env).__name__}."
    )
