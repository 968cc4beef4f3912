"""A policy's pass over a batch, which all the terms of a loss share."""

import math
import weakref
from collections import UserDict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from recurl.experience.trajectory import Minibatch, Trajectory
from recurl.networks.distributions import Distribution
from recurl.networks.network import Network, SideBySide, own_state
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.ops.fusion import why_hooked, why_not_fusable

_MOST_SHARED = 2**24  # numbers in the features of a whole rollout, for them to be kept


def features_of(preprocessor: Preprocessor, batch: Trajectory, device: torch.device) -> Tensors:
    """[T * B, ...]."""
    inputs = {name: value.flatten(0, 1) for name, value in batch.inputs.items()}
    features = preprocessor(inputs, batch.first.flatten())
    return {name: value.to(device) for name, value in features.items()}


class LazyFeatures(UserDict[str, Tensor]):
    """A minibatch's features, taken from the whole's when first read. A kernel reads those."""

    def __init__(self, preprocessor: Preprocessor, batch: Minibatch, device: torch.device) -> None:
        self.preprocessor, self.batch, self.device = preprocessor, batch, device
        self._has_graph = torch.is_grad_enabled()

    @cached_property
    def data(self) -> Tensors:  # type: ignore[override]
        batch = self.batch
        if whole := self.of_whole():
            shape = batch.whole.first.shape
            return {k: batch.select(x.unflatten(0, shape)).flatten(0, 1) for k, x in whole.items()}
        with torch.set_grad_enabled(self._has_graph):
            return features_of(self.preprocessor, batch, self.device)

    def of_whole(self) -> Tensors | None:
        """Made once for all minibatches; None if they are large, or may have weights."""
        preprocessor, whole, shared = self.preprocessor, self.batch.whole, self.batch.shared
        if preprocessor not in shared:
            size = whole.first.numel() * sum(map(math.prod, preprocessor.shapes.values()))
            pays = size <= _MOST_SHARED and not why_not_fusable(preprocessor, *preprocessor.steps)
            shared[preprocessor] = features_of(preprocessor, whole, self.device) if pays else None
        return shared[preprocessor]

    @property
    def is_untouched(self) -> bool:
        return "data" not in vars(self) and self.batch.is_untouched

    def copy(self) -> Any:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}


class Unroll:
    """Unpacks as the log-probability, the entropy and the value, each [T, B].

    Each part is computed when it is first read, and only once. So `ppo_loss` can hand the whole
    pass to one kernel if nothing else needs it, and the heads alone if the `memory` was read.
    """

    _memories: list[tuple[Network, Tensor]] | None = None
    _outputs: Tensors | None = None
    _scores: tuple[Tensor, Tensor, Tensor] | None = None

    def __init__(
        self,
        network: Network | SideBySide,
        distribution: Distribution,
        features: Tensors,
        batch: Trajectory,
    ) -> None:
        self.network, self.distribution = network, distribution
        self.features, self.batch = features, batch
        self.is_fused = False  # whether a kernel has stood in for it
        self._has_graph = torch.is_grad_enabled()
        shared = vars(batch).get("shared", {})  # a minibatch's, so this is found once an update
        if (key := (Unroll, network)) not in shared:
            shared[key] = _users_parts(network)
        # Hooks and the user's modules run now, since a loss may read what they leave behind.
        if not self._has_graph or "heads" in shared[key]:
            iter(self)
        elif shared[key]:
            self._remember()

    @property
    def memory(self) -> Tensor:
        """The output [T, B, H] of the actor's core."""
        return next(memory for part, memory in self._remember() if "action" in part.heads)

    @property
    def outputs(self) -> Tensors:
        """Each head's output [T, B, size]."""
        if self._outputs is None:
            with torch.set_grad_enabled(self._has_graph):
                self._outputs = self._heads()
        return self._outputs

    def features_of_whole(self) -> Tensors | None:
        """Of the whole that the batch is part of, unless someone may have edited the batch's."""
        features: object = self.features
        is_lazy = isinstance(features, LazyFeatures) and features.batch is self.batch
        return features.of_whole() if is_lazy and features.is_untouched else None  # type: ignore[attr-defined]

    @property
    def has_memory(self) -> bool:
        return self._memories is not None

    @property
    def has_outputs(self) -> bool:
        return self._outputs is not None

    def __iter__(self) -> Iterator[Tensor]:
        if self._scores is None:
            outputs = self.outputs
            with torch.set_grad_enabled(self._has_graph):
                log_prob, entropy = self.distribution.score(outputs["action"], self.batch.action)
                self._scores = log_prob, entropy, outputs["value"].squeeze(-1)
        return iter(self._scores)

    def __getitem__(self, index: int) -> Tensor:
        return [*self][index]

    def _heads(self) -> Tensors:
        if why_not_fusable(self.network, *self.network.parts.values()):  # then its forward counts
            return self.network(self.features, self.batch.state, self.batch.first)[0]
        heads = (part.read(memory, self.features) for part, memory in self._remember())
        return {name: output for outputs in heads for name, output in outputs.items()}

    def _remember(self) -> list[tuple[Network, Tensor]]:
        if self._memories is None:
            state, first = self.batch.state, self.batch.first
            with torch.set_grad_enabled(self._has_graph):
                self._memories = [
                    (part, part.remember(self.features, own_state(state, prefix), first)[0])
                    for prefix, part in self.network.parts.items()
                ]
        return self._memories


def _users_parts(network: Network | SideBySide) -> set[str]:
    """Those of "trunk" and "heads" in which a hook or a class of the user's takes part."""

    def is_users(module: nn.Module) -> bool:
        package = type(module).__module__.partition(".")[0]
        return package not in ("recurl", "torch") or why_hooked(module) is not None

    parts = network.parts.values()
    modules = {
        "trunk": [x for part in parts for x in (*part.encoder.modules(), *part.core.modules())],
        "heads": [network, *parts, *(x for part in parts for x in part.heads.modules())],
    }
    return {name for name, own in modules.items() if any(map(is_users, own))}


class Unread(set[weakref.ref[Unroll]]):
    """The unrolls since the last step that someone still holds. A copy of an agent has none."""

    def keep(self, unroll: Unroll) -> None:
        self.add(weakref.ref(unroll, self.discard))

    def settle(self) -> None:
        """Computes what may still be read of them, before the weights move."""
        while self:
            if (unroll := self.pop()()) is not None and not unroll.is_fused:
                iter(unroll)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unread, ()
