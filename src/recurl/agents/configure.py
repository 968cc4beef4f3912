"""Settles an agent's settings: the preset, the keywords, and what the env and machine decide.

It also says how the env's spaces are read, and which settings have no effect.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import secrets
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from gymnasium.vector import VectorEnv
from torch.nn.modules.dropout import _DropoutNd

from recurl.agents import self_play
from recurl.agents.devices import usable_device
from recurl.agents.opponents import opponent_from
from recurl.agents.seeding import seeded
from recurl.cores.build import core_info
from recurl.envs import masks
from recurl.envs.actions import STAND_IN
from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, ENV_STATE
from recurl.envs.adapters.pettingzoo.reading import is_multi_agent
from recurl.envs.factory import EnvFactory, EnvLike, is_recipe, resolved
from recurl.envs.leaves import Entities, Leaf
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks.images import as_image, is_in_doubt
from recurl.settings import HybridDQNSettings, PPOSettings, Settings
from recurl.settings.fields import Recorded, describe
from recurl.settings.presets import under
from recurl.settings.ram import require_memory
from recurl.settings.sizes import for_fewer_envs

if TYPE_CHECKING:
    from recurl.agents.base import Agent

logger = logging.getLogger("recurl")

S = TypeVar("S", bound=Settings)

# What each setting adds to the observation of an agent in a PettingZoo env.
_ADDED_KEYS = {"agent_ids": AGENT_ID, "centralized_critic": ENV_STATE}
_PRIVILEGED = ("critic", "privileged", "teacher")  # groups of a tensor env's observation
_WIDE = 1e5  # half the range of an action whose bounds may only stand in for none
_FOR_CORES = (
    *("attention_window", "attention_heads"),
    *("num_layers", "learn_initial_state", "core_learning_rate"),
)


class _Saved(int):
    """`space_rules` among the keywords of an agent that is loaded or cloned."""


def _is_saved(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get("space_rules"), _Saved)


def configure(
    settings_class: type[S], algorithm: str, env: EnvLike | Spaces, given: Mapping[str, Any]
) -> tuple[S, Spaces, EnvMaker | None]:
    """Complete settings, the env's spaces, and its maker unless `env` is only the spaces."""
    tuned = under(given, env := resolved(env), algorithm, settings_class)
    settings = settings_class.from_mapping(tuned | dict(given))
    if settings.action_selects:  # an index says nothing of the element that was chosen
        unsuited = {"prev_action", "dueling"} & vars(settings).keys() - given.keys()
        settings = dataclasses.replace(settings, **dict.fromkeys(unsuited, False))  # type: ignore[arg-type]
        _check_can_select(settings)
    seed = secrets.randbits(31) if settings.seed is None else settings.seed
    settings = dataclasses.replace(settings, seed=seed, device=usable_device(settings.device))
    if isinstance(env, Spaces):
        _check_weights_fit(settings := _for_control(settings, env, {*tuned, *given}))
        return settings, env.under(settings.space_rules, settings.action_masks), None
    _warn_of_unused(asked := settings)
    with making_envs(env, settings):
        maker = _maker_for(env, settings)
        maker.play_against(opponent_from(given.get("opponent")))
        settings = self_play.with_defaults(settings, maker, given)
        settings = _for_control(settings, maker.spaces, {*tuned, *given})
        settings = _without_privileged_inputs(settings, maker, given)
        settings = _with_added_inputs(_with_statistics(settings, maker, given), maker.spaces)
        settings = _fitted(settings, tuned, given, env, maker)
        maker.make_ahead(settings.num_envs, int(settings.workers))
    spaces = maker.spaces.under(settings.space_rules, settings.action_masks)
    _warn_of_overruled(asked, settings, given)
    _tell_reading(spaces, settings, given)
    return settings, spaces, maker


def env_factory(env: EnvLike, kwargs: Mapping[str, Any], settings: Settings) -> EnvFactory:
    """An agent of older `space_rules` learned on what normalising wrappers gave, and keeps them."""
    return EnvFactory(env, kwargs, settings.space_rules > 2, preprocesses=settings.space_rules > 3)


def making_envs(env: object, settings: Settings, rank: int = 0) -> AbstractContextManager[None]:
    """Seeds the global generators, which an env's constructor may draw from."""
    seed = int(np.random.default_rng([settings.seed or 0, 2, rank]).integers(2**62))
    return seeded(seed, torch.device("cpu"), _is_users_env(env))


