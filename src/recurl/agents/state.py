"""An agent's state, as saving, checkpoints, ranks and copies use it. See `docs/formats.md`.

recurl calls these functions, not `Agent`'s methods: a subclass may have a `state` of its own.
"""

import copy
import dataclasses
import logging
import operator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from recurl.agents import attributes
from recurl.agents.configure import keywords_for
from recurl.envs.factory import EnvLike
from recurl.settings import changes
from recurl.settings.fields import fixed_with
from recurl.stateful import CannotRestore
from recurl.storage import trees
from recurl.version import __version__

if TYPE_CHECKING:
    from recurl.agents.base import Agent

logger = logging.getLogger("recurl")

AGENT_FILE = "agent.json"
_EXPERIENCE = ("recurl.experience", "recurl.envs")  # their objects hold envs, or what was played

Tree = dict[str, Any]
A = TypeVar("A", bound="Agent")


def describe(agent: "Agent") -> Tree:
    """What it takes to make such an agent anew."""
    settings = {f.name: getattr(agent.settings, f.name) for f in dataclasses.fields(agent.settings)}
    own_modules = {name: _label(value) for name, value in settings.items() if callable(value)}
    settings["env_kwargs"], env_origin = agent.envs.description.to_tree()
    return {
        "recurl_version": __version__,
        "algorithm": f"{type(agent).__module__}:{type(agent).__qualname__}",
        "env": None if env_origin["lacking"] else agent.envs.id,
        "env_origin": env_origin,
        "spaces": agent.spaces.to_json(),
        "settings": {name: value for name, value in settings.items() if name not in own_modules},
        "own_modules": own_modules,
    }


def capture(agent: "Agent", full: bool = False) -> Tree:
    """All that predicting and further training need, apart from the envs and the user's code.

    If `full`, also what `of_process` gives, under "process".
    """
    return describe(agent) | {
        "steps": agent.steps,
        "sequence_length": agent.rollout_lengths.span or None,
        "rng": agent.rng.bit_generator.state,
        **weights(agent),
        "parts": {name: part.state_dict() for name, part in attributes.parts(agent).items()},
        **({"process": of_process(agent)} if full else {}),
    }


def weights(agent: "Agent") -> Tree:
    """The part of the state that decides how the agent acts."""
    return {"weights": dict(agent.state_dict()), "other_weights": attributes.unregistered(agent)}


def of_process(agent: "Agent", with_envs: bool = True) -> Tree:
    """What lets this process carry on as if it had never stopped: replay, memory, envs and such."""
    parts = attributes.parts(agent, checkpoint_only=True)
    return {
        "parts": {name: part.state_dict() for name, part in parts.items()},
        "values": attributes.values(agent),
        "generators": {k: v.bit_generator.state for k, v in attributes.generators(agent).items()},
        "running_returns": agent.reward_scale.returns,
        "collector": agent.collector.state_dict() if agent.collector and with_envs else None,
    }


def restore(agent: "Agent", state: Tree) -> None:
    """Puts what `capture` took into an agent that was made with the same settings."""
    restore_weights(agent, state)
    _restore_parts(agent, state["parts"], checkpoint_only=False)
    agent.steps = operator.index(state["steps"])
    agent.rollout_lengths.set_span(operator.index(state["sequence_length"] or 0))
    agent.rng.bit_generator.state = state["rng"]
    if "process" in state:
        restore_process(agent, state["process"])


def restore_weights(agent: "Agent", state: Tree) -> None:
    agent.load_state_dict(state["weights"])
    saved, own = state["other_weights"], attributes.unregistered(agent)
    for name in saved.keys() & own.keys():
        if own[name].requires_grad or own[name].shape == saved[name].shape:  # or it is a cache
            own[name].data.copy_(saved[name])
    modules = dict(agent.named_children())
    if lost := [name for name in saved if name not in own and name.split(".")[0] not in modules]:
        logger.warning("build makes no place for %s, so its saved weights are unused.", lost[0])
    if new := [name for name, weight in own.items() if weight.requires_grad and name not in saved]:
        logger.warning("The saved agent lacks %s, which stays untrained.", new[0])


