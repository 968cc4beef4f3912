"""PPO's clipped loss."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from recurl.agents.fused import Computed, FusedLoss
from recurl.agents.learner import Losses
from recurl.agents.metrics import Tracker
from recurl.agents.unroll import Unroll
from recurl.experience.trajectory import Minibatch, Trajectory
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.joining import Joined
from recurl.networks.network import Network, SideBySide
from recurl.networks.preprocessing import Tensors
from recurl.ops import network
from recurl.ops import ppo_loss as op
from recurl.ops.fusion import NotFusable, require, why_changed, why_not_fusable
from recurl.ops.program import Program

_HEADS = "action", "value"
_Input = tuple[network.Compiled, op.Sequences]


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
    coefficients = _Coefficients(clip_range, value_coef, entropy_coef)
    loss = _Loss(scores, batch.copy(), coefficients, tracker)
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
        self.scores, self.batch, self.coefficients = scores, batch, coefficients

    def definition(self) -> dict[str, Tensor]:
        log_prob, entropy, value = self.scores
        old_log_prob, advantage, target = _targets(self.batch)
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
        if not isinstance(unroll := self.scores, Unroll):
            raise NotFusable("the heads' outputs were read")
        if unroll.has_outputs:
            require(why_not_fusable(unroll.network, *unroll.network.parts.values()))
            raise NotFusable("the heads' outputs were read")
        distribution = unroll.distribution
        if type(distribution) not in (Categorical, Gaussian):
            raise NotFusable(f"it has no kernel for {type(distribution).__name__} actions")
        require(why_changed(distribution))
        is_choice = isinstance(distribution, Categorical)
        spread: Any = distribution.counts if is_choice else distribution.log_std
        given = *_network(unroll), *_steps(unroll, self.batch)
        values, means, gradient, release = op.run(*given, spread, self.coefficients)
        unroll.is_fused = True
        return Computed(
            values,
            dict(zip(self.terms, means, strict=False)),
            dict(zip(("kl", "clip_fraction", "entropy"), means[3:], strict=True)),
            {frozenset(self.terms): gradient},
            release,
        )


def _targets(batch: Trajectory) -> list[Tensor]:
    return [batch.extras[name] for name in ("log_prob", "advantage", "target")]


def _network(unroll: Unroll) -> tuple[network.Compiled, op.Sequences, ndarray | None]:
    """As much of the network as the kernels can take, what that reads, and which of its columns."""
    net, batch = unroll.network, unroll.batch
    try:
        if unroll.has_memory:
            raise NotFusable("the memory was read, and the critic has one of its own")
        if found := _in_place(unroll):
            return *found, batch.index  # type: ignore[attr-defined]
        return *_sequences(net, batch, unroll.features), None
    except NotFusable:
        if not isinstance(net, Network):
            raise
    memory = unroll.memory
    return network.require(_heads, [net], memory), op.Sequences(memory, {}, {}, batch.first), None


def _sequences(net: Network | SideBySide, batch: Trajectory, features: Tensors) -> _Input:
    source, state = net.program_input, batch.state
    like = batch.valid.new_empty(0, source.joined_size, dtype=torch.float32)
    compiled = network.require(_whole, [net], like, *state.values())
    x = source.joined(features).unflatten(0, batch.first.shape)
    return compiled, op.Sequences(x, state, net.initial_state(x.shape[1]), batch.first)


def _in_place(unroll: Unroll) -> _Input | None:
    """The whole's sequences, which all its minibatches share; None if their input has weights."""
    net, batch, features = unroll.network, unroll.batch, unroll.features_of_whole()
    if not (features and isinstance(batch, Minibatch)):
        return None
    known = batch.shared.get(key := (op.Sequences, net))
    if not (known and known[0].is_current()):
        try:
            Joined(*(part.encoder for part in net.parts.values()))
        except NotFusable:
            return None
        known = _sequences(net, batch.whole, features)
        if not any(part.requires_grad for part in known[1].initial.values()):
            batch.shared[key] = known
    return known


def _steps(unroll: Unroll, batch: Trajectory) -> tuple[op.Steps, ndarray | None]:
    """What the loss reads beside the heads, and which of its columns."""
    features = unroll.features_of_whole()
    is_shared = features is not None or "action_mask" not in unroll.features
    if is_shared and isinstance(batch, Minibatch) and batch.has_steps_of(unroll.batch):
        whole, mask = batch.whole, (features or {}).get("action_mask")
        if (key := (op.Steps, mask is None)) not in batch.shared:
            batch.shared[key] = op.Steps(whole.valid, whole.action, mask, *_targets(whole))
        return batch.shared[key], batch.index
    mask = unroll.features.get("action_mask")
    return op.Steps(batch.valid, unroll.batch.action, mask, *_targets(batch)), None


def _whole(whole: Network | SideBySide, program: Program, x: int) -> None:
    require(why_not_fusable(whole))
    whole.as_layers(program, x, _HEADS)


def _heads(whole: Network, program: Program, x: int) -> None:
    require(why_not_fusable(whole))
    whole.heads_as_layers(program, x, _HEADS)
