"""Gradient clipping, and the steps of Adam and Muon."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam as torchs_adam

from recurl.ops import backend, cpu, muon

Shape = tuple[int, int] | None


def clip_norm(gradients: list[Tensor], max_norm: float) -> float:
    """Scales `gradients` down to a joint norm of `max_norm`; returns the norm that they had."""
    if not gradients:
        return 0.0
    if _lie_in_memory(gradients):
        places = np.array([(g.data_ptr(), g.numel()) for g in gradients], np.int64).T.copy()
        return cpu.optim.clip_norm(places.ctypes.data, places[1], len(gradients), max_norm)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


class Table:
    """Weights with their gradients, and where all that a step needs lies, for as long as it stays.

    `state_of` gives a weight's two moments and its count of steps; and `blocks_of` the shape of
    the blocks in which Muon steps it, or None for Adam.
    """

    def __init__(
        self,
        weights: list[Tensor],
        state_of: Callable[[Tensor], Sequence[Tensor]],
        blocks_of: Callable[[Tensor], Shape],
    ) -> None:
        self.weights = weights
        self.gradients: list[Any] = [weight.grad for weight in weights]
        # Each row is a gradient, its weight, and that one's state.
        rows = [(g, w, *state_of(w)) for g, w in zip(self.gradients, weights, strict=True)]
        self._rows = defaultdict[Shape, list[tuple[Tensor, ...]]](list)
        for row in rows:
            self._rows[blocks_of(row[1])].append(row)
        self._step, self._addresses, self._shapes = None, [], [*map(Tensor.size, weights)]
        if _suit_kernel(rows):
            shapes = map(blocks_of, weights)
            self._step, self._addresses = cpu.optim.Steps(rows, [*shapes]), self._places()

    def follow(self, weights: list[Tensor]) -> bool:
        """Takes these weights' new gradients; false if the table must be made anew."""
        if not (self._step and _are_same(weights, self.weights)):
            return False
        gradients: list[Any] = [weight.grad for weight in weights]
        if _are_same(gradients, self.gradients):
            return self._places() == self._addresses
        self.gradients, before = gradients, self._addresses[: len(weights)]
        self._addresses = self._places() if backend.can_use_kernel(*gradients) else []
        new = self._addresses[len(weights) :]
        if not (self._addresses[: len(weights)] == before and all(new)):
            return False
        self._step.point_to(new)
        is_alike = [*map(Tensor.size, gradients)] == self._shapes
        return is_alike and all(map(Tensor.is_contiguous, gradients))

    def clip_norm(self, max_norm: float) -> float:
        if not self._step:
            return clip_norm(self.gradients, max_norm)
        return self._step.clip_norm(max_norm)

    def step(self, rate: float, betas: Sequence[float], eps: float) -> None:
        if self._step:
            self._step.take(rate, *betas, eps)
            torch.autograd.graph.increment_version(self.weights)
            return
        for shape, rows in self._rows.items():
            if shape:
                muon.step(rows, shape, rate, betas[0])
            else:
                _adam(rows, rate, betas, eps)

    def _places(self) -> list[int]:
        return [*map(Tensor.data_ptr, self.weights + self.gradients)]


@torch.no_grad()
def _adam(rows: list[tuple[Tensor, ...]], rate: float, betas: Sequence[float], eps: float) -> None:
    gradients, weights, means, squares, steps = map(list, zip(*rows, strict=True))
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


def _are_same(these: list[Tensor], those: list[Tensor]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _suit_kernel(rows: Sequence[Sequence[Tensor]]) -> bool:
    # The moments were made like the weight, which may have been given other data since.
    for gradient, weight, means, *_ in rows:
        is_alike = gradient.shape == weight.shape == means.shape and means.dtype is weight.dtype
        if not (is_alike and means.is_cpu and means.is_contiguous()):
            return False
    return _lie_in_memory([tensor for row in rows for tensor in row[:2]])


def _lie_in_memory(tensors: list[Tensor]) -> bool:
    """For the kernels. A tensor that is known to be all zeros may have the address 0."""
    is_plain = backend.can_use_kernel(*tensors) and all(map(Tensor.is_contiguous, tensors))
    return is_plain and all(map(Tensor.data_ptr, tensors))
