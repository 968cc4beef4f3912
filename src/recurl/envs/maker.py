"""From whatever was passed as `env` to envs that can be stepped."""

import functools
import importlib
import importlib.util
import inspect
import logging
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium as gym
from gymnasium.vector import VectorEnv

from recurl import credentials
from recurl.envs.adapters.pettingzoo import reading
from recurl.envs.adapters.pettingzoo.batch import MultiAgentEnvs
from recurl.envs.adapters.pettingzoo.parallel import ParallelAdapter, team_spaces
from recurl.envs.adapters.sb3 import adapted
from recurl.envs.adapters.tensor import OnHost
from recurl.envs.compiled import CompiledEnvs, can_compile
from recurl.envs.randomness import require_distinct, warn_of_constructor
from recurl.envs.spaces import Spaces
from recurl.envs.tampering import fingerprint
from recurl.envs.trials import Trials
from recurl.envs.vector.base import EnvBatch
from recurl.envs.vector.gymnasium import GymnasiumEnvs
from recurl.envs.vector.serial import SerialEnvs
from recurl.envs.workers import WorkerEnvs, choice
from recurl.envs.workers.batch import divide
from recurl.errors import RecurlError, optional, unknown

logger = logging.getLogger("recurl")


class ParallelEnv(Protocol):
    """PettingZoo's."""

    possible_agents: list[Any]


AnyEnv = gym.Env | VectorEnv | ParallelEnv
EnvLike = str | AnyEnv | Callable[..., AnyEnv]

# Packages that register their ids on import, by how those ids begin.
_SUITES = {"ale_py": ("ALE/",), "minigrid": ("MiniGrid-", "BabyAI-"), "popgym": ("popgym-",)}
_NAMED_BY_USER: set[str] = set()


