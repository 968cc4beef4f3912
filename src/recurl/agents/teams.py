"""The settings that only PettingZoo's parallel envs have."""

import dataclasses
from typing import Any, TypeVar

from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, ENV_STATE
from recurl.envs.maker import EnvLike, EnvMaker
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.settings import Settings

S = TypeVar("S", bound=Settings)

# What each setting adds to an agent's observation.
_KEYS = {"agent_ids": AGENT_ID, "centralized_critic": ENV_STATE}


def maker_for(env: EnvLike, settings: Settings) -> EnvMaker:
    chosen = [name for name in _KEYS if getattr(settings, name, False)]
    maker = EnvMaker(env, settings.env_kwargs, tuple(_KEYS[name] for name in chosen))
    if chosen and not maker.spaces.agent_ids:
        raise RecurlError(f"{chosen[0]} needs a PettingZoo parallel env; leave it out.")
    return maker


def with_inputs(settings: S, spaces: Spaces) -> S:
    """With the added keys among the roles' inputs: ids for both, the state for the critic."""
    added = [key for name, key in _KEYS.items() if getattr(settings, name, False)]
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
