"""Gradient clipping and Adam over all of a network's tensors, in one call each."""

import math
from typing import Annotated, Any

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats, Record
from recurl.ops.cpu.simd import LANES, flush, fma, load_part, sqrt, store_part, total, vector
from recurl.ops.cpu.threads import share_out

_WEIGHTS_PER_SHARE = 16_000


class Trained(Record):
    size: int
    gradient: Floats
    weight: Floats
    means: Floats
    squares: Floats
    steps: Floats


class Step(Record):
    tensors: Annotated[Any, Trained]
    count: int
    shares: int
    rate: float
    beta1: float
    beta2: float
    eps: float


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
        size, weight, gradient, means, squares = (
            own.size,
            own.weight,
            own.gradient,
            own.means,
            own.squares,
        )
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


def step_on(table: list[tuple[int, ...]]) -> Step:
    """From the fields of each `Trained`."""
    step = Step.of(tensors=Trained.array(table), count=len(table))
    step.shares = max(1, sum([row[0] for row in table]) // _WEIGHTS_PER_SHARE)
    return step


def take_step(step: Step, *settings: float) -> None:
    step.rate, step.beta1, step.beta2, step.eps = settings
    count_step.function(step.tensors, step.count)
    share_out(adam, step, step.shares)