class EnvMaker:
    """An id, a function, one env or a vector env. It opens one at once, to learn the spaces.

    The agents of a parallel env get the `added` keys in their observations.
    """

    def __init__(
        self, env: EnvLike, kwargs: Mapping[str, Any], added: tuple[str, ...] = ()
    ) -> None:
        env = adapted(env)
        self._env, self._kwargs = env, dict(kwargs)
        self.can_make = isinstance(env, str) or callable(env)
        if kwargs and not self.can_make:
            raise RecurlError("env_kwargs needs an env id or a function, not an env already made.")
        first = self.make() if self.can_make else _checked(env)
        self._unused: list[Any] = [first]
        self._spec: Any = None  # as registered, if a worker may need it
        self._has_effects = False  # a call of the function changes what the next one makes
        self._should_hint = False
        self.size: int | None = None if self.can_make else 1
        """How many envs there are, unless the caller may choose."""
        if isinstance(first, VectorEnv):
            self.size = first.num_envs
        elif self.can_make:
            warn_of_constructor(first)
        is_team = reading.is_parallel(first)
        self.spaces = reading.spaces_of(first, added) if is_team else Spaces.of(first)
        self.device = str(first.tensors.device) if isinstance(first, OnHost) else None
        """Where a tensor env's tensors lie."""

    @property
    def unopened(self) -> Any:
        """The env that was made or given first, until `open` takes it."""
        return self._unused[0]

    def make(self, **kwargs: Any) -> gym.Env | VectorEnv:
        """A new env; only if `can_make`."""
        return _make_any(self._env, self._kwargs | kwargs)

    def fingerprint(self) -> object:
        """Changes when the env that was passed is stepped; None if the envs are recurl's own."""
        return None if self.can_make else fingerprint(self._env)

    def plan_workers(self, wanted: int | str | None, size: int) -> int:
        """How many workers the first `open` should get. None is 0, with a hint if envs are slow."""
        first = self._unused[0]
        if not wanted:
            self._should_hint = wanted is None and self.size is None
            return 0
        if self.size is not None or can_compile([first], self.spaces):
            if wanted != "auto":
                logger.warning("No workers start: vector, single and compiled envs stay here.")
            return 0
        self._spec = gym.registry.get(getattr(getattr(first.unwrapped, "spec", None), "id", ""))
        if size == 1:
            return 0 if wanted == "auto" else 1
        recipe = functools.partial(_make_any, self._env, self._kwargs)
        second, self._has_effects = choice.made_with_effects(
            recipe, self._function(), type(first.unwrapped)
        )
        require_distinct([first, second])
        if wanted != "auto" or self._has_effects:
            self._unused.append(second)
        if wanted != "auto":
            return min(int(wanted), size)
        if self._has_effects:
            return choice.stay("making it changes a counter, a list or a global generator")
        try:
            count = choice.measured_count(self._wrapper()(second), self._stepped_spaces(), size)
        finally:
            second.close()
        if count and not choice.can_send((recipe, self._spec)):
            return choice.stay("its function or arguments cannot be pickled")
        if count:
            logger.info("%d workers step the envs.", count)
        return count

    def make_ahead(self, size: int, workers: int) -> None:
        """Makes now all that the first `open` would make in this process."""
        if self.size is None and (self._has_effects or not workers):
            self._unused = _complete(self._unused, self.make, size)

    def open(
        self,
        size: int,
        trial_episodes: int,
        use_masks: bool,
        workers: int = 0,
        log_info: tuple[str, ...] = (),
    ) -> EnvBatch:
        """`size` envs that nobody else steps; the env that was passed can be opened only once."""
        wrap = self._wrapper(trial_episodes, use_masks, log_info)
        batch = self._open(size, trial_episodes, wrap, use_masks, workers, log_info)
        return MultiAgentEnvs(batch, self.spaces) if self.spaces.agent_ids else batch

    def _open(
        self,
        size: int,
        trial_episodes: int,
        wrap: Callable[[Any], gym.Env],
        use_masks: bool,
        workers: int,
        log_info: tuple[str, ...],
    ) -> EnvBatch:
        envs, self._unused = self._unused, []
        should_hint, self._should_hint = self._should_hint, False
        if not envs and not self.can_make:
            raise RecurlError("The agent trains on the env it was given; pass another as env=.")
        if workers:
            return self._in_workers(envs, size, wrap, use_masks, min(workers, size), log_info)
        envs = envs or [self.make()]
        if isinstance(envs[0], VectorEnv):
            if trial_episodes > 1:
                raise RecurlError("trial_episodes needs an env id, function or single env.")
            return GymnasiumEnvs(envs[0], self.spaces, use_masks, log_info)
        envs = _complete(envs, self.make, self.size or size, wrap)
        if self.can_make and can_compile(envs, self.spaces, log_info):
            return CompiledEnvs(envs, self.spaces, use_masks)
        kind = choice.TimedEnvs if should_hint else SerialEnvs
        return kind(envs, self._stepped_spaces(), use_masks, log_info=log_info)

    def _wrapper(
        self, trial_episodes: int = 1, use_masks: bool = True, log_info: tuple[str, ...] = ()
    ) -> Callable[[Any], gym.Env]:
        """What each env is put into, to be stepped."""
        if self.spaces.agent_ids and trial_episodes > 1:
            raise RecurlError("trial_episodes is for single-agent envs; leave it at 1.")
        if self.spaces.agent_ids:
            return functools.partial(
                ParallelAdapter, spaces=self.spaces, use_masks=use_masks, log_info=log_info
            )
        return functools.partial(Trials, episodes=trial_episodes) if trial_episodes > 1 else _as_is

    def _stepped_spaces(self) -> Spaces:
        return team_spaces(self.spaces) if self.spaces.agent_ids else self.spaces

    def _function(self) -> object:
        """What makes the env, be it given as such or by name."""
        if not isinstance(self._env, str):
            return self._env
        entry = self._spec.entry_point if self._spec and self._spec.id in self._env else self._env
        module, _, name = str(entry).partition(":")
        return getattr(sys.modules.get(module), name, entry)

    def _in_workers(
        self,
        envs: list[Any],
        size: int,
        wrap: Callable[[Any], gym.Env],
        use_masks: bool,
        workers: int,
        log_info: tuple[str, ...],
    ) -> WorkerEnvs:
        if self._has_effects:  # made here and handed over, so that they are those of no workers
            envs = _complete(envs, self.make, size)
        else:
            while envs:
                envs.pop().close()
        recipe = functools.partial(_make_any, self._env, self._kwargs, self._spec)
        makers = [
            functools.partial(_complete, envs[rows], recipe, rows.stop - rows.start, wrap)
            for rows in divide(size, workers)
        ]
        return WorkerEnvs(makers, size, self._stepped_spaces(), use_masks, log_info)


