"""Taking a gradient step."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from recurl.errors import RecurlError
from recurl.ops import descent
from recurl.ops.means import Loss

_LACKING = ("weight_decay", "amsgrad", "maximize", "momentum", "learning_rate")
_SAVED = ("lr", "initial_lr", "scheduled_lr", "betas", "eps")
_LEAST_SIDE = 16  # narrower matrices read a few inputs or give a few outputs
_ADAPTIVE_STEP, _ADAPTIVE_LEAST, _ADAPTIVE_MOST = 1.5, 1e-5, 1e-2  # as in rsl_rl


class Adam:
    """A stand-in for `torch.optim.Adam` that is one compiled call, or PyTorch's fused operator.

    PyTorch's class imports its compiler stack at first use, which takes as long as a small run.
    A group may set "lr", "betas" and "eps"; Adam's other options are refused.
    """

    def __init__(self, parameters: Iterable[Any], lr: float, eps: float = 1e-5) -> None:
        self.defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": eps}
        self.param_groups: list[dict[str, Any]] = []
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._tables: dict[tuple[int, int], descent.Table] = {}
        given: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Also trains `group["params"]`, at `group["lr"]` if that is given."""
        given = group["params"]
        owned = [given] if isinstance(given, Tensor) else list(given)  # frozen ones too
        everything = [*owned, *(p for known in self.param_groups for p in known["params"])]
        if len(set(map(id, everything))) < len(everything):
            raise RecurlError(
                "A parameter was given to the optimiser twice, and would take two steps. "
                "Add only those that it does not have yet."
            )
        _check_options(group)
        self.param_groups.append(self.defaults | group | {"params": owned})

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def clip_norm(self, max_norm: float) -> float:
        """Scales the gradients down to a joint norm of `max_norm`; returns the norm they had."""
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        return self._table(weights).clip_norm(max_norm) if weights else 0.0

    def step(self) -> None:
        for group in self.param_groups:
            _check_options(group)
            if weights := [p for p in group["params"] if p.grad is not None]:
                self._table(weights).step(float(group["lr"]), group["betas"], group["eps"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": {}}  # they hold addresses

    def _blocks_of(self, weight: Tensor) -> descent.Shape:
        return None

    def _table(self, weights: list[Tensor]) -> descent.Table:
        table = self._tables.get(key := (id(weights[0]), len(weights)))
        if not (table and table.follow(weights)):
            table = self._tables[key] = descent.Table(weights, self._of, self._blocks_of)
        return table

    def _of(self, parameter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its two moments and its count of steps. They start anew if its shape has changed."""
        state = self._state.get(parameter)
        if state is None or state[0].shape != parameter.shape:
            steps = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state = torch.zeros_like(parameter), torch.zeros_like(parameter), steps
            self._state[parameter] = state
        return state

    def _states(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [self._of(p) for group in self.param_groups for p in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {key: group[key] for key in _SAVED if key in group} for group in self.param_groups
        ]
        return {"moments": [list(state) for state in self._states()], "groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for state, values in zip(self._states(), saved["moments"], strict=True):
            for tensor, value in zip(state, values, strict=True):
                tensor.copy_(value.view_as(tensor))
        for group, options in zip(self.param_groups, saved.get("groups", ()), strict=False):
            group.update({key: options[key] for key in _SAVED if key in options})


class Muon(Adam):
    """Each matrix takes the step of `ops/muon.py`, and all other weights Adam's.

    Square blocks, such as a GRU's gates, are each a matrix. The momentum is the first of "betas".
    """

    def _blocks_of(self, weight: Tensor) -> descent.Shape:
        if weight.ndim != 2 or min(weight.shape) < _LEAST_SIDE or weight.is_complex():
            return None
        rows, columns = weight.shape
        return rows if rows % columns else columns, columns


Optimizer = Adam | torch.optim.Optimizer


def _check_options(group: dict[str, Any]) -> None:
    if lacking := [*filter(group.get, _LACKING)]:
        raise RecurlError(
            f"recurl's Adam has no option {lacking[0]!r}, only 'lr', 'betas' and 'eps'. "
            "For others, set self.optimizer to one of torch.optim in build."
        )


def descend(
    optimizer: Optimizer,
    losses: Iterable[Loss],
    fraction: float | None,
    max_norm: float | None,
    average: Callable[[list[Tensor]], None] | None = None,
) -> float:
    """One step down the sum of `losses` at `fraction` of the learning rate; returns the norm.

    A `fraction` of None leaves the rate as it is. Each loss's graph is freed before the next is
    made. `average` joins several ranks' gradients.
    """
    optimizer.zero_grad()
    for loss in losses:
        loss.backward()
    groups = optimizer.param_groups
    if average is not None:
        average([parameter for group in groups for parameter in group["params"]])
    if isinstance(optimizer, Adam):
        norm = _finite(optimizer.clip_norm(max_norm or math.inf))
    else:
        gradients = [g for group in groups for p in group["params"] if (g := p.grad) is not None]
        norm = _finite(descent.clip_norm(gradients, max_norm or math.inf))
    if fraction is not None:
        schedule(optimizer, fraction)
    optimizer.step()
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):  # torch's schedulers go on from the rate
        schedule(optimizer, 1.0)
    return norm


def _finite(norm: float) -> float:
    if not math.isfinite(norm):
        raise RecurlError(
            "The gradient is not finite, so no step was taken and the weights are unchanged. "
            "Lower learning_rate, keep normalisation on, or check your own modules."
        )
    return norm


def schedule(optimizer: Optimizer, fraction: float) -> None:
    """Sets each group's rate to `fraction` of its full one. An edited rate is the full one."""
    for group in optimizer.param_groups:
        if group["lr"] != group.get("scheduled_lr"):
            group["initial_lr"] = group["lr"]
        group["lr"] = group["scheduled_lr"] = group["initial_lr"] * fraction


def follow_kl(optimizer: Optimizer, kl: float, desired: float) -> None:
    """Lowers the rate if `kl` is over twice the `desired`, and raises it if under half.

    That is the first group's rate. The other groups keep their ratio to it.
    """
    first = optimizer.param_groups[0]
    rate = float(first["lr"])
    full = first["initial_lr"] if rate == first.get("scheduled_lr") else rate
    if kl > 2 * desired and rate > _ADAPTIVE_LEAST:
        rate = max(rate / _ADAPTIVE_STEP, _ADAPTIVE_LEAST)
    elif kl < desired / 2 and rate < _ADAPTIVE_MOST:
        rate = min(rate * _ADAPTIVE_STEP, _ADAPTIVE_MOST)
    schedule(optimizer, rate / full if full else 1.0)
