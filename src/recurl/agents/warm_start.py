"""Gives a new agent the policy and the normalisers of another. See also `fine_tuning`."""

import copy
import dataclasses
import logging
from typing import TYPE_CHECKING, Any, cast

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from recurl.agents import references
from recurl.agents.learner import Learner
from recurl.agents.optim import Adam, descend
from recurl.agents.schedules import scheduled
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks.distributions import EpsilonGreedy, SquashedGaussian
from recurl.policy.policy import Sampler
from recurl.settings import Settings
from recurl.settings.fields import Recorded, convert, describe
from recurl.settings.roles import ActorSettings

if TYPE_CHECKING:
    from recurl.agents.base import Agent

logger = logging.getLogger("recurl")

_STEPS, _LEAST_LENGTH = 4096, 32  # that the source plays to refit a head, over all envs and in each
_GRADIENT_STEPS, _BATCH, _RATE = 600, 256, 1e-2
DEFAULTS = {"shared_core": False, "max_kl": 0.02, "entropy_coef": 0.0}
_DISTIL = "For another network, distil it first: BC(env, teacher=agent)."


def source_in(keywords: dict[str, Any], settings_class: type[Settings]) -> "Agent | None":
    """The agent to start from, or None. A loaded agent has had its warm start."""
    source = references.given(keywords, "warm_start")
    if (
        source is None
        or isinstance(source, Recorded)
        or not issubclass(settings_class, ActorSettings)
    ):
        return None
    references.check_not_a_label("warm_start", source)
    source = references.agent_at("warm_start", source) if isinstance(source, str) else source
    if not isinstance(source, Learner):
        hint = " BC(env, teacher=model) makes one of another library's."
        raise RecurlError(
            "warm_start must be one of recurl's agents, or the folder that one was saved in; "
            f"got {source!r:.80}.{hint * hasattr(source, 'predict')}"
        )
    if type(source).__module__.startswith("recurl.sb3."):
        raise RecurlError(
            f"A converted model keeps sb3-contrib's network. Call its own learn. {_DISTIL}"
        )
    if isinstance(source.distribution, EpsilonGreedy):
        raise RecurlError(
            f"{type(source).__name__} has action values, and no policy to warm-start from. "
            "Distil it first: BC(env, teacher=agent)."
        )
    return cast("Agent", source)


def keywords_after(
    source: "Agent", keywords: dict[str, Any], settings_class: type[Settings]
) -> dict[str, Any]:
    """`keywords`, completed by the source's network and by the defaults of fine-tuning."""
    known, taken = describe(settings_class), {}
    for name in [name for name, (_, rule) in known.items() if rule.inherited]:
        theirs = getattr(source.settings, name)
        if name not in keywords:
            taken[name] = copy.deepcopy(theirs) if isinstance(theirs, nn.Module) else theirs
        elif not callable(theirs) and convert(name, keywords[name], *known[name]) != theirs:
            raise RecurlError(
                f"The policy of warm_start has {name}={theirs!r}, so leave {name} out. {_DISTIL}"
            )
    taken["actor_inputs"] = getattr(source.settings, "actor_inputs", None)
    return {k: v for k, v in DEFAULTS.items() if k in known} | taken | keywords


def carry(source: "Agent", agent: "Agent", keeps_own_std: bool) -> None:
    """Copies the actor and the normalisers. The critic and the optimisers stay new."""
    theirs, ours = source.policy_network, agent.policy_network
    steps = [dict(one.preprocessor._by_name()) for one in (source, agent)]
    names = _paired(source.actor_spaces, agent.actor_spaces) | {"prev_reward": "prev_reward"}
    pairs: list[tuple[nn.Module, nn.Module]]
    pairs = [(steps[0][old], steps[1][new]) for old, new in names.items() if old in steps[0]]
    pairs += [(theirs.encoder, ours.encoder), (theirs.core, ours.core)]
    pairs += [(theirs.change, ours.change)] if theirs.change and ours.change else []
    squashes = {isinstance(one.distribution, SquashedGaussian) for one in (source, agent)}
    if len(squashes) == 1:
        pairs += [(theirs.heads["action"], ours.heads["action"])]
        pairs += [] if keeps_own_std else [(source.distribution, agent.distribution)]
    for old, new in pairs:
        if repr(old) != repr(new):
            raise RecurlError(
                f"The policy of warm_start has {old!r:.200}, where {type(agent).__name__} has "
                f"{new!r:.200}. {_DISTIL}"
            )
        new.load_state_dict(old.state_dict())
    agent.preprocessor.has_seen_masks.copy_(source.preprocessor.has_seen_masks)
    if agent.settings.normalize_rewards and agent.settings.gamma == source.settings.gamma:
        agent.reward_scale.load_state_dict(source.reward_scale.state_dict())
    if len(squashes) == 2:
        _refit_head(source, agent, keeps_own_std)