def keywords_for(settings: Settings, env: EnvLike | None, *, is_own: bool) -> dict[str, Any]:
    """The keywords that make an agent with these `settings` on `env`, its own or another.

    They name every field, so that no preset fills one in, except what `env` itself decides.
    """
    keywords = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    for name, (_, rule) in describe(type(settings)).items():
        if rule.refers and keywords[name] is not None:
            keywords[name] = Recorded(keywords[name])
    keywords["space_rules"] = _Saved(settings.space_rules)
    is_made = not (env is None or is_recipe(env))
    if is_made or not is_own:
        keywords["env_kwargs"] = {}
    if is_made:
        del keywords["num_envs"], keywords["workers"]
    return keywords


def runs_users_code(agent: Agent) -> bool:
    """Whether training runs more than recurl's code and Gymnasium's own envs, or has dropout."""
    has_modules = agent.settings.encoder is not None or agent.settings.has_own_core
    may_draw = any(
        isinstance(module, _DropoutNd)
        or not type(module).__module__.startswith(("recurl.", "torch."))
        for module in agent.modules()
    )
    return has_modules or may_draw or _is_users_env(agent.envs.id)


def _check_can_select(settings: Settings) -> None:
    if isinstance(settings, HybridDQNSettings):
        raise RecurlError(
            "HybridDQN predicts from the action's index, which with action_selects says nothing of "
            "the element that was chosen. Use PPO, DRQN or R2D2."
        )
    if getattr(settings, "dueling", False):
        raise RecurlError("A dueling head cannot score a list: pass dueling=False.")


def _maker_for(env: EnvLike, settings: Settings) -> EnvMaker:
    chosen = [name for name in _ADDED_KEYS if getattr(settings, name, False)]
    factory = env_factory(env, settings.env_kwargs, settings)
    added = tuple(_ADDED_KEYS[name] for name in chosen)
    maker = EnvMaker(factory, added=added, max_entities=settings.max_entities)
    if chosen and not maker.spaces.agent_ids:
        raise RecurlError(f"{chosen[0]} needs a PettingZoo env; leave it out.")
    return maker


def _for_control(settings: S, spaces: Spaces, chosen: Collection[str]) -> S:
    """With continuous actions, PPO's own network also reads the observation's change."""
    is_default = isinstance(settings, PPOSettings) and settings.core == PPOSettings.core
    if not (is_default and spaces.floats) or "observation_change" in chosen:
        return settings
    return dataclasses.replace(settings, observation_change=settings.encoder is None)


def _with_statistics(settings: S, maker: EnvMaker, given: Mapping[str, Any]) -> S:
    """With the normalising that the env's wrappers did, before they were switched off."""
    if not (normalized := maker.factory.normalized):
        return settings
    names = list(dict.fromkeys(normalized.values()))
    logger.warning(
        "%s %s switched off: the agent normalises by itself, and saves its statistics. "
        "Give predict, the actor and an export raw observations.",
        " and ".join(names),
        "are" if names[1:] else "is",
    )
    if _is_saved(given):  # its weights have decided it
        return settings
    return dataclasses.replace(settings, **{f"normalize_{kind}": True for kind in normalized})  # type: ignore[arg-type]


def _without_privileged_inputs(settings: S, maker: EnvMaker, given: Mapping[str, Any]) -> S:
    """As in rsl_rl, the actor reads a tensor env's group "actor" or "policy", and no other."""
    keys = [key for key in maker.spaces.keys if key not in masks.NAMES]
    own = [key for key in keys if key == ("actor" if "actor" in keys else "policy")]
    own = own or [key for key in keys if key not in _PRIVILEGED]
    is_settled = "actor_inputs" in given or _is_saved(given)
    if maker.device is None or is_settled or len(own) in (0, len(keys)):
        return settings
    others = " and ".join(repr(key) for key in keys if key not in own)
    if not hasattr(settings, "actor_inputs"):
        raise RecurlError(
            f"The env's observations hold {others}, which a policy is not meant to read, and this "
            "algorithm reads all that it is given. Leave that out of the env's observations, or "
            "use PPO, A2C or SAC."
        )
    logger.info("The actor does not read %s; actor_inputs changes that.", others)
    return dataclasses.replace(settings, actor_inputs=tuple(own))  # type: ignore[call-arg]


