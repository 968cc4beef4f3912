"""Gradient clipping and Adam over all of a network's tensors, in one call each."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from torch import Tensor

from recurl.ops import cpu
from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats, Integers, Record, Table
from recurl.ops.cpu.simd import LANES, flush, fma, load_part, sqrt, store_part, total, vector
from recurl.ops.cpu.threads import share_out

_WEIGHTS_PER_SHARE = 16_000


class Trained(Record):
    size: int
    gradient: int  # its index in a table
    weight: Floats
    means: Floats
    squares: Floats
    steps: Floats


class Step(Record):
    tensors: Annotated[Any, Trained]
    count: int
    gradients: Table
    shares: int
    rate: float
    beta1: float
    beta2: float
    eps: float


@Kernel
def clip_norm(gradients: Table, sizes: Integers, count: int, max_norm: float) -> float:
    """Scales the gradients down to a joint norm of `max_norm`; returns the norm that they had.

    Gradients whose norm is not finite stay as they are.
    """
    squares = 0.0
    for index in range(count):
        size, gradient, sums = sizes[index], gradients[index], vector(0)
        for i in range(0, size, LANES):
            g = load_part(gradient + i, size - i)
            sums = fma(g, g, sums)
        squares += total(sums)
    norm = math.sqrt(squares)
    for index in range(count if max_norm < norm < math.inf else 0):
        size, gradient = sizes[index], gradients[index]
        for i in range(0, size, LANES):
            store_part(
                gradient + i, size - i, load_part(gradient + i, size - i) * (max_norm / norm)
            )
    return norm


@Kernel
def count_step(tensors: Trained, count: int) -> None:
    for index in range(count):
        (tensors + index).steps[0] += 1


@Kernel
def adam(step: Step, share: int, thread: int) -> None:
    """Step t of Adam (Kingma and Ba 2015), on a share of each tensor.

    m = beta1 m + (1 - beta1) g;   v = beta2 v + (1 - beta2) g^2
    weight -= rate m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    beta1, beta2, eps = step.beta1, step.beta2, step.eps
    for index in range(step.count):
        own = step.tensors + index
        size, weight, means, squares = own.size, own.weight, own.means, own.squares
        gradient = step.gradients[own.gradient]
        rate, correction = step.rate / (1 - beta1 ** own.steps[0]), 1 / (1 - beta2 ** own.steps[0])
        vectors = (size + LANES - 1) // LANES
        for at in range(vectors * share // step.shares, vectors * (share + 1) // step.shares):
            i, left = at * LANES, size - at * LANES
            g = load_part(gradient + i, left)
            m = flush(fma(beta1, load_part(means + i, left), (1 - beta1) * g))
            v = flush(fma(beta2, load_part(squares + i, left), (1 - beta2) * g * g))
            store_part(means + i, left, m)
            store_part(squares + i, left, v)
            change = rate * m / (sqrt(v * correction) + eps)
            store_part(weight + i, left, load_part(weight + i, left) - change)


class Steps:
    """Of `descent.Table`'s rows: by Muon where they have `blocks`, and otherwise by Adam."""

    def __init__(self, rows: Sequence[Sequence[Tensor]], blocks: Sequence[Any]) -> None:
        self._gradients = np.array([row[0].data_ptr() for row in rows], np.int64)
        self._sizes = np.array([row[0].numel() for row in rows], np.int64)
        self._all = self._gradients.ctypes.data, self._sizes.ctypes.data, len(rows)
        for_adam, for_muon = [], list[tuple[int, ...]]()
        for index, ((_, *own), shape) in enumerate(zip(rows, blocks, strict=True)):
            if shape is None:
                for_adam.append((own[0].numel(), index, *map(Tensor.data_ptr, own)))
            else:
                starts = range(0, own[0].numel(), math.prod(shape))
                for_muon += [(*shape, at, index, *map(Tensor.data_ptr, own[:2])) for at in starts]
        self._adam = Step.of(tensors=Trained.array(for_adam), count=len(for_adam))
        self._adam.gradients = self._all[0]
        self._adam.shares = max(1, sum(row[0] for row in for_adam) // _WEIGHTS_PER_SHARE)
        self._muon = cpu.muon.step_on(for_muon, self._all[0]) if for_muon else None

    def point_to(self, gradients: list[int]) -> None:
        self._gradients[:] = gradients

    def clip_norm(self, max_norm: float) -> float:
        return clip_norm.function(*self._all, max_norm)

    def take(self, *settings: float) -> None:
        step = self._adam
        step.rate, step.beta1, step.beta2, step.eps = settings
        count_step.function(step.tensors, step.count)
        share_out(adam, step, step.shares)
        if self._muon:
            cpu.muon.take_step(self._muon, *settings[:2])