def _make_any(env: Any, kwargs: Mapping[str, Any], spec: Any = None) -> gym.Env | VectorEnv:
    if spec:  # a spawned worker may not have run the line that registers it
        gym.registry.setdefault(spec.id, spec)
    if isinstance(env, str):
        return make(env, kwargs)
    with credentials.kept_out_of_errors(kwargs, getattr(env, "keywords", None)):
        try:
            return _checked(env(**kwargs))
        except TypeError:
            _check_keywords(getattr(env, "__name__", "The env"), env, kwargs)
            raise


def _as_is(env: Any) -> Any:
    return env


def _complete(
    envs: list[Any], make_one: Callable[[], Any], size: int, wrap: Callable[[Any], Any] = _as_is
) -> list[gym.Env]:
    envs = [*envs, *(make_one() for _ in range(size - len(envs)))]
    require_distinct(envs)
    return [wrap(env) for env in envs]


def make(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env:
    """`gym.make`, which also finds the ids of known suites, and `module:EnvClass`."""
    with credentials.kept_out_of_errors(kwargs):  # Gymnasium's print all arguments
        return _make(env_id, kwargs)


def _make(env_id: str, kwargs: Mapping[str, Any]) -> gym.Env:
    module_name, _, name = env_id.rpartition(":")
    module = import_module(module_name) if module_name else None
    if name not in gym.registry and callable(factory := getattr(module, name, None)):
        _check_keywords(name, factory, kwargs)
        return _checked(factory(**kwargs))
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
        raise RecurlError(f"{name} does not take the env_kwargs {list(kwargs)}: {cause}") from None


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
        message = f"{name} cannot be made with the env_kwargs {list(kwargs)}: {error}."
        raise RecurlError(message) from None
    except ValueError:  # it has no signature to read
        pass


def _names_an_env(env_id: str) -> bool:
    """Whether `module:Name` is an id, an env class, or from a module that the user named."""
    module, _, name = env_id.rpartition(":")
    found = vars(sys.modules[module]).get(name)
    is_class = isinstance(found, type) and issubclass(found, gym.Env)
    is_class = is_class or reading.makes_parallel_envs(name, found)
    is_users = module in _NAMED_BY_USER and getattr(found, "__module__", None) == module
    return _is_registered(name) or is_class or is_users


def _is_registered(name: str) -> bool:
    return name in gym.registry or any(key.startswith(f"{name}-v") for key in gym.registry)


def _import_suites(name: str) -> None:
    owners = [suite for suite, prefixes in _SUITES.items() if name.startswith(prefixes)]
    for suite in owners or _SUITES:
        if owners or importlib.util.find_spec(suite):
            optional(suite, "envs")


def _checked(env: object) -> Any:
    if isinstance(env := adapted(env), gym.Env | VectorEnv) or reading.is_parallel(env):
        return env
    reading.refuse_near_miss(env)
    raise RecurlError(
        "env must be a Gymnasium id, a gymnasium.Env or VectorEnv, a tensor env, a "
        "pettingzoo.ParallelEnv, or a function that returns one; "
        f"got {type(env).__module__}.{type(env).__name__}."
    )