def restore_process(agent: "Agent", saved: Tree) -> None:
    _restore_parts(agent, saved["parts"], checkpoint_only=True)
    attributes.restore_values(agent, saved["values"])
    for name, generator in attributes.generators(agent).items():
        if name in saved["generators"]:
            generator.bit_generator.state = saved["generators"][name]
    returns, envs, seats = (
        saved["running_returns"],
        agent.settings.num_envs,
        agent.spaces.num_agents,
    )
    own = agent.ranks.own(envs)
    if returns is not None and len(returns) == envs * seats:  # those of all ranks' envs
        returns = returns[own.start * seats : own.stop * seats]
    if returns is not None and len(returns) == len(own) * seats:
        agent.reward_scale.returns = returns
    if agent.collector is None:
        return
    try:
        if saved["collector"] is None:
            raise CannotRestore("they keep no state, or were divided otherwise among the ranks")
        agent.collector.load_state_dict(saved["collector"])
    except CannotRestore as reason:
        logger.warning(
            "The envs cannot be brought back to where they stood, as %s; so new episodes start. "
            "All else is restored, but the run will differ from one that never stopped.",
            reason,
        )


def save(agent: "Agent", folder: Path) -> None:
    """In a run's folder it is what `load` opens, until the run makes another checkpoint."""
    seen = sorted(path.name for path in (folder / "checkpoints").glob("*"))
    trees.write(folder / AGENT_FILE, capture(agent) | {"after_checkpoints": seen})


def clone(agent: A, env: EnvLike, settings: dict[str, Any]) -> A:
    """See `Agent.clone`. Attributes are copied, not rebuilt, so that hooks and edits stay."""
    keywords = keywords_for(agent.settings, env, is_own=agent.envs.description.is_of(env))
    keywords |= {k: copy.deepcopy(v) for k, v in keywords.items() if isinstance(v, nn.Module)}
    keywords["opponent"] = agent.envs.opponent
    twin = type(agent)(env, **keywords | settings)
    implied = changes.implied(agent.settings, twin.settings, settings)
    if implied := {name: value for name, value in implied.items() if name not in settings}:
        vars(twin)["settings"] = dataclasses.replace(twin.settings, **implied)
        settings = implied | settings
    changed = [name for name in changes.between(agent.settings, twin.settings) if name in settings]
    fixed = fixed_with(type(agent.settings), "weights") & settings.keys() | {"device"}
    ours, theirs = vars(agent), vars(twin)
    kept = {"settings", "envs", "collector", "ranks"}
    kept |= {"rng", "_predict_rng"} if "seed" in settings else set()
    kept |= {k for k, v in theirs.items() if type(v).__module__.startswith(_EXPERIENCE)}
    memo: dict[int, Any] = {id(agent): twin}
    memo |= {id(v): theirs[k] for k, v in ours.items() if k in kept and hasattr(v, "__dict__")}
    try:
        changes.check(agent.settings, twin.settings, fixed, "in a copy")
        agent.spaces.check_same(twin.spaces)
        theirs.update(copy.deepcopy({k: v for k, v in ours.items() if k not in kept}, memo))
    except BaseException:
        twin.close()
        raise
    twin.apply_settings(agent.settings, twin.settings, changed)
    twin.forget_episodes()
    return twin


def _restore_parts(agent: "Agent", saved: Tree, checkpoint_only: bool) -> None:
    """A part that is newer than the file stays as it was built."""
    for name, part in attributes.parts(agent, checkpoint_only).items():
        if saved.get(name) is not None:
            part.load_state_dict(saved[name])


def _label(module: object) -> str:
    return getattr(module, "__name__", type(module).__name__)