def _paired(theirs: Spaces, ours: Spaces) -> dict[str, str]:
    """For each leaf of the source's actor, the agent's. A plain observation may now be a key."""
    is_lone = len(theirs.leaves) == len(ours.leaves) == 1

    def outline(spaces: Spaces) -> list[Any]:
        leaves = (
            dataclasses.replace(leaf, name="", path=()) if is_lone else leaf
            for leaf in spaces.leaves
        )
        return [(x.name, x.shape if isinstance(x.space, Box) else x.space) for x in leaves]

    if outline(theirs) != outline(ours) or theirs.to_json()["action"] != ours.to_json()["action"]:
        has_more = theirs.action == ours.action and len(ours.keys) > len(theirs.keys)
        hint = " Name the keys that it read as actor_inputs." * has_more
        raise RecurlError(
            f"The policy of warm_start was made for observations {theirs.observation} and actions "
            f"{theirs.action}; this actor has {ours.observation} and {ours.action}.{hint}"
        )
    return {old.name: new.name for old, new in zip(theirs.leaves, ours.leaves, strict=True)}


def _refit_head(source: "Agent", agent: "Agent", keeps_own_std: bool) -> None:
    """Between a Gaussian and SAC's squashed one, where the same outputs mean other actions.

    That is clip(m) against tanh(m), so the head is fitted to the actions of steps that the source
    plays. `agent` must have the source's encoder, core and normalisers already.
    """
    head: Any
    head, size = agent.policy_network.heads["action"], agent.spaces.action_size
    theirs: Any = copy.deepcopy(source.policy_network.heads["action"]).to(agent.device)
    if repr(list(theirs)[:-1]) != repr(list(head)[:-1]):
        raise RecurlError("The policy of warm_start has another head. Distil it with BC first.")
    distribution: Any = copy.deepcopy(source.distribution).to(agent.device)
    memory = _played(agent, theirs, distribution)
    with torch.no_grad():
        for old, new in zip(theirs.parameters(), head.parameters(), strict=True):
            rows = slice(size if old.shape != new.shape else None)
            new.zero_()[rows] = old[rows]
        outputs = theirs(memory)
        action = distribution.mode(outputs).clamp(-1, 1)
    _fit(agent, head, memory, action)
    with torch.no_grad():
        if not isinstance(distribution, SquashedGaussian):
            head[-1].bias[size:] = distribution.log_std
        elif not keeps_own_std:
            std = distribution.describe(outputs)["std"]
            agent.distribution.get_parameter("log_std").copy_(std.mean(0).clamp(min=1e-2).log())
        error = (agent.distribution.mode(head(memory)).clamp(-1, 1) - action).abs().mean()
    logger.info("The head was refitted: its actions are %.2g from those of warm_start.", error)


def _played(agent: "Agent", head: nn.Module, distribution: Any) -> Tensor:
    """The core's outputs [N, H] while the agent acts through `head`. These steps do not count."""
    if (collector := agent.collector) is None:
        raise RecurlError("A warm start to or from SAC needs an env.")
    network = copy.deepcopy(agent.policy_network)
    network.heads = nn.ModuleDict({"action": head})
    policy = agent.policy(network)
    policy.distribution, policy.chooser = distribution, Sampler(distribution, agent.rng)
    rollout = collector.collect(policy, max(_LEAST_LENGTH, _STEPS // agent.settings.num_envs))
    collector.take_episodes(), collector.take_info()
    collector.restart()
    rollout = rollout.to(agent.device)
    with torch.no_grad():
        return network.remember(agent.features(rollout), rollout.state, rollout.first)[0][
            rollout.valid
        ]


def _fit(agent: "Agent", head: nn.Module, memory: Tensor, action: Tensor) -> None:
    optimizer = Adam(head.parameters(), _RATE, eps=1e-8)
    for step in range(_GRADIENT_STEPS):
        rows = torch.from_numpy(agent.rng.integers(len(memory), size=_BATCH)).to(agent.device)
        loss = (agent.distribution.mode(head(memory[rows])) - action[rows]).square().mean()
        descend(optimizer, [loss], scheduled(1.0, "cosine", step / _GRADIENT_STEPS), None)
    optimizer.zero_grad()
