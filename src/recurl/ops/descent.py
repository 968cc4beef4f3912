"""Gradient clipping and Adam's step."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam as torchs_adam

from recurl.ops import backend, cpu


def clip_norm(gradients: list[Tensor], max_norm: float) -> float:
    """Scales `gradients` down to a joint norm of `max_norm`; returns the norm that they had."""
    if not gradients:
        return 0.0
    if _lie_in_memory(gradients):
        records = cpu.optim.Trained.array([(g.numel(), g.data_ptr()) for g in gradients])
        return cpu.optim.clip_norm(records, len(records), max_norm)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


class Table:
    """Weights with their gradients, and where all that Adam needs lies, for as long as it stays."""

    def __init__(
        self, weights: list[Tensor], state_of: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        """`state_of` gives a weight's two moments, and its count of steps."""
        self.weights, self._states = weights, [*map(state_of, weights)]
        self.gradients: list[Any] = [weight.grad for weight in weights]
        self._step, self._records = _compiled(self.rows)
        self._addresses = self._step and self._places()

    @property
    def rows(self) -> list[tuple[Tensor, ...]]:
        """Each gradient, its weight, and that one's state."""
        parts = zip(self.gradients, self.weights, self._states, strict=True)
        return [(gradient, weight, *state) for gradient, weight, state in parts]

    def follow(self, weights: list[Tensor]) -> bool:
        """Takes these weights' new gradients; false if the table must be made anew."""
        is_same = len(weights) == len(self.weights) and all(
            map(operator.is_, weights, self.weights)
        )
        if not (is_same and self._step and self._places() == self._addresses):
            return False
        gradients: list[Any] = [weight.grad for weight in weights]
        if new := [i for i, old in enumerate(self.gradients) if gradients[i] is not old]:
            fit = all(gradients[i].shape == self.gradients[i].shape for i in new)
            if not (fit and _lie_in_memory([gradients[i] for i in new])):
                return False
            for i in new:
                self._records[i].gradient = gradients[i].data_ptr()
            self.gradients = gradients
            self._addresses = self._places()
        return True

    def clip_norm(self, max_norm: float) -> float:
        if not self._step:
            return clip_norm(self.gradients, max_norm)
        return cpu.optim.clip_norm.function(self._step.tensors, len(self.rows), max_norm)

    def adam(self, rate: float, betas: Sequence[float], eps: float) -> None:
        if self._step:
            cpu.optim.take_step(self._step, rate, *betas, eps)
            torch.autograd.graph.increment_version(self.weights)
            return
        gradients, weights, means, squares, steps = map(list, zip(*self.rows, strict=True))
        with torch.no_grad():
            torchs_adam(
                *(weights, gradients, means, squares, [], steps),
                fused=not any(weight.is_complex() for weight in weights),
                amsgrad=False,
                beta1=betas[0],
                beta2=betas[1],
                lr=rate,
                weight_decay=0.0,
                eps=eps,
                maximize=False,
            )

    def _places(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.weights + self.gradients)]


def _compiled(rows: Sequence[Sequence[Tensor]]) -> tuple[Any, Any]:
    # The moments were made like the weight, which may have been given other data since.
    for gradient, weight, means, *_ in rows:
        is_alike = gradient.shape == weight.shape == means.shape and means.dtype is weight.dtype
        if not (is_alike and means.is_cpu and means.is_contiguous()):
            return None, None
    if not _lie_in_memory([tensor for row in rows for tensor in row[:2]]):
        return None, None
    step = cpu.optim.step_on([(row[0].numel(), *map(Tensor.data_ptr, row)) for row in rows])
    return step, step.owned["tensors"]


def _lie_in_memory(tensors: list[Tensor]) -> bool:
    """For the kernels. A tensor that is known to be all zeros may have the address 0."""
    is_plain = backend.can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))
    return is_plain and all(map(Tensor.data_ptr, tensors))
