"""Gradient clipping and Adam over all of a network's tensors, in one call each."""

import math

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats, Record
from recurl.ops.cpu.simd import LANES, flush, fma, load_part, sqrt, store_part, total, vector


class Trained(Record):
    size: int
    gradient: Floats
    weight: Floats
    means: Floats
    squares: Floats
    steps: Floats


@Kernel
def clip_norm(tensors: Trained, count: int, max_norm: float) -> float:
    """Scales the gradients down to a joint norm of `max_norm`; returns the norm that they had.

    Gradients whose norm is not finite stay as they are.
    """
    squares = 0.0
    for index in range(count):
        size, gradient, sums = (tensors + index).size, (tensors + index).gradient, vector(0)
        for i in range(0, size, LANES):
            g = load_part(gradient + i, size - i)
            sums = fma(g, g, sums)
        squares += total(sums)
    norm = math.sqrt(squares)
    for index in range(count if max_norm < norm < math.inf else 0):
        size, gradient = (tensors + index).size, (tensors + index).gradient
        for i in range(0, size, LANES):
            store_part(
                gradient + i, size - i, load_part(gradient + i, size - i) * (max_norm / norm)
            )
    return norm


@Kernel
def adam(tensors: Trained, count: int, rate: float, beta1: float, beta2: float, eps: float) -> None:
    """A step of Adam (Kingma and Ba 2015), which counts itself in `steps`, t.

    m = beta1 m + (1 - beta1) g;   v = beta2 v + (1 - beta2) g^2
    weight -= rate m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    for index in range(count):
        own = tensors + index
        own.steps[0] += 1
        step_size, correction = rate / (1 - beta1 ** own.steps[0]), 1 / (1 - beta2 ** own.steps[0])
        for i in range(0, own.size, LANES):
            left = own.size - i
            g = load_part(own.gradient + i, left)
            m = flush(fma(beta1, load_part(own.means + i, left), (1 - beta1) * g))
            v = flush(fma(beta2, load_part(own.squares + i, left), (1 - beta2) * g * g))
            store_part(own.means + i, left, m)
            store_part(own.squares + i, left, v)
            step = step_size * m / (sqrt(v * correction) + eps)
            store_part(own.weight + i, left, load_part(own.weight + i, left) - step)
