"""PPO's clipped loss."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl.agents.fused import Computed, FusedLoss
from recurl.agents.learner import Losses
from recurl.agents.metrics import Tracker
from recurl.agents.unroll import LazyFeatures, Unroll, features_of
from recurl.experience.trajectory import Minibatch, Trajectory
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.joining import Joined
from recurl.networks.network import Network, SideBySide
from recurl.networks.preprocessing import Preprocessor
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
    coefficients = _Coefficients(clip_range, value_coef, entropy_coef)
    loss = _Loss(scores, batch.valid, _Targets(batch), coefficients, tracker)
    return Losses(loss, unroll=scores if isinstance(scores, Unroll) else None)


class _Coefficients(NamedTuple):
    clip_range: float
    value_coef: float
    entropy_coef: float


class _Targets:
    """The actor's log-probability, the advantage and the target [T, B], as they are now."""

    def __init__(self, batch: Trajectory) -> None:
        self.batch, self.is_lazy = batch, isinstance(batch, Minibatch) and batch.is_untouched
        source = batch.whole if isinstance(batch, Minibatch) and self.is_lazy else batch
        self.tensors = [source.extras[name] for name in ("log_prob", "advantage", "target")]

    def __iter__(self) -> Iterator[Tensor]:
        if isinstance(self.batch, Minibatch) and self.is_lazy:
            return map(self.batch.select, self.tensors)
        return iter(self.tensors)


class _Loss(FusedLoss):
    terms, extras = ("policy", "value", "entropy"), ("kl",)

    def __init__(
        self,
        scores: Unroll | Iterable[Tensor],
        valid: Tensor,
        targets: Iterable[Tensor],
        coefficients: _Coefficients,
        tracker: Tracker | None,
    ) -> None:
        super().__init__(valid, tracker)
        self.scores, self.targets, self.coefficients = scores, targets, coefficients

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
        given = self._in_place(unroll) or self._gathered(unroll)
        values, means, gradient, release = op.run(given, spread, self.coefficients)
        unroll.is_fused = True
        return Computed(
            values,
            dict(zip(self.terms, means, strict=False)),
            dict(zip(("kl", "clip_fraction", "entropy"), means[3:], strict=True)),
            {frozenset(self.terms): gradient},
            release,
        )

    def _gathered(self, unroll: Unroll) -> op.Sequences:
        batch, (compiled, x) = unroll.batch, _program_and_input(unroll)
        initial = unroll.network.initial_state(x.shape[1]) if compiled.layout.states else {}
        mask = unroll.features.get("action_mask")
        steps = op.Steps(self.valid, batch.action, mask, *self.targets)
        return op.Sequences(compiled, x, batch.state, initial, batch.first, steps)

    def _in_place(self, unroll: Unroll) -> op.Sequences | None:
        """All the sequences and a minibatch's columns, if nothing has gathered those."""
        features: object = unroll.features
        if not (isinstance(features, LazyFeatures) and isinstance(self.targets, _Targets)):
            return None
        batch, net = features.batch, unroll.network
        if not (features.is_untouched and batch is unroll.batch is self.targets.batch):
            return None
        whole = batch.whole
        sources = [*whole.inputs.values(), *whole.states.values(), *self.targets.tensors]
        key = features.preprocessor, net, *[(id(x), x._version) for x in sources]
        if key not in batch.shared:
            found = _all_sequences(features.preprocessor, net, whole, self.targets.tensors)
            batch.shared[key] = found, sources  # which are kept, so that their ids stay theirs
        if not (known := batch.shared[key][0]):
            return None
        compiled, initial = known.compiled, known.initial
        if not compiled.is_current():
            compiled = network.require(_whole, [net], known.x)
        if any(part.requires_grad for part in initial.values()):
            initial = net.initial_state(known.x.shape[1])
        return known._replace(compiled=compiled, initial=initial, columns=batch.index)


def _all_sequences(
    preprocessor: Preprocessor, net: Network | SideBySide, whole: Trajectory, targets: list[Tensor]
) -> op.Sequences | None:
    """What all minibatches of an update share; None unless the network's input has no weights."""
    try:
        joined = Joined(*(part.encoder for part in net.parts.values()))
        require(why_not_fusable(preprocessor, *preprocessor.steps))
        compiled = network.require(_whole, [net], whole.reward.new_empty(0, joined.joined_size))
    except NotFusable:
        return None
    features = features_of(preprocessor, whole, net.device)
    x = joined.joined(features).unflatten(0, whole.first.shape).contiguous()
    initial = {name: part.contiguous() for name, part in net.initial_state(x.shape[1]).items()}
    steps = op.Steps(whole.valid, whole.action, features.get("action_mask"), *targets)
    return op.Sequences(compiled, x, whole.state, initial, whole.first, steps)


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
