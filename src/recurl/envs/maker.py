"""From whatever was passed as `env` to envs that can be stepped."""

import importlib
import importlib.util
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from recurl.envs.batches import EnvBatch, SerialEnvs, VectorEnvs
from recurl.envs.compiled import CompiledEnvs, can_compile
from recurl.envs.spaces import Spaces
from recurl.envs.tampering import fingerprint
from recurl.envs.trials import Trials
from recurl.errors import RecurlError, optional, unknown

EnvLike = str | gym.Env | VectorEnv | Callable[..., gym.Env | VectorEnv]

# Packages that register their ids on import, by how those ids begin.
_SUITES = {"ale_py": ("ALE/",), "minigrid": ("MiniGrid-", "BabyAI-"), "popgym": ("popgym-",)}
_NAMED_BY_USER: set[str] = set()


class EnvMaker:
    """An id, a function, one env or a vector env. It opens one at once, to learn the spaces."""

    def __init__(self, env: EnvLike, kwargs: Mapping[str, Any]) -> None:
        self._env, self._kwargs = env, dict(kwargs)
        self.can_make = isinstance(env, str) or callable(env)
        if kwargs and not self.can_make:
            raise RecurlError("env_kwargs needs an env id or a function, not an env already made.")
        self._unused: Any = self.make() if self.can_make else _checked(env)
        first = self._unused
        self.size: int | None = None if self.can_make else 1
        """How many envs there are, unless the caller may choose."""
        if isinstance(first, VectorEnv):
            self.spaces = Spaces(first.single_observation_space, first.single_action_space)
            self.size = first.num_envs
        else:
            self.spaces = Spaces(first.observation_space, first.action_space)

    def make(self, **kwargs: Any) -> gym.Env | VectorEnv:
        """A new env; only if `can_make`."""
        kwargs = self._kwargs | kwargs
        if isinstance(self._env, str):
            return make(self._env, kwargs)
        assert callable(self._env)
        return _checked(self._env(**kwargs))

    def fingerprint(self) -> object:
        """Changes when the env that was passed is stepped; None if the envs are recurl's own."""
        return None if self.can_make else fingerprint(self._env)

    def open(self, size: int, trial_episodes: int, use_masks: bool) -> EnvBatch:
        """`size` envs that nobody else steps; the env that was passed can be opened only once."""
        first, self._unused = self._unused, None
        if first is None and not self.can_make:
            raise RecurlError("The agent trains on the env it was given; pass another as env=.")
        first = self.make() if first is None else first
        if isinstance(first, VectorEnv):
            if trial_episodes > 1:
                raise RecurlError("trial_episodes needs an env id, function or single env.")
            return VectorEnvs(first, self.spaces, use_masks)
        envs: list[Any] = [first, *(self.make() for _ in range((self.size or size) - 1))]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise RecurlError(
                "The env function returned the same env twice. Make a new one on each call, "
                "or pass the env itself."
            )
        if trial_episodes > 1:
            envs = [Trials(env, trial_episodes) for env in envs]
        if self.can_make and can_compile(envs, self.spaces):
            return CompiledEnvs(envs, self.spaces, use_masks)
        return SerialEnvs(envs, self.spaces, use_masks)


def make(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env:
    """`gym.make`, which also finds the ids of known suites, and `module:EnvClass`."""
    module_name, _, name = env_id.rpartition(":")
    module = import_module(module_name) if module_name else None
    if name not in gym.registry and callable(factory := getattr(module, name, None)):
        _check_keywords(name, factory, kwargs)
        return _checked(factory(**kwargs))  # type: ignore[return-value]
    if not _is_registered(name):
        _import_suites(name)
    try:
        return gym.make(name, **{"disable_env_checker": True, **kwargs})
    except gym.error.DependencyNotInstalled as error:
        raise RecurlError(f"{name} needs a package that is missing: {error}") from error
    except gym.error.Error as error:
        if _is_registered(name):
            raise RecurlError(f"Cannot make {name}: {error}") from error
        own = [key for key, value in vars(module).items() if callable(value)] if module else []
        hint = "" if module else " If a module of yours registers it, import that (--allow-import)."
        raise RecurlError(f"{unknown('env', name, [*gym.registry, *own])}{hint}") from error
    except TypeError as error:
        if not kwargs:
            raise
        cause = str(error).partition(" was raised from")[0]
        raise RecurlError(f"{name} does not take the env_kwargs {dict(kwargs)}: {cause}") from error


def trusted(env_id: str) -> str:
    """An id that came from a file; an error if opening it would import a module that it names."""
    module = env_id.rpartition(":")[0]
    if module and (module not in sys.modules or not _names_an_env(env_id)):
        raise RecurlError(
            f"The env {env_id!r} needs the module {module!r}, and a file cannot make recurl run "
            f"code. If you trust it, pass --allow-import {shlex.quote(module)}, or name the env."
        )
    return env_id


def saved_id(env_id: object) -> str:
    """The id that a saved agent trained on, if it has one and it can be `trusted`."""
    if not isinstance(env_id, str):
        raise RecurlError("The agent was not trained on an env id; pass the env (--env, env=).")
    return trusted(env_id)


def import_module(name: str) -> Any:
    """Imports a module that the user named; the current folder counts, as with `python -m`."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise RecurlError(f"{name!r} is not a module's name; for envs/maze.py write envs.maze.")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RecurlError(
            f"Cannot import {name!r}: {error}. Install it, or run from the folder that holds it."
        ) from error
    _NAMED_BY_USER.add(name)
    return module


def _check_keywords(name: str, factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        message = f"{name} cannot be made with the env_kwargs {dict(kwargs)}: {error}."
        raise RecurlError(message) from None
    except ValueError:  # it has no signature to read
        pass


def _names_an_env(env_id: str) -> bool:
    """Whether `module:Name` is an id, an env class, or from a module that the user named."""
    module, _, name = env_id.rpartition(":")
    found = vars(sys.modules[module]).get(name)
    is_class = isinstance(found, type) and issubclass(found, gym.Env)
    is_users = module in _NAMED_BY_USER and getattr(found, "__module__", None) == module
    return _is_registered(name) or is_class or is_users


def _is_registered(name: str) -> bool:
    return name in gym.registry or any(key.startswith(f"{name}-v") for key in gym.registry)


def _import_suites(name: str) -> None:
    owners = [suite for suite, prefixes in _SUITES.items() if name.startswith(prefixes)]
    for suite in owners or _SUITES:
        if owners or importlib.util.find_spec(suite):
            optional(suite, "envs")


def _checked(env: object) -> gym.Env | VectorEnv:
    if isinstance(env, gym.Env | VectorEnv):
        return env
    raise RecurlError(
        "env must be a Gymnasium id, a gymnasium.Env or VectorEnv, or a function that returns one; "
        f"got {type(env).__module__}.{type(env).__name__}."
    )
