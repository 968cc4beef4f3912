"""Keeps an update from wrecking a good policy: `critic_warmup` and `max_kl`."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.settings.roles import FineTuningSettings

if TYPE_CHECKING:
    from recurl.agents.learner import Learner

_MOST_TRIES = 8
_RAMP_ROLLOUTS = 100


@contextlib.contextmanager
def guarding(agent: "Learner", rollout: Trajectory) -> Iterator[None]:
    """Around the update on `rollout`."""
    settings = agent.settings
    guard: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(settings, FineTuningSettings):
        if settings.warmup_steps:
            agent.tracker.add(critic_warmup=agent.is_warming_up)
        if agent.is_warming_up:
            guard = frozen(_actor_weights(agent))
        elif settings.max_kl:
            guard = _within(settings.max_kl * _ramp(settings, agent.steps) ** 2, agent, rollout)
    with guard:
        yield


def _ramp(settings: FineTuningSettings, steps: int) -> float:
    """The share of a full step. It starts small, while the new critic has seen few failures."""
    if not settings.warm_start:
        return 1.0
    rollouts = (steps - settings.warmup_steps) / (settings.num_envs * settings.rollout_length)
    return float(min(1.0, (rollouts + 1) / _RAMP_ROLLOUTS))


def _actor_weights(agent: "Learner") -> list[Tensor]:
    return [weight for weight in agent.actor_parameters() if weight.requires_grad]


@contextlib.contextmanager
def frozen(weights: list[Tensor]) -> Iterator[None]:
    """These take no gradient meanwhile."""
    weights = [weight for weight in weights if weight.requires_grad]
    for weight in weights:
        weight.requires_grad, weight.grad = False, None
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True


@contextlib.contextmanager
def _within(limit: float, agent: "Learner", rollout: Trajectory) -> Iterator[None]:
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
