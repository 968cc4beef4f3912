"""PPO's clipped loss."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from recurl.agents.fused import Computed, FusedLoss
from recurl.agents.learner import Losses
from recurl.agents.metrics import Tracker
from recurl.agents.unroll import Unroll
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.network import Network, SideBySide
from recurl.ops import network
from recurl.ops import ppo_loss as op
from recurl.ops.fusion import NotFusable, require, why_changed, why_not_fusable
from recurl.ops.program import Program

_HEADS = "action", "value"


def ppo_loss(
    scores: Unroll | Iterable[Tensor],
    batch: Trajectory,
    clip_range: float,
    value_coef: float,
    entropy_coef: float,
    tracker: Tracker | None = None,
) -> Losses:
    """The terms "policy", "value" and "entropy" and the extra "kl", each [T, B].

        -min(r A, clip(r, 1 - e, 1 + e) A) + value_coef (V - target)^2 - entropy_coef H(pi)

    `scores` are log pi, H and V, as from `evaluate_actions`. The batch's extras hold the actor's
    "log_prob", the "advantage" A and the "target"; r = pi / pi_old, and e is the `clip_range`.
    """
    loss = _Loss(scores, batch, _Coefficients(clip_range, value_coef, entropy_coef), tracker)
    return Losses(loss, unroll=scores if isinstance(scores, Unroll) else None)


class _Coefficients(NamedTuple):
    clip_range: float
    value_coef: float
    entropy_coef: float


class _Loss(FusedLoss):
    terms, extras = ("policy", "value", "entropy"), ("kl",)

    def __init__(
        self,
        scores: Unroll | Iterable[Tensor],
        batch: Trajectory,
        coefficients: _Coefficients,
        tracker: Tracker | None,
    ) -> None:
        super().__init__(batch.valid, tracker)
        self.scores, self.coefficients = scores, coefficients
        self.targets = [batch.extras[name] for name in ("log_prob", "advantage", "target")]

    def definition(self) -> dict[str, Tensor]:
        log_prob, entropy, value = self.scores
        old_log_prob, advantage, target = self.targets
        clip, value_coef, entropy_coef = self.coefficients

        # Masked before exp: a row with no action has no ratio, and might overflow.
        log_ratio = torch.where(self.valid, log_prob - old_log_prob, 0)
        ratio = log_ratio.exp()
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

        with torch.no_grad():
            kl, clipped = ratio - 1 - log_ratio, (ratio - 1).abs() > clip
            self.tracker.add(self.valid, kl=kl, clip_fraction=clipped, entropy=entropy)
        return {
            "policy": -surrogate,
            "value": value_coef * (value - target).square(),
            "entropy": -entropy_coef * entropy,
            "kl": kl,
        }

    def kernel(self) -> Computed:
        if not isinstance(unroll := self.scores, Unroll) or unroll.has_outputs:
            raise NotFusable("the heads' outputs were read")
        distribution, batch = unroll.distribution, unroll.batch
        if type(distribution) not in (Categorical, Gaussian):
            raise NotFusable(f"it has no kernel for {type(distribution).__name__} actions")
        require(why_changed(distribution))
        compiled, x = _program_and_input(unroll)
        mask = unroll.features.get("action_mask")
        values, means, gradient = op.run(
            *(compiled, x, batch.state),
            unroll.network.initial_state(x.shape[1]) if compiled.layout.states else {},
            batch.first,
            op.Steps(self.valid, batch.action, mask, *self.targets),
            distribution.counts if isinstance(distribution, Categorical) else distribution.log_std,
            self.coefficients,
        )
        unroll.is_fused = True
        return Computed(
            values,
            dict(zip(self.terms, means, strict=False)),
            dict(zip(("kl", "clip_fraction", "entropy"), means[3:], strict=True)),
            {frozenset(self.terms): gradient},
        )


def _program_and_input(unroll: Unroll) -> tuple[network.Compiled, Tensor]:
    """As much of the network as the kernels can take, and what PyTorch gives it [T, B, D]."""
    whole, batch = unroll.network, unroll.batch
    is_one, like = isinstance(whole, Network), batch.reward.new_empty
    if not unroll.has_memory:
        with contextlib.suppress(*[NotFusable] * is_one):
            source = whole.program_input
            tensors = like(0, source.joined_size), *batch.state.values()
            compiled = network.require(_whole, [whole], *tensors)
            return compiled, source.joined(unroll.features).unflatten(0, batch.first.shape)
    if not isinstance(whole, Network):
        raise NotFusable("the memory was read, and the critic has one of its own")
    return network.require(_heads, [whole], like(0, whole.memory_size)), unroll.memory


def _whole(whole: Network | SideBySide, program: Program, x: int) -> None:
    require(why_not_fusable(whole))
    whole.as_layers(program, x, _HEADS)


def _heads(whole: Network, program: Program, x: int) -> None:
    require(why_not_fusable(whole))
    whole.heads_as_layers(program, x, _HEADS)
