"""Settles an agent's settings: the preset, the keywords, and what the env and machine decide."""

import dataclasses
import itertools
import math
import secrets
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from recurl.agents import notices, teams
from recurl.agents.devices import usable_device
from recurl.agents.seeding import seeded
from recurl.envs.adapters.pettingzoo.reading import is_parallel
from recurl.envs.maker import EnvLike, EnvMaker
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.settings import Settings
from recurl.settings.fields import Recorded, describe
from recurl.settings.presets import under
from recurl.settings.ram import require_memory
from recurl.settings.sizes import for_fewer_envs

S = TypeVar("S", bound=Settings)


def configure(
    settings_class: type[S], algorithm: str, env: EnvLike | Spaces, given: Mapping[str, Any]
) -> tuple[S, Spaces, EnvMaker | None]:
    """Complete settings, the env's spaces, and its maker unless `env` is only the spaces."""
    tuned = under(given, env, algorithm, settings_class)
    settings = settings_class.from_mapping(tuned | dict(given))
    seed = secrets.randbits(31) if settings.seed is None else settings.seed
    settings = dataclasses.replace(settings, seed=seed, device=usable_device(settings.device))
    if isinstance(env, Spaces):
        _check_weights_fit(settings)
        return settings, env.under(settings.space_rules, settings.action_masks), None
    notices.warn_of_unused(asked := settings)
    with making_envs(env, settings):
        maker = teams.maker_for(env, settings)
        settings = _fitted(teams.with_inputs(settings, maker.spaces), tuned, given, env, maker)
        maker.make_ahead(settings.num_envs, int(settings.workers))
    spaces = maker.spaces.under(settings.space_rules, settings.action_masks)
    notices.warn_of_overruled(asked, settings, given)
    notices.tell_reading(spaces, settings, given)
    return settings, spaces, maker


def making_envs(env: object, settings: Settings, rank: int = 0) -> AbstractContextManager[None]:
    """Seeds the global generators, which an env's constructor may draw from."""
    seed = int(np.random.default_rng([settings.seed or 0, 2, rank]).integers(2**62))
    return seeded(seed, torch.device("cpu"), _is_users_env(env))


def _fitted(
    settings: S, tuned: Mapping[str, Any], given: Mapping[str, Any], env: EnvLike, maker: EnvMaker
) -> S:
    """With the numbers of envs and workers that `maker` allows, and sizes to suit them."""
    if maker.device and "device" not in given:
        settings = dataclasses.replace(settings, device=maker.device)
    if maker.size is not None:
        if "num_envs" in given and settings.num_envs != 1 and _is_one_env(env):
            raise RecurlError(
                f"num_envs is {settings.num_envs}, but one env was passed. "
                "Pass its id, or a function that makes one."
            )
        settings = dataclasses.replace(settings, num_envs=maker.size)
    columns = settings.num_envs * maker.spaces.seats
    usual = dataclasses.replace(settings, num_envs=tuned.get("num_envs", type(settings).num_envs))
    settings = dataclasses.replace(settings, **for_fewer_envs(usual, columns, given))  # type: ignore[arg-type]
    _check_weights_fit(settings)
    _check_rollout_fits(settings, maker.spaces)
    wanted = settings.workers if "workers" in given or settings.workers else None
    workers = maker.plan_workers(wanted, settings.num_envs)
    return dataclasses.replace(settings, workers=workers)


def keywords_for(settings: Settings, env: EnvLike | None, *, is_own: bool) -> dict[str, Any]:
    """The keywords that make an agent with these `settings` on `env`, its own or another.

    They name every field, so that no preset fills one in, except what `env` itself decides.
    """
    keywords = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    for name, (_, rule) in describe(type(settings)).items():
        if rule.refers and keywords[name] is not None:
            keywords[name] = Recorded(keywords[name])
    is_made = not (env is None or isinstance(env, str) or callable(env))
    if is_made or not is_own:
        keywords["env_kwargs"] = {}
    if is_made:
        del keywords["num_envs"], keywords["workers"]
    return keywords


def runs_users_code(agent: Any) -> bool:
    """Whether training runs more than recurl's code, and Gymnasium's own envs."""
    has_modules = agent.settings.encoder is not None or agent.settings.has_own_core
    is_subclass = not type(agent).__module__.startswith("recurl.")
    homes = (type(module).__module__ for module in agent.modules())
    may_draw = any(
        "dropout" in home or not home.startswith(("recurl.", "torch.")) for home in homes
    )
    return has_modules or is_subclass or may_draw or _is_users_env(agent.envs.id)


def _is_users_env(env: object) -> bool:
    spec = gym.registry.get(env) if isinstance(env, str) else None
    return not str(spec and spec.entry_point).startswith(("recurl.", "gymnasium."))


def _is_one_env(env: object) -> bool:
    is_single = isinstance(env, gym.Env) and not isinstance(env, VectorEnv)  # an EnvPool is both
    return is_single or is_parallel(env)


def _check_weights_fit(settings: Settings) -> None:
    hidden = settings.hidden_size
    widths = [*(settings.encoder_sizes or ()), hidden, *settings.head_sizes]
    weights = 2 * hidden**2 * settings.num_layers + sum(map(math.prod, itertools.pairwise(widths)))
    require_memory(16 * weights, "The network", "Lower hidden_size, num_layers or the layer sizes.")


def _check_rollout_fits(settings: Settings, spaces: Spaces) -> None:
    observation = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    step = 2 * observation + 16 * settings.hidden_size * settings.num_layers
    require_memory(
        settings.rollout_length * (settings.num_envs * spaces.seats * step + 1000),
        f"A rollout of {settings.rollout_length:,} steps of {settings.num_envs:,} envs",
        "Lower rollout_length or num_envs.",
    )
