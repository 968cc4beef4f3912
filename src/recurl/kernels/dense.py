"""y = x @ weight.T + bias over many rows, with or without a ReLU, and its gradients."""

import numpy as np
from numpy import ndarray

from recurl.kernels.jit import MATRIX, inline, kernel
from recurl.kernels.matmul import DEPTH_BLOCK, Packed, aligned, empty, multiply, pack
from recurl.kernels.simd import LANES, fma, load, store, total, zero_unless_above, zeros
from recurl.kernels.threads import run_rows

_FEW_OUTPUTS = LANES // 16  # as a head has; a panel for so few would be mostly padding
_CONTIGUOUS = "Array(f4, 2, 'C', True)"


def forward(x: ndarray, weight: ndarray, bias: ndarray, relu: bool) -> ndarray:
    """x [M, K], weight [N, K], bias [N] -> [M, N]."""
    if relu or len(weight) > _FEW_OUTPUTS:
        return Packed(weight.T, bias, relu)(x)
    return _dot_products(*map(np.ascontiguousarray, (x, weight, bias)))


def through_relu(d_y: ndarray, y: ndarray) -> ndarray:
    """The gradient before a ReLU, from the gradient and the values after it, both [M, N]."""
    if d_y.shape != y.shape:
        raise ValueError(f"A gradient {d_y.shape} does not fit values {y.shape}.")
    masked = empty(*y.shape)
    _mask(d_y.ravel(), y.ravel(), masked.ravel())
    return masked


def weight_gradients(d_y: ndarray, x: ndarray) -> tuple[ndarray, ndarray]:
    """d_y [M, N], x [M, K] -> d_y.T @ x [N, K] and the sum of d_y's rows [N]."""
    (M, N), K = d_y.shape, x.shape[1]
    if not 0 < M == len(x):
        raise ValueError(f"A gradient {d_y.shape} does not fit inputs {x.shape}.")
    if d_y.strides[1] != 4:
        d_y = d_y.copy()
    swap = min(N, LANES // 2) > K  # the wider side should fill the vectors
    left, right = (x, d_y) if swap else (d_y, x)
    product, sums = empty(left.shape[1], right.shape[1]), np.zeros(N, np.float32)
    run_rows(_sum_of_outer_products, len(product), M * N * K, (left, right, product, sums, swap))
    return product.T.copy() if swap else product, sums


@kernel(f"f4[:, ::1]({_CONTIGUOUS}, {_CONTIGUOUS}, Array(f4, 1, 'C', True))")
def _dot_products(x: ndarray, weight: ndarray, bias: ndarray) -> ndarray:
    N, K = weight.shape
    if x.shape[1] != K or len(bias) != N:
        raise ValueError("The arrays of a dense layer do not fit each other.")
    y = np.empty((len(x), N), np.float32)
    for row in range(len(x)):
        for n in range(N):
            sums = zeros()
            for k in range(0, K, LANES):
                sums = fma(load(x, (row, k), K - k), load(weight, (n, k), K - k), sums)
            y[row, n] = total(sums) + bias[n]
    return y


@kernel("void(Array(f4, 1, 'C', True), Array(f4, 1, 'C', True), f4[::1])")
def _mask(d_y: ndarray, y: ndarray, masked: ndarray) -> None:
    for i in range(0, len(y), LANES):
        left = len(y) - i
        store(masked, (i,), left, zero_unless_above(load(d_y, (i,), left), load(y, (i,), left), 0))


@inline
def _add_rows(block: ndarray, sums: ndarray, start: int, stop: int) -> None:
    for j in range(start, stop, LANES):
        column_sums = zeros()
        for row in range(len(block)):
            column_sums = column_sums + load(block, (row, j), stop - j)
        store(sums, (j,), stop - j, column_sums + load(sums, (j,), stop - j))


@kernel(f"void({MATRIX}, {MATRIX}, f4[:, ::1], f4[::1], b1, intp, intp)")
def _sum_of_outer_products(
    left: ndarray,
    right: ndarray,
    product: ndarray,
    sums: ndarray,
    sum_right: bool,
    start: int,
    stop: int,
) -> None:
    """Rows `start:stop` of left.T @ right. `sums` gains the rows of `left`, or of `right`."""
    width = right.shape[1]
    count, no_bias = -(-width // LANES), np.zeros(width, np.float32)
    memory = aligned(count * DEPTH_BLOCK * LANES)
    for at in range(0, len(left), DEPTH_BLOCK):
        lefts, rights = left[at : at + DEPTH_BLOCK], right[at : at + DEPTH_BLOCK]
        panels = memory[: count * len(rights) * LANES].reshape(count, len(rights), LANES)
        pack(rights, panels)
        if not sum_right:
            _add_rows(lefts, sums, start, stop)
        elif start == 0:
            _add_rows(rights, sums, 0, width)
        multiply(lefts.T, start, panels, no_bias, product, start, stop - start, at > 0)
