"""Tells PettingZoo's envs from others, and reads the spaces that their agents share."""

import sys
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, OWN, AgentIds
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError


def is_multi_agent(env: object) -> bool:
    return _is_a(type(env), "ParallelEnv") or takes_turns(env)


def takes_turns(env: object) -> bool:
    return _is_a(type(env), "AECEnv")


def unconverted(env: Any) -> Any:
    """`env`; in place of PettingZoo's `turn_based_aec_to_parallel`, the game inside it."""
    is_converted = type(env).__name__ == "turn_based_aec_to_parallel_wrapper"
    return env.aec_env if is_converted and is_multi_agent(env) else env


def makes_multi_agent_envs(name: str, found: object) -> bool:
    """Whether a module's member is such an env's class, or has PettingZoo's name for its maker."""
    is_class = _is_a(found, "ParallelEnv") or _is_a(found, "AECEnv")
    is_pettingzoos = str(getattr(found, "__module__", "")).startswith("pettingzoo.")
    return is_class or (
        callable(found) and (name == "parallel_env" or (name == "env" and is_pettingzoos))
    )


def refuse_near_miss(env: object) -> None:
    """An error that says how to get a PettingZoo env, if `env` is nearly one."""
    for name in ("parallel_env", "env") if isinstance(env, ModuleType) else ():
        if hasattr(env, name):
            raise RecurlError(f"This is a module. Pass its function {env.__name__}.{name}.")  # type: ignore[attr-defined]
    if hasattr(env, "possible_agents"):
        raise RecurlError(
            f"{type(env).__name__} has several agents, so it must subclass pettingzoo.ParallelEnv, "
            "or AECEnv if they take turns."
        )


def spaces_of(env: Any, added: tuple[str, ...]) -> Spaces:
    """One agent's spaces, with the `added` keys in its observation. Any key makes that a Dict."""
    agents = list(getattr(env, "possible_agents", ()))
    names = tuple(map(str, agents))
    if not names or len(set(names)) < len(names):
        raise RecurlError(
            "The env must set possible_agents in its __init__: a list that names, once each, "
            "every agent that may ever take part."
        )
    own, action = (_shared(env, agents, kind) for kind in ("observation", "action"))
    parts = dict(own.items()) if isinstance(own, Dict) else {OWN: own}
    for key in (key for key in added if key != OWN):
        if key in parts:
            raise RecurlError(f"The observation has a key {key!r} already. Rename it.")
        parts[key] = Discrete(len(agents)) if key == AGENT_ID else _state_space(env)
    spaces = Spaces(Dict(list(parts.items())) if added else own, action)
    own_keys = own.keys() if isinstance(own, Dict) else ()
    spaces.agent_ids = AgentIds(
        names, tuple(key for key in parts if added and key not in own_keys), takes_turns(env)
    )
    return spaces


def _is_a(cls: object, base: str) -> bool:
    home = sys.modules.get("pettingzoo")
    return home is not None and isinstance(cls, type) and issubclass(cls, getattr(home, base))


def _shared(env: Any, agents: list[Any], kind: str) -> Space:
    first, *others = (_space(env, agent, kind) for agent in agents)
    for agent, other in zip(agents[1:], others, strict=True):
        if not _are_alike(first, other, kind):
            raise RecurlError(
                f"The agents share one network, so they need the same {kind} space; but "
                f"{agents[0]} has {first!s:.200}, and {agent} has {other!s:.200}. Pad them to "
                "one size, as SuperSuit's pad_observations_v0 and pad_action_space_v0 do."
            )
    return first


def _space(env: Any, agent: Hashable, kind: str) -> Space:
    rule = f"The env needs a method {kind}_space(self, agent) that returns one of gymnasium.spaces"
    try:
        space = getattr(env, f"{kind}_space")(agent)
    except (AttributeError, KeyError, TypeError) as error:
        raise RecurlError(f"{rule}; for {agent!r} it raised {error!r}.") from error
    if not isinstance(space, Space):
        raise RecurlError(f"{rule}; for {agent!r} it returned {space!r:.80}.")
    return space


def _are_alike(a: Space, b: Space, kind: str) -> bool:
    """The bounds of observations may differ, as no network depends on them."""
    pairs = (
        (space, Discrete(1)) if kind == "observation" else (Discrete(1), space) for space in (a, b)
    )
    ours, theirs = (Spaces(*pair) for pair in pairs)
    try:
        ours.check_same(theirs)
    except RecurlError:
        return False
    return True


def _state_space(env: Any) -> Space:
    """`state_space` is optional in PettingZoo, so the env is asked for a state in any case."""
    env.reset(seed=0)
    try:
        state = env.state()
    except NotImplementedError:
        state = None
    except AttributeError as error:
        if error.name != "metadata":  # which PettingZoo reads to say that there is no state
            raise
        state = None
    if state is None:
        raise RecurlError("centralized_critic reads env.state(), which this env does not have.")
    if isinstance(space := getattr(env, "state_space", None), Space):
        return space
    if np.asarray(state).dtype.kind not in "biuf":
        raise RecurlError("env.state() must be an array of numbers, unless state_space is set.")
    return Box(-np.inf, np.inf, np.shape(state), np.float32)
