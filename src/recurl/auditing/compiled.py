"""Under the probes an agent runs its readable code. This holds its compiled code to that."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.agents import stock_ppo
from recurl.agents.stock_sac import StockStep
from recurl.auditing.findings import Finding, fault
from recurl.auditing.sites import NOWHERE
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.losses import masked_mean
from recurl.ops.categorical import FORBIDDEN
from recurl.ops.clipped_loss import Gradient
from recurl.ops.noise import drawing_from
from recurl.ops.program import is_stock

_ROWS, _COLUMNS = 16, 16  # few rows, so that rounding cannot build up through time
_TOLERANCE = 0.01  # of the size of what is compared
_FIX = "This is a fault of recurl's. Report it, and until then set NUMBA_DISABLE_JIT=1."


def check_compiled(agent: Any) -> list[Finding]:
    """On one more rollout of `agent`, which must be a copy: its acting, and its gradient."""
    acts_as_stock = is_stock(agent, "collect", "policy", "unroll", "features")
    if not (acts_as_stock and agent.policy().frozen(1)):
        return []
    errors = {}
    # A bad env is for the other checks to name.
    with contextlib.suppress(RecurlError), torch.enable_grad():
        rollout = agent.collector.collect(agent.policy(), _ROWS)
        with torch.no_grad():
            learned = agent.unroll(agent.network, rollout)
        outputs = rollout.extras["action_parameters"], learned["action"]
        allowed = [torch.where(x > FORBIDDEN, x, 0)[rollout.valid] for x in outputs]
        errors["acting differs from the learner's network"] = _error(*allowed)
        if stock_ppo.applies(agent):
            errors["gradient differs from that of PPO's losses"] = _ppo_error(agent, rollout)
        elif (step := StockStep.of(agent)) and agent.replay.transitions:
            errors["gradient differs from that of SAC's losses"] = _sac_error(agent, step)
    return [
        fault("compiled-mismatch", NOWHERE, f"The compiled {what} by {error:.0%}.", _FIX)
        for what, error in errors.items()
        if error > _TOLERANCE
    ]


def _ppo_error(agent: Any, rollout: Trajectory) -> float:
    if not rollout.valid.any():
        return 0.0
    batch = agent.sequences_with_targets(rollout)
    columns = np.arange(min(_COLUMNS, batch.valid.shape[1]))
    batch = batch.columns(torch.from_numpy(columns))
    # As if the policy had moved on, so that some ratios are clipped.
    batch.extras["log_prob"] += 0.3 * torch.randn(batch.valid.shape)
    compiled = stock_ppo.compiled_loss(agent, batch, len(columns))
    gradient = stock_ppo.weigh(agent, compiled, len(columns))
    compiled(columns)
    return _gradient_error(agent, batch, gradient)


def _sac_error(agent: Any, step: StockStep) -> float:
    batch = agent.replay.sample(_COLUMNS, agent.rng)
    with drawing_from(0):
        *_, gradient = step.gradient(batch)
    with drawing_from(0):
        return _gradient_error(agent, batch, gradient)


def _gradient_error(agent: Any, batch: Trajectory, gradient: Gradient) -> float:
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    loss = masked_mean(torch.stack(list(agent.losses(batch).values())).sum(0), batch.valid)
    if not loss.requires_grad:
        return 0.0
    expected = torch.autograd.grad(loss, weights, materialize_grads=True)
    agent.zero_grad()
    gradient.backward()
    found = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    return _error(*(torch.cat([part.flatten() for part in parts]) for parts in (found, expected)))


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-4))
