"""h[t] = decay[t] h[t - 1] + drive[t] with resets, forward and backward in one pass each.

The last two axes are [parts, H]: one part for real numbers, two for complex ones (re, im).
`decay` is [T, B, parts, H], or [1, B, parts, H] if it is the same at every step.
"""

import numpy as np
from numpy import ndarray

from recurl.kernels.jit import inline, kernel
from recurl.kernels.matmul import empty
from recurl.kernels.simd import LANES, Vector, flush, fma, load, store, zeros
from recurl.kernels.threads import run_rows

Complex = tuple[Vector, Vector]


def forward(
    first: ndarray, decay: ndarray, drive: ndarray, state: ndarray, initial: ndarray
) -> ndarray:
    """Every h [T, B, parts, H]. Step t reads `initial` where `first[t]`; else step 0 `state`."""
    inputs, h = _checked(first, decay, drive, state, initial), empty(*drive.shape)
    run_rows(_forward, len(state), 8 * h.size, (*inputs, h))
    return h


def backward(
    first: ndarray, decay: ndarray, h: ndarray, state: ndarray, initial: ndarray, d_h: ndarray
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The gradients of decay, drive, state and initial."""
    inputs = _checked(first, decay, h, state, initial)
    d_decay, d_state, d_initial = (np.zeros(a.shape, np.float32) for a in (decay, state, initial))
    d_drive = np.array(d_h, order="C").reshape(h.shape)
    gradients = d_decay, d_drive, d_state, d_initial
    run_rows(_backward, len(state), 8 * h.size, (*inputs, *gradients))
    return gradients


def _checked(
    first: ndarray, decay: ndarray, steps: ndarray, state: ndarray, initial: ndarray
) -> list[ndarray]:
    arrays = first, decay, steps, state, initial
    if not (
        first.shape == steps.shape[:2]
        and len(decay) in (1, len(steps))
        and decay.shape[1:] == steps.shape[1:] == state.shape == initial.shape
    ):
        raise ValueError(f"The arrays of a scan do not fit: {[a.shape for a in arrays]}.")
    return [np.ascontiguousarray(array) for array in arrays]


@inline
def _get(array: ndarray, b: int, j: int) -> Complex:
    count = array.shape[2] - j
    return load(array, (b, 0, j), count), (
        load(array, (b, 1, j), count) if array.shape[1] == 2 else zeros()
    )


@inline
def _put(array: ndarray, b: int, j: int, value: Complex) -> None:
    store(array, (b, 0, j), array.shape[2] - j, flush(value[0]))
    if array.shape[1] == 2:
        store(array, (b, 1, j), array.shape[2] - j, flush(value[1]))


@inline
def _multiply_add(a: Complex, b: Complex, c: Complex, is_complex: bool) -> Complex:
    if is_complex:
        return fma(a[0], b[0], c[0]) - a[1] * b[1], fma(a[0], b[1], fma(a[1], b[0], c[1]))
    return fma(a[0], b[0], c[0]), c[1]


@inline
def _add(a: Complex, b: Complex) -> Complex:
    return a[0] + b[0], a[1] + b[1]


@inline
def _conjugate(a: Complex) -> Complex:
    return a[0], 0.0 - a[1]


_STEPS, _STATE = "Array(f4, 4, 'C', True)", "Array(f4, 3, 'C', True)"
_INPUTS = f"Array(b1, 2, 'C', True), {_STEPS}, {_STEPS}, {_STATE}, {_STATE}"


@kernel(f"void({_INPUTS}, f4[:, :, :, ::1], intp, intp)")
def _forward(
    first: ndarray,
    decay: ndarray,
    drive: ndarray,
    state: ndarray,
    initial: ndarray,
    h: ndarray,
    start: int,
    stop: int,
) -> None:
    T, _, parts, H = h.shape
    for t in range(T):
        factors, terms, out = decay[t % len(decay)], drive[t], h[t]
        carried = h[t - 1] if t else state
        for b in range(start, stop):
            for j in range(0, H, LANES):
                before = _get(initial, b, j) if first[t, b] else _get(carried, b, j)
                after = _multiply_add(_get(factors, b, j), before, _get(terms, b, j), parts == 2)
                _put(out, b, j, after)


@kernel(f"void({_INPUTS}, {'f4[:, :, :, ::1], ' * 2}{'f4[:, :, ::1], ' * 2}intp, intp)")
def _backward(
    first: ndarray,
    decay: ndarray,
    h: ndarray,
    state: ndarray,
    initial: ndarray,
    d_decay: ndarray,
    d_drive: ndarray,
    d_state: ndarray,
    d_initial: ndarray,
    start: int,
    stop: int,
) -> None:
    """`d_drive` comes in as the gradient of h; `d_state` carries it from step to step."""
    T, _, parts, H = h.shape
    nothing = zeros(), zeros()
    for t in range(T - 1, -1, -1):
        factors, d_factors, d_terms = decay[t % len(decay)], d_decay[t % len(decay)], d_drive[t]
        carried = h[t - 1] if t else state
        for b in range(start, stop):
            for j in range(0, H, LANES):
                d_h = _add(_get(d_terms, b, j), _get(d_state, b, j))
                _put(d_terms, b, j, d_h)
                before = _get(initial, b, j) if first[t, b] else _get(carried, b, j)
                total = _multiply_add(d_h, _conjugate(before), _get(d_factors, b, j), parts == 2)
                _put(d_factors, b, j, total)
                d_before = _multiply_add(d_h, _conjugate(_get(factors, b, j)), nothing, parts == 2)
                if first[t, b]:  # this step read the initial state, so the gradient goes there
                    _put(d_initial, b, j, _add(_get(d_initial, b, j), d_before))
                    d_before = nothing
                _put(d_state, b, j, d_before)
