"""Under the probes an agent runs its PyTorch definitions. This holds its kernels to those."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from recurl.agents.base import Agent
from recurl.agents.learner import Losses
from recurl.auditing.findings import Finding, fault
from recurl.auditing.sites import NOWHERE
from recurl.errors import RecurlError
from recurl.experience.trajectory import ACTION_PARAMETERS, Trajectory
from recurl.losses import masked_mean
from recurl.ops import backend
from recurl.ops.categorical import FORBIDDEN
from recurl.ops.noise import drawing_from

_ROWS, _COLUMNS = 16, 16  # few rows, so that rounding cannot build up through time
_TOLERANCE = 0.01  # of the size of what is compared
_FIX = "This is a fault of recurl's. Report it, and until then set NUMBA_DISABLE_JIT=1."


def check_compiled(agent: Agent) -> list[Finding]:
    """On one more rollout of `agent`, which must be a copy: its acting, and its gradient."""
    errors = {}
    # A bad env is for the other checks to name.
    with contextlib.suppress(RecurlError), torch.enable_grad():
        if load_kernels(agent):
            errors["acting differs from the learner's network"] = _acting_error(agent)
        for batch in _a_batch(agent):
            errors["gradient differs from that of the loss's definition"] = _loss_error(
                agent, batch
            )
    return [
        fault("compiled-mismatch", NOWHERE, f"The compiled {what} by {error:.0%}.", _FIX)
        for what, error in errors.items()
        if error > _TOLERANCE
    ]


def load_kernels(agent: Agent) -> bool:
    """Whether it acts in compiled code. Compiling that must not use up the audit's time."""
    return bool(agent.collector) and agent.policy().backend == "compiled"


def kernel_cache() -> list[Path]:
    """The folder of compiled kernels, if any. Were it private, each audit would compile anew."""
    if not backend.available():
        return []
    from recurl.ops.cpu import jit

    return [folder] if (folder := jit.cache_folder()) else []


def _acting_error(agent: Agent) -> float:
    assert agent.collector is not None
    rollout = agent.collector.collect(agent.policy(), _ROWS)
    inputs = {name: value.flatten(0, 1) for name, value in rollout.inputs.items()}
    with torch.no_grad():
        features = agent.preprocessor(inputs, rollout.first.flatten())
        learned, _ = agent.network(features, rollout.state, rollout.first)
    outputs = rollout.extras[ACTION_PARAMETERS], learned["action"]
    return _error(*(torch.where(x > FORBIDDEN, x, 0)[rollout.valid] for x in outputs))


def _a_batch(agent: Agent) -> Iterator[Trajectory]:
    """The last that reaches the loss in one more update, so the policy has moved since it acted."""
    with mock.patch.object(agent, "losses", wraps=agent.losses) as losses:
        next(agent.updates(1))
    for call in losses.call_args_list[-1:]:
        if len(call.args) == 1 and isinstance(batch := call.args[0], Trajectory):
            yield batch.columns(torch.arange(min(_COLUMNS, batch.valid.shape[1])))


def _loss_error(agent: Agent, batch: Trajectory) -> float:
    weights = [weight for weight in agent.parameters() if weight.requires_grad]
    with drawing_from(0):
        taken = {
            names: found[0]
            for fused, names in Losses(agent.losses(batch)).fused().items()
            if (found := fused.take(names, batch.valid, 1))
        }
    if not any(one.pairs for one in taken.values()):
        return 0.0
    tensors, gradients = zip(*(pair for one in taken.values() for pair in one.pairs), strict=True)
    kernels = torch.autograd.grad(tensors, weights, gradients, materialize_grads=True)
    with drawing_from(0):
        terms = agent.losses(batch)
        loss = masked_mean(torch.stack([terms[n] for ns in taken for n in ns]).sum(0), batch.valid)
    if not loss.requires_grad:
        return 0.0
    expected = torch.autograd.grad(loss, weights, materialize_grads=True)
    return _error(*(torch.cat([part.flatten() for part in parts]) for parts in (kernels, expected)))


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-4))