def _with_added_inputs(settings: S, spaces: Spaces) -> S:
    """With the added keys among the roles' inputs: ids for both, the state for the critic."""
    added = [key for name, key in _ADDED_KEYS.items() if getattr(settings, name, False)]
    actor, critic = (getattr(settings, f"{role}_inputs", None) for role in ("actor", "critic"))
    if ENV_STATE in added and ENV_STATE in (actor or ()):
        raise RecurlError(f"Only the critic reads {ENV_STATE}; leave it out of actor_inputs.")
    inputs: dict[str, Any] = {}
    if actor or (actor is None and ENV_STATE in added):
        keys = dict.fromkeys([*(actor or spaces.keys), *added])
        inputs["actor_inputs"] = tuple(key for key in keys if key != ENV_STATE or key not in added)
    if critic:
        inputs["critic_inputs"] = tuple(dict.fromkeys([*critic, *added]))
    return dataclasses.replace(settings, **inputs) if added else settings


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
    elif settings.num_envs > 1 and not maker.makes_a_second(bool(settings.workers)):
        settings = _one_env_a_process(settings, given, maker)
    columns = settings.num_envs * maker.spaces.num_agents
    usual = dataclasses.replace(settings, num_envs=tuned.get("num_envs", type(settings).num_envs))
    settings = dataclasses.replace(settings, **for_fewer_envs(usual, columns, given))  # type: ignore[arg-type]
    _check_weights_fit(settings)
    _check_rollout_fits(settings, maker.spaces)
    wanted = settings.workers if "workers" in given or settings.workers else None
    workers = maker.plan_workers(wanted, settings.num_envs)
    return dataclasses.replace(settings, workers=workers)


def _one_env_a_process(settings: S, given: Mapping[str, Any], maker: EnvMaker) -> S:
    """For a simulator that cannot be opened again while it is open."""
    room = settings.workers if isinstance(settings.workers, int) and settings.workers else 1
    if settings.num_envs <= room:
        return settings
    cause = f"A second env cannot be made beside the first ({maker.refusal})"
    if "num_envs" in given:
        maker.close()
        raise RecurlError(
            f"{cause}. If the simulator can be open only once, pass num_envs=1; "
            f"if once in each process, workers={settings.num_envs}."
        )
    logger.warning("%s, so num_envs is %d.", cause, room)
    return dataclasses.replace(settings, num_envs=room)


def _is_users_env(env: object) -> bool:
    spec = gym.registry.get(env) if isinstance(env, str) else None
    return not str(spec and spec.entry_point).startswith(("recurl.", "gymnasium."))


def _is_one_env(env: object) -> bool:
    is_single = isinstance(env, gym.Env) and not isinstance(env, VectorEnv)  # an EnvPool is both
    return is_single or is_multi_agent(env)


def _check_weights_fit(settings: Settings) -> None:
    hidden = settings.hidden_size
    widths = [*(settings.encoder_sizes or ()), hidden, *settings.head_sizes]
    weights = 2 * hidden**2 * settings.num_layers + sum(map(math.prod, itertools.pairwise(widths)))
    require_memory(16 * weights, "The network", "Lower hidden_size, num_layers or the layer sizes.")


def _check_rollout_fits(settings: Settings, spaces: Spaces) -> None:
    observation = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in spaces.leaves)
    step = 2 * observation + 16 * settings.hidden_size * settings.num_layers
    require_memory(
        settings.rollout_length * (settings.num_envs * spaces.num_agents * step + 1000),
        f"A rollout of {settings.rollout_length:,} steps of {settings.num_envs:,} envs",
        "Lower rollout_length or num_envs.",
    )


def _warn_of_unused(settings: Settings) -> None:
    """Of settings that were changed, and that the chosen core does not read."""
    core, critic_core = settings.core, getattr(settings, "critic_core", None)
    read = _read_by(core) | _read_by(core if critic_core is None else critic_core)
    unused = [name for name in _FOR_CORES if name not in read]
    label = core if isinstance(core, str) else getattr(core, "__name__", type(core).__name__)
    for name in unused:
        if getattr(settings, name, None) not in (None, getattr(type(settings), name, None)):
            logger.warning("%s has no effect with core=%r.", name, label)


