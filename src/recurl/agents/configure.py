"""Settles an agent's settings: the preset, the keywords, and what the env and machine decide."""

import dataclasses
import itertools
import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv

from recurl.cores import Transformer
from recurl.envs.maker import EnvLike, EnvMaker
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.settings import Settings
from recurl.settings.presets import preset
from recurl.settings.ram import require_memory
from recurl.settings.sizes import for_fewer_envs

logger = logging.getLogger("recurl")

S = TypeVar("S", bound=Settings)


def configure(
    settings_class: type[S], algorithm: str, env: EnvLike | Spaces, given: Mapping[str, Any]
) -> tuple[S, Spaces, EnvMaker | None]:
    """Complete settings, the env's spaces, and its maker unless `env` is only the spaces."""
    tuned = preset(env, algorithm).settings
    settings = settings_class.from_mapping(tuned | dict(given))
    seed = secrets.randbits(31) if settings.seed is None else settings.seed
    settings = dataclasses.replace(settings, seed=seed, device=usable_device(settings.device))
    if isinstance(env, Spaces):
        _check_weights_fit(settings)
        return settings, env, None
    _warn_of_unused(settings)
    maker = EnvMaker(env, settings.env_kwargs)
    if maker.size is not None:
        if "num_envs" in given and settings.num_envs != 1 and _is_one_env(env):
            raise RecurlError(
                f"num_envs is {settings.num_envs}, but one env was passed. "
                "Pass its id, or a function that makes one."
            )
        settings = dataclasses.replace(settings, num_envs=maker.size)
    usual = dataclasses.replace(settings, num_envs=tuned.get("num_envs", settings_class.num_envs))
    settings = dataclasses.replace(settings, **for_fewer_envs(usual, settings.num_envs, given))  # type: ignore[arg-type]
    _check_weights_fit(settings)
    _check_rollout_fits(settings, maker.spaces)
    wanted = settings.workers if "workers" in given or settings.workers else None
    workers = maker.plan_workers(wanted, settings.num_envs)
    return dataclasses.replace(settings, workers=workers), maker.spaces, maker


def keywords_for(settings: Settings, env: EnvLike | None, *, is_own: bool) -> dict[str, Any]:
    """The keywords that make an agent with these `settings` on `env`, its own or another.

    They name every field, so that no preset fills one in, except what `env` itself decides.
    """
    keywords = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    is_made = not (env is None or isinstance(env, str) or callable(env))
    if is_made or not is_own:
        keywords["env_kwargs"] = {}
    if is_made:
        del keywords["num_envs"], keywords["workers"]
    return keywords


def runs_users_code(agent: Any) -> bool:
    """Whether training runs more than recurl's code, and Gymnasium's own envs."""
    spec = gym.registry.get(agent.env_id or "")
    homes = [type(agent).__module__, str(spec and spec.entry_point)]
    has_modules = agent.settings.encoder is not None or agent.settings.has_own_core
    return has_modules or not all(home.startswith(("recurl.", "gymnasium.")) for home in homes)


def usable_device(name: str) -> str:
    """The device's name in full; an error if this machine cannot train on it."""
    if name.lower() == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.empty(0, device=name.lower())
        if probe.is_meta:
            raise RuntimeError("it holds no values")
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise RecurlError(f"The device {name!r} cannot be used ({cause}). Try cpu.") from error
    return str(probe.device)


def _is_one_env(env: object) -> bool:
    return isinstance(env, gym.Env) and not isinstance(env, VectorEnv)  # an EnvPool is both


def _warn_of_unused(settings: Settings) -> None:
    """Of settings that were changed, and that the chosen core does not read."""
    core = settings.core
    unused = [] if core in ("transformer", Transformer) else ["attention_window", "attention_heads"]
    if core == "none":
        unused += ["num_layers", "learn_initial_state"]
    elif isinstance(core, torch.nn.Module):
        unused += ["num_layers"]
    label = core if isinstance(core, str) else getattr(core, "__name__", type(core).__name__)
    for name in unused:
        if getattr(settings, name, None) != getattr(type(settings), name, None):
            logger.warning("%s has no effect with core=%r.", name, label)


def _check_weights_fit(settings: Settings) -> None:
    hidden = settings.hidden_size
    widths = [*(settings.encoder_sizes or ()), hidden, *settings.head_sizes]
    weights = 2 * hidden**2 * settings.num_layers + sum(map(math.prod, itertools.pairwise(widths)))
    require_memory(16 * weights, "The network", "Lower hidden_size, num_layers or the layer sizes.")


def _check_rollout_fits(settings: Settings, spaces: Spaces) -> None:
    observation = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    step = 2 * observation + 16 * settings.hidden_size * settings.num_layers
    require_memory(
        settings.rollout_length * (settings.num_envs * step + 1000),
        f"A rollout of {settings.rollout_length:,} steps of {settings.num_envs:,} envs",
        "Lower rollout_length or num_envs.",
    )
