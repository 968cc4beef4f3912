"""Env ids: where they are registered, and which of them a file may name."""

import importlib
import importlib.util
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from recurl import credentials
from recurl.envs import atari
from recurl.envs.adapters.pettingzoo import reading
from recurl.errors import RecurlError, optional, unknown

# Packages that register their ids on import, by how those ids begin.
_SUITES = {"ale_py": ("ALE/",), "minigrid": ("MiniGrid-", "BabyAI-"), "popgym": ("popgym-",)}
_NAMED_BY_USER: set[str] = set()


def make(env_id: str, kwargs: Mapping[str, Any], preprocesses: bool = False) -> Any:
    """`gym.make`, which also finds the ids of known suites, and `module:EnvClass`.

    If it `preprocesses`, an Atari game shows its frames in the usual way.
    """
    with credentials.kept_out_of_errors(kwargs):  # Gymnasium's print all arguments
        return _make(env_id, kwargs, preprocesses)


def _make(env_id: str, kwargs: Mapping[str, Any], preprocesses: bool) -> Any:
    module_name, _, name = env_id.rpartition(":")
    module = import_module(module_name) if module_name else None
    if name not in gym.registry and callable(factory := getattr(module, name, None)):
        check_keywords(name, factory, kwargs)
        return factory(**kwargs)
    if not _is_registered(name):
        _import_suites(name)
    if preprocesses and atari.shows_raw_frames(gym.registry.get(_versioned(name)), kwargs):
        raw = {**kwargs, **atari.RAW_FRAMES}
        limit = raw.pop("max_episode_steps", None)  # it counts steps, not frames
        env = atari.Frames(_make(name, raw, False))
        return env if limit in (None, -1) else gym.wrappers.TimeLimit(env, limit)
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
        raise RecurlError(f"{name} does not take the env_kwargs {list(kwargs)}: {cause}") from None


def id_of(spec: EnvSpec) -> str | None:
    """The id that makes the same env as `spec`, if there is one."""
    fields = "entry_point", "kwargs", "max_episode_steps", "additional_wrappers"
    known = gym.registry.get(spec.id)
    is_same = known and all(repr(getattr(known, f)) == repr(getattr(spec, f)) for f in fields)
    return spec.id if is_same else None


def are_same(one: str, other: str) -> bool:
    """Whether two ids name one env: with its module or without, and its version or the latest."""
    modules = {env_id.rpartition(":")[0] for env_id in (one, other)} - {""}
    return len(modules) < 2 and _versioned(one) == _versioned(other)


def registered(env_id: str) -> tuple[object, object]:
    """What makes the env, or its name until its module is imported; and its arguments."""
    spec = gym.registry.get(_versioned(env_id))
    entry = spec.entry_point if spec else env_id
    module, _, name = entry.partition(":") if isinstance(entry, str) else ("", "", "")
    return getattr(sys.modules.get(module), name, entry), spec and spec.kwargs


def trusted(env_id: str) -> str:
    """An id that came from a file; an error if opening it would import a module that it names."""
    module = env_id.rpartition(":")[0]
    if module and (module not in sys.modules or not _names_an_env(env_id)):
        raise RecurlError(
            f"The env {env_id!r} needs the module {module!r}, and a file cannot make recurl run "
            f"code. If you trust it, pass --allow-import {shlex.quote(module)}, or name the env."
        )
    return env_id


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


def check_keywords(name: str, factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        message = f"{name} cannot be made with the env_kwargs {list(kwargs)}: {error}."
        raise RecurlError(message) from None
    except ValueError:  # it has no signature to read
        pass


def _names_an_env(env_id: str) -> bool:
    """Whether `module:Name` is an id, an env class, or from a module that the user named."""
    module, _, name = env_id.rpartition(":")
    found = vars(sys.modules[module]).get(name)
    is_class = isinstance(found, type) and issubclass(found, gym.Env)
    is_class = is_class or reading.makes_multi_agent_envs(name, found)
    is_users = module in _NAMED_BY_USER and getattr(found, "__module__", None) == module
    return _is_registered(name) or is_class or is_users


def _versioned(env_id: str) -> str:
    name = env_id.rpartition(":")[2]
    known = [spec for key, spec in gym.registry.items() if key.rpartition("-v")[0] == name]
    return max(known, key=lambda spec: spec.version or 0).id if known else name


def _is_registered(name: str) -> bool:
    return name in gym.registry or any(key.startswith(f"{name}-v") for key in gym.registry)


def _import_suites(name: str) -> None:
    owners = [suite for suite, prefixes in _SUITES.items() if name.startswith(prefixes)]
    for suite in owners or _SUITES:
        if owners or importlib.util.find_spec(suite):
            optional(suite, "envs")
