"""Keeps an update from wrecking a good policy: `critic_warmup` and `max_kl`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory

_MOST_TRIES = 8
_RAMP_ROLLOUTS = 100


def is_warming_up(agent: Any) -> bool:
    return agent.steps < getattr(agent.settings, "warmup_steps", 0)


@contextlib.contextmanager
def guarding(agent: Any, rollout: Trajectory) -> Iterator[None]:
    """Around the update on `rollout`."""
    if getattr(agent.settings, "warmup_steps", 0):
        agent.tracker.add(critic_warmup=is_warming_up(agent))
    if is_warming_up(agent):
        temperature = [agent.log_alpha] if hasattr(agent, "log_alpha") else []
        with _frozen(_actor_weights(agent) + [x for x in temperature if x.requires_grad]):
            yield
    elif limit := getattr(agent.settings, "max_kl", None):
        with _within(limit * _ramp(agent) ** 2, agent, rollout):
            yield
    else:
        yield


def _ramp(agent: Any) -> float:
    """The share of a full step. It starts small, while the new critic has seen few failures."""
    settings = agent.settings
    if not settings.warm_start:
        return 1.0
    rollouts = (agent.steps - settings.warmup_steps) / (settings.num_envs * settings.rollout_length)
    return float(min(1.0, (rollouts + 1) / _RAMP_ROLLOUTS))


def _actor_weights(agent: Any) -> list[Tensor]:
    network = agent.policy_network
    parts = network.encoder, network.core, network.heads["action"], agent.distribution
    return [weight for part in parts for weight in part.parameters() if weight.requires_grad]


@contextlib.contextmanager
def _frozen(weights: list[Tensor]) -> Iterator[None]:
    for weight in weights:
        weight.requires_grad, weight.grad = False, None
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True


@contextlib.contextmanager
def _within(limit: float, agent: Any, rollout: Trajectory) -> Iterator[None]:
    """Shortens the actor's step until its KL from the policy that acted is at most `limit`.

    The KL is estimated as the mean of log(pi / pi_old)^2 / 2 over the actions taken. A narrow
    policy, such as a clone, thus takes small steps whatever the learning rate.
    """
    weights = _actor_weights(agent)
    with torch.no_grad():
        before = [weight.clone() for weight in weights]
        acted, _ = agent.distribution.score(rollout.extras[ACTION_PARAMETERS], rollout.action)
    yield
    agent.eval()
    with torch.no_grad():
        features, share = agent.features(rollout), 1.0
        for tries in range(_MOST_TRIES + 1):
            outputs, _ = agent.network(features, rollout.state, rollout.first)
            log_prob, _ = agent.distribution.score(outputs["action"], rollout.action)
            log_ratio = torch.where(rollout.valid, log_prob - acted, 0)
            if (kl := agent.ranks.mean(log_ratio.square() / 2, rollout.valid)) <= limit:
                break
            kept = max(0.2, 0.9 * math.sqrt(limit / kl)) if tries < _MOST_TRIES else 0.0
            share *= kept
            for weight, old in zip(weights, before, strict=True):
                weight.lerp_(old, 1 - kept)
    agent.tracker.add(step_share=share)
