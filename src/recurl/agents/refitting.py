"""Carries a policy between a Gaussian and SAC's squashed one.

The same outputs mean other actions there: clip(m) against tanh(m). So the head is fitted to the
source's actions, on steps that the source plays.
"""

import copy
import logging
from typing import Any

import torch
from torch import Tensor, nn

from recurl.agents.optim import Adam, descend
from recurl.agents.schedules import scheduled
from recurl.errors import RecurlError
from recurl.networks.distributions import SquashedGaussian
from recurl.policy.policy import Sampler

logger = logging.getLogger("recurl")

_STEPS, _LEAST_LENGTH = 4096, 32  # that the source plays, over all envs and in each
_GRADIENT_STEPS, _BATCH, _RATE = 600, 256, 1e-2


def refit_head(source: Any, agent: Any, keeps_own_std: bool) -> None:
    """`agent` must have the source's encoder, core and normalisers already."""
    head, size = agent.policy_network.heads["action"], agent.spaces.action_size
    theirs = copy.deepcopy(source.policy_network.heads["action"]).to(agent.device)
    if repr(list(theirs)[:-1]) != repr(list(head)[:-1]):
        raise RecurlError("The policy of warm_start has another head. Distil it with BC first.")
    distribution = copy.deepcopy(source.distribution).to(agent.device)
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
            mean, log_std = distribution._split(outputs)
            std = ((mean + log_std.exp()).tanh() - (mean - log_std.exp()).tanh()) / 2
            agent.distribution.log_std.copy_(std.mean(0).clamp(min=1e-2).log())
        error = (agent.distribution.mode(head(memory)).clamp(-1, 1) - action).abs().mean()
    logger.info("The head was refitted: its actions are %.2g from those of warm_start.", error)


def _played(agent: Any, head: nn.Module, distribution: Any) -> Tensor:
    """The core's outputs [N, H] while the agent acts through `head`. These steps do not count."""
    if (collector := agent.collector) is None:
        raise RecurlError("A warm start to or from SAC needs an env.")
    network = copy.deepcopy(agent.policy_network)
    network.heads = nn.ModuleDict({"action": head})
    policy = agent.policy(network)
    policy.distribution, policy.chooser = distribution, Sampler(distribution, agent.rng)
    rollout = collector.collect(policy, max(_LEAST_LENGTH, _STEPS // agent.settings.num_envs))
    collector.take_episodes(), collector.take_info(), collector.restart()
    rollout = rollout.to(agent.device)
    with torch.no_grad():
        return network.remember(agent.features(rollout), rollout.state, rollout.first)[0][
            rollout.valid
        ]


def _fit(agent: Any, head: nn.Module, memory: Tensor, action: Tensor) -> None:
    optimizer = Adam(head.parameters(), _RATE, eps=1e-8)
    for step in range(_GRADIENT_STEPS):
        rows = torch.from_numpy(agent.rng.integers(len(memory), size=_BATCH)).to(agent.device)
        loss = (agent.distribution.mode(head(memory[rows])) - action[rows]).square().mean()
        descend(optimizer, [loss], scheduled(1.0, "cosine", step / _GRADIENT_STEPS), None)
    optimizer.zero_grad()
