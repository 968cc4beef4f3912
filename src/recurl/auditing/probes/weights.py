"""Holds the memory's weights still while the trace records, and sees which weights get gradient.

With the weights held, a learner that is right computes the actor's very numbers, so rows can be
matched by value. The optimiser still takes its step, which is then undone, so PyTorch's in-place
errors arise as they would without the audit. Heads learn throughout: one that starts at zero
would otherwise never let gradient through.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from recurl.auditing import sites
from recurl.auditing.probes.accumulation import Accumulation
from recurl.auditing.probes.graph import Graph
from recurl.auditing.probes.operations import Labels, OperationProbe, node_of
from recurl.auditing.probes.patches import Patches, defines, stored
from recurl.auditing.sites import Site
from recurl.auditing.trace import Network, Trace

_COPIES = {"clone", "contiguous", "data", "detach", "to", "type_as"}
_COPIES |= {"expand", "expand_as", "repeat", "reshape", "tile", "unsqueeze", "view", "view_as"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
_BOOKKEEPING = {"lerp", "grad", "__setitem__"}


@dataclass(eq=False)
class Owned:
    """What happened to one parameter of an optimiser."""

    parameter: Tensor
    first_value: tuple[Any, ...]
    site: Site
    steps: int = 0
    linked: bool = False
    """It had a gradient, if only of zeros."""
    moved: bool = False


class Weights:
    def __init__(
        self,
        trace: Trace,
        patches: Patches,
        operations: OperationProbe,
        networks: dict[Network, list[Tensor]],
        after_update: Callable[[], None],
    ) -> None:
        self._trace, self._patches, self._operations = trace, patches, operations
        self.networks, self._after_update = networks, after_update
        self.owned: dict[int, Owned] = {}
        self.usage, self.accumulation = Usage(trace), Accumulation(trace)
        self.steps: deque[tuple[int, Site, set[int]]] = deque(maxlen=64)
        """The latest optimiser steps: the update, the line, and the ids of the weights changed."""
        self.real_updates = 0
        self.cleared_early: Site | None = None
        """A `zero_grad` after which an optimiser stepped with no gradient at all."""
        self.blocked = False
        """A held weight is all zeros, and may be keeping gradient from others."""
        self._memory: dict[int, Tensor] = {}
        self._beside_memory: dict[int, Tensor] = {}
        self._before: list[tuple[Tensor, Tensor]] = []
        self._counted: tuple[int, int] | None = None
        self._backward_site = sites.NOWHERE
        self._stepping = self._has_optimizer = False
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        for owner in (torch.optim.Optimizer, nn.Module):
            patches.wrap(owner, "zero_grad", self._zero_grad)
        patches.on_every_class(self._hook_other_optimizer, "step")
        patches.enter_context(register_module_forward_pre_hook(lambda *_: self.settle()))

    def before_backward(self, graph: Graph) -> None:
        self.settle()
        self._backward_site = sites.here()
        parameters = [leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter)]
        if graph.taps:
            self._memory |= _parameters(graph.memory_leaves())
            self._beside_memory |= _parameters(parameters)
        if not self._has_optimizer:  # the script may have no optimiser, and step by hand
            self._before = [(weight, weight.detach().clone()) for weight in parameters]

    def settle(self, finishing: bool = False) -> None:
        """Notices an update made by hand since the last backward pass."""
        if self._before and self._patches.active and not self._stepping:
            with self._patches.measuring("an update"):
                changed = [w for w, value in self._before if not torch.equal(w, value)]
                if changed:
                    for weight, _ in self._before:
                        self._note_gradient(weight, moved=any(weight is w for w in changed))
                    self._finish_update(changed)
            self._before = []
            if not finishing:
                self._after_update()

    def _zero_grad(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.accumulation.cleared_at = sites.here() if self._trace.recording else None
        return original(*args, **kwargs)

    def _hook_other_optimizer(self, cls: type) -> None:
        """PyTorch's hooks do not reach an optimiser that is not one of its own, as recurl's."""

        def step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            has_groups = stored(optimizer, "param_groups") or defines(
                type(optimizer), "param_groups"
            )
            if not has_groups or stored(optimizer, "optimizer") is not None:
                return original(optimizer, *args, **kwargs)
            self._before_step(optimizer)
            result = original(optimizer, *args, **kwargs)
            self._after_step(optimizer)
            return result

        if defines(cls, "zero_grad") and torch.optim.Optimizer not in cls.__mro__:
            self._patches.wrap(cls, "step", step)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._patches.active:
            return
        with self._patches.measuring("an optimiser's step"):
            weights = _trainable(optimizer)
            self._before = [(w, w.detach().clone()) for w in weights if self._holds(w)]
            for weight in weights:
                self._own(weight)
            if self.accumulation.cleared_at and not any(_nonzero(w.grad) for w in weights):
                self.cleared_early = self.accumulation.cleared_at
        self._operations.paused = self._stepping = self._has_optimizer = True

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._patches.active:
            return
        self._operations.paused = self._stepping = False
        with self._patches.measuring("an optimiser's step"):
            weights = _trainable(optimizer)
            self._finish_update([weight for weight in weights if weight.grad is not None])
            for weight in weights:
                self._note_gradient(weight, moved=False)
        self._before = []
        self._after_update()

    def _own(self, weight: Tensor) -> Owned:
        if id(weight) not in self.owned:
            self.owned[id(weight)] = Owned(weight, fingerprint(weight), self._backward_site)
        return self.owned[id(weight)]

    def _note_gradient(self, weight: Tensor, moved: bool) -> None:
        owned = self._own(weight)
        owned.steps += 1
        owned.linked |= moved or weight.grad is not None
        owned.moved = owned.moved or moved or (owned.linked and _nonzero(weight.grad))

    def _finish_update(self, changed: list[Tensor]) -> None:
        trace = self._trace
        if self._counted != (trace.backwards, trace.ticks):  # several optimisers, one update
            self._counted = (trace.backwards, trace.ticks)
            trace.updates += 1
            self.real_updates += not (trace.recording and self.networks)
        changed_ids = {id(weight) for weight in changed}
        trace.moved_at |= dict.fromkeys(changed_ids, trace.ticks)
        self.accumulation.after_update(changed, sites.here())
        self.steps.append((trace.updates, sites.here(), changed_ids))
        for network, weights in self.networks.items():
            if any(id(weight) in changed_ids for weight in weights):
                network.changed_at = trace.updates
        for weight, value in self._before:
            if self._holds(weight):
                weight.data.copy_(value)
                self.blocked |= (value.ndim > 1 or value.numel() == 1) and not value.any()

    def _holds(self, weight: Tensor) -> bool:
        is_head = id(weight) in self._beside_memory and id(weight) not in self._memory
        return self._trace.recording and bool(self.networks) and not is_head


def fingerprint(weight: Tensor) -> tuple[Any, ...]:
    return weight.shape, float(weight.detach().cpu().double().sum())


def _trainable(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [w for group in optimizer.param_groups for w in group["params"] if w.requires_grad]


def _parameters(leaves: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(leaf): leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _nonzero(gradient: Tensor | None) -> bool:
    if gradient is None:
        return False
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


class Usage:
    """A parameter is used when it, or a copy of it, meets data.

    A learned initial state that is detached is used. A weight that is only saved, logged or
    initialised is not.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.first_values: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}
        """By id, each weight matrix that a layer used, and its fingerprint at that time."""
        self.cut_at: dict[Site, set[int]] = {}
        """Each line that detaches, and the ids of the parameters behind it."""
        self.copied_at: set[Site] = set()
        """The lines that wrote to weights after the first update, and their callers."""
        self.sites: dict[int, Site] = {}
        """By a parameter's id, where it was first used."""
        self.was_fed: dict[int, bool] = {}
        """By the id of a layer's parameter, whether that layer ever read anything but zeros."""
        self._copies: Labels[int] = Labels()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        owners = [id(t) if isinstance(t, nn.Parameter) else self._copies.get(t) for t in inputs]
        if name in ("detach", "data") and inputs and inputs[0].requires_grad:
            if (site := sites.here()) not in self.cut_at:
                behind = Graph.behind([node_of(inputs[0])]).leaves or inputs
                self.cut_at[site] = set(map(id, behind))
        elif name in _LAYERS and len(owners) > 1 and isinstance(inputs[1], nn.Parameter):
            if id(inputs[1]) not in self.first_values:
                self.first_values[id(inputs[1])] = inputs[1], fingerprint(inputs[1])
        elif name in ("copy_", "lerp_", "mul_") and self._trace.updates and any(owners):
            self.copied_at.update(sites.stack(3))
        if name in _COPIES:
            if owners and owners[0] is not None:
                self._copies[out] = owners[0]
            return
        waiting = [owner for owner in owners if owner and not self.was_fed.get(owner)]
        if waiting and name in _LAYERS and owners[0] is None:
            self.was_fed |= dict.fromkeys(waiting, bool(inputs[0].any()))
        unused = [owner for owner in owners if owner is not None and owner not in self.sites]
        writes = name.endswith("_") and not name.endswith("__")
        if unused and not writes and name not in _BOOKKEEPING:
            computes = None in owners or (out.requires_grad and out.ndim) or name == "exp"
            self.sites |= dict.fromkeys(unused if computes else (), sites.here())
