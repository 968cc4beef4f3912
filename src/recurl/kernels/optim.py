"""Gradient clipping and Adam over all of a network's tensors in one call each.

A tensor comes as its address, in a `table` with a row for each weight that starts with the
weight's size: making an array of each would take longer than the arithmetic. The caller vouches
that each is contiguous float32 of that size.
"""

import math
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from recurl.kernels.jit import inline, kernel
from recurl.kernels.simd import LANES, flush, fma, load, sqrt, store, total, zeros


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    floats = types.CPointer(types.float32)
    return floats(address), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(floats)
    )


@inline
def _floats(address: int, size: int) -> ndarray:
    return numba.carray(_pointer(address), size)


@kernel("f8(intp[:, ::1], f8)")
def clip_norm(table: ndarray, max_norm: float) -> float:
    """Scales the gradients down to a joint norm of `max_norm`; returns the norm that they had.

    A row is (size, gradient). Gradients whose norm is not finite stay as they are.
    """
    squares = 0.0
    for row in table:
        size, sums = row[0], zeros()
        gradient = _floats(row[1], size)
        for i in range(0, size, LANES):
            g = load(gradient, (i,), size - i)
            sums = fma(g, g, sums)
        squares += total(sums)
    norm = math.sqrt(squares)
    if max_norm < norm < math.inf:
        for row in table:
            size, gradient = row[0], _floats(row[1], row[0])
            for i in range(0, size, LANES):
                store(gradient, (i,), size - i, load(gradient, (i,), size - i) * (max_norm / norm))
    return norm


@kernel("void(intp[:, ::1], f8, f8, f8, f8)")
def adam(table: ndarray, rate: float, beta1: float, beta2: float, eps: float) -> None:
    """A step of Adam (Kingma and Ba 2015). A row is (size, weight, gradient, m, v, steps t).

    m = beta1 m + (1 - beta1) g;   v = beta2 v + (1 - beta2) g^2
    weight -= rate m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
    """
    for row in table:
        size, steps = row[0], _floats(row[5], 1)
        weight, gradient = _floats(row[1], size), _floats(row[2], size)
        means, squares = _floats(row[3], size), _floats(row[4], size)
        steps[0] += 1
        step_size, correction = rate / (1 - beta1 ** steps[0]), 1 / (1 - beta2 ** steps[0])
        for i in range(0, size, LANES):
            left, g = size - i, load(gradient, (i,), size - i)
            m = flush(fma(beta1, load(means, (i,), left), (1 - beta1) * g))
            v = flush(fma(beta2, load(squares, (i,), left), (1 - beta2) * g * g))
            store(means, (i,), left, m)
            store(squares, (i,), left, v)
            step = step_size * m / (sqrt(v * correction) + eps)
            store(weight, (i,), left, load(weight, (i,), left) - step)