def _read_by(core: object) -> set[str]:
    if info := core_info(core):
        return {*info.keywords, "core_learning_rate"} if info.keywords else set()
    own = {"learn_initial_state", "core_learning_rate"}  # the first is refused, with advice
    return own if isinstance(core, torch.nn.Module) else own | {"num_layers"}


def _warn_of_overruled(asked: Settings, settled: Settings, given: Mapping[str, Any]) -> None:
    """Of `given` settings that the env or other settings decide."""
    if "num_envs" in given and asked.num_envs != settled.num_envs:
        logger.warning("num_envs has no effect: the env is a batch of %d.", settled.num_envs)
    if given.get("shared_core") is True and not getattr(settled, "shared_core", True):
        logger.warning("shared_core has no effect: roles with their own inputs or core need two.")
    is_replaced = given.get("warm_start") is not None and not isinstance(
        given["warm_start"], Recorded
    )
    if is_replaced and getattr(settled, "preset", None) and settled.core != "mixed":
        logger.warning(
            "The network is that of warm_start, not of the preset. For the preset's, give the "
            "first agent core='mixed' and prev_action=True."
        )


def _tell_reading(spaces: Spaces, settings: Settings, given: Collection[str]) -> None:
    """Logs how each input is read, and warns of the guesses that no `given` setting has settled."""
    readings = {leaf.name: _reading(leaf, spaces, settings) for leaf in spaces.leaves}
    logger.info("Inputs: %s", "; ".join(f"{name} as {how}" for name, how in readings.items()))
    if "cnn" not in given and settings.cnn and settings.encoder is None:
        for leaf in filter(is_in_doubt, spaces.leaves):
            advice = "If it is a table or a board, try cnn=False; cnn=True keeps this reading."
            if not as_image(leaf, settings.space_rules):
                advice = "If it is an image, give it a channel axis; cnn=False keeps this reading."
            logger.warning("%s is read as %s. %s", leaf.name, readings[leaf.name], advice)
    if "action_masks" not in given and settings.action_masks and not spaces.mask_leaves:
        _warn_of_masks(spaces)
    if "space_rules" not in given:
        _warn_of_bounds(spaces)


def _reading(leaf: Leaf, spaces: Spaces, settings: Settings) -> str:
    if leaf in spaces.mask_leaves:
        return "the action mask"
    if not isinstance(leaf.space, Box):
        return "flags" if isinstance(leaf.space, MultiBinary) else "one-hot codes"
    if isinstance(leaf.space, Entities):
        return f"a list of up to {leaf.shape[0]}"
    if settings.encoder is not None:
        return f"an array {list(leaf.shape)} for your encoder"
    if not (settings.cnn and (image := as_image(leaf, settings.space_rules))):
        size = math.prod(leaf.shape)
        return f"{size:,} number{'s' * (size != 1)}" + " in a flat vector" * (len(leaf.shape) > 1)
    axis = "" if image.channel_axis is None else f" with channels on axis {image.channel_axis}"
    return f"an image {list(leaf.shape)}{axis}, by a CNN"


def _warn_of_masks(spaces: Spaces) -> None:
    flags, others = spaces.flags_under(), masks.named(spaces.leaves, ("mask", *masks.OTHER_NAMES))
    suspects = masks.named(spaces.leaves, masks.NAMES)
    suspects += [leaf for leaf in others if math.prod(leaf.shape) == flags]
    if flags and suspects:
        logger.warning(
            "%s is only an input, and is not obeyed as an action mask. One that is has the key "
            "'action_mask' and %d flags. Set action_masks=False if it is no mask.",
            suspects[0].name,
            flags,
        )


def _warn_of_bounds(spaces: Spaces) -> None:
    bounds = [bound for pair in (spaces.low, spaces.high) for bound in abs(pair[spaces.is_open])]
    stand_ins = [bound for bound in bounds if STAND_IN <= bound < math.inf]
    if stand_ins and not spaces.is_whole.all():
        logger.warning(
            "An action bound of %.3g is taken to mean none, so actions start near 1 in size. "
            "If it is real, set space_rules=1.",
            max(stand_ins),
        )
    if (widest := spaces.radius.max(initial=0)) >= _WIDE:
        logger.warning(
            "The action bounds are %.3g apart, and the first actions are about that large. If the "
            "bounds only stand in for none, make them infinite; space_rules=3 keeps this reading.",
            2 * widest,
        )
