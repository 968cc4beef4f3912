"""Taking a gradient step."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.optim.adam import adam

from recurl import kernels
from recurl.errors import RecurlError
from recurl.operators.fallback import can_use_kernel

_BETAS = 0.9, 0.999


class Adam:
    """A stand-in for `torch.optim.Adam` that is one compiled call, or PyTorch's fused operator.

    PyTorch's class imports its compiler stack at first use, which takes as long as a small run.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float = 1e-5) -> None:
        self.defaults = {"lr": lr, "eps": eps}
        self.param_groups: list[dict[str, Any]] = []
        self._state: list[tuple[Tensor, Tensor, Tensor]] = []  # in the order of the groups
        self.add_param_group({"params": parameters})

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Also trains `group["params"]`, at `group["lr"]` if that is given."""
        given = group["params"]
        owned = [given] if isinstance(given, Tensor) else list(given)  # frozen ones too
        self.param_groups.append(self.defaults | group | {"params": owned})
        self._state += [
            (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in owned
        ]

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        states = iter(self._state)
        for group in self.param_groups:
            self._step(group, [(parameter, next(states)) for parameter in group["params"]])

    def _step(self, group: dict[str, Any], pairs: list[tuple[Tensor, tuple[Tensor, ...]]]) -> None:
        active = [(p, gradient, *state) for p, state in pairs if (gradient := p.grad) is not None]
        if not active:
            return
        parameters, gradients, means, squares, steps = map(list, zip(*active, strict=True))
        if (table := _addresses([row[:-1] for row in active], steps)) is not None:
            kernels.optim.adam(table, float(group["lr"]), *_BETAS, group["eps"])
            torch.autograd.graph.increment_version(parameters)
            return
        with torch.no_grad():
            adam(
                *(parameters, gradients, means, squares, [], steps),
                fused=not any(parameter.is_complex() for parameter in parameters),
                amsgrad=False,
                beta1=_BETAS[0],
                beta2=_BETAS[1],
                lr=group["lr"],
                weight_decay=0.0,
                eps=group["eps"],
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"moments": [list(state) for state in self._state]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for state, values in zip(self._state, saved["moments"], strict=True):
            for tensor, value in zip(state, values, strict=True):
                tensor.copy_(value.view_as(tensor))


def descend(
    optimizer: Adam | torch.optim.Optimizer,
    losses: Iterable[Tensor],
    fraction: float,
    max_norm: float | None,
    average: Callable[[list[Tensor]], None] | None = None,
) -> float:
    """One step down the sum of `losses` at `fraction` of the learning rate; returns the norm.

    Each loss's graph is freed before the next is made. `average` joins several ranks' gradients.
    """
    optimizer.zero_grad()
    for loss in losses:
        loss.backward()
    groups = optimizer.param_groups
    if average is not None:
        average([parameter for group in groups for parameter in group["params"]])
    gradients = [g for group in groups for p in group["params"] if (g := p.grad) is not None]
    norm = _clip(gradients, math.inf if max_norm is None else max_norm)
    if not math.isfinite(norm):
        raise RecurlError(
            "The gradient is not finite, so no step was taken and the weights stand. "
            "Lower learning_rate, keep normalisation on, or check your own modules."
        )
    for group in groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * fraction
    optimizer.step()
    return norm


def untrained(agent: nn.Module, *optimizers: object) -> str | None:
    """A warning, if some of the agent's weights have a gradient that no optimiser will use."""
    attributes = [*vars(agent).values(), *optimizers]
    for value in list(attributes):
        if isinstance(value, list | tuple | dict):
            attributes += value.values() if isinstance(value, dict) else value
    groups = [group for value in attributes for group in getattr(value, "param_groups", ())]
    owned = {id(parameter) for group in groups for parameter in group["params"]}
    names = [n for n, p in agent.named_parameters() if p.grad is not None and id(p) not in owned]
    if not names:
        return None
    return (
        f"No optimiser owns {', '.join(names[:4])}{' and more' if names[4:] else ''}, so their "
        "gradient is never used. In build, add them: "
        "self.optimizer.add_param_group({'params': module.parameters()})."
    )


def _clip(gradients: list[Tensor], max_norm: float) -> float:
    """Scales `gradients` down to a joint norm of `max_norm`; returns the norm that they had."""
    if not gradients:
        return 0.0
    if (table := _addresses([(gradient,) for gradient in gradients])) is not None:
        return kernels.optim.clip_norm(table, max_norm)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def _addresses(rows: Sequence[Sequence[Tensor]], counters: Sequence[Tensor] = ()) -> ndarray | None:
    """The table that `kernels.optim` takes, or None unless it can take all these tensors.

    Each row's tensors have one size. With `counters`, a row ends in its counter's address.
    """
    tensors = [*itertools.chain(*rows), *counters]
    if not (can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))):
        return None
    sizes = [set(map(Tensor.numel, row)) for row in rows]
    if max(map(len, sizes)) > 1:
        return None
    table = [[*size, *map(Tensor.data_ptr, row)] for size, row in zip(sizes, rows, strict=True)]
    for entries, counter in zip(table, counters, strict=False):
        entries.append(counter.data_ptr())
    # A tensor that is known to be all zeros may have no memory, and so the address 0.
    return np.array(table, np.intp) if all(map(all, table)) else None
