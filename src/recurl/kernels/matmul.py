"""Matrix products whose right side is laid out once and used many times.

A recurrent step multiplies a few rows by the same weights again and again. BLAS lays the weights
out anew on every call, which for so few rows costs more than the arithmetic.
"""

import math

import numpy as np
from numpy import inf, ndarray

from recurl.kernels.jit import MATRIX, inline, kernel
from recurl.kernels.simd import LANES, Vector, clip, fma, load, store, transpose_block
from recurl.kernels.threads import run_rows

DEPTH_BLOCK = 128  # rows of a panel that stay in the first-level cache
ROW_BLOCK = 64

PACKED = "f4[:, :, ::1], f4[::1]"
"""The types of a `Packed`'s panels and bias."""


class Packed:
    """The map x -> x @ matrix + bias, for `matrix` [K, N] and `bias` [N], both copied."""

    def __init__(self, matrix: ndarray, bias: ndarray | None = None, relu: bool = False) -> None:
        self.depth, self.width = matrix.shape
        self.bias = np.zeros(self.width, np.float32) if bias is None else bias.copy()
        if self.bias.shape != (self.width,):
            raise ValueError(f"A bias {self.bias.shape} does not fit a matrix {matrix.shape}.")
        self.panels, self.relu = empty(-(-self.width // LANES), self.depth, LANES), relu
        pack(matrix, self.panels)

    def __call__(self, x: ndarray) -> ndarray:
        """[M, K] -> [M, N]."""
        rows, depth = x.shape
        if depth != self.depth:
            raise ValueError(f"Rows of {depth} numbers do not fit a matrix of {self.depth} rows.")
        out = empty(rows, self.width)
        args = x, self.panels, self.bias, out, self.relu
        run_rows(_apply, rows, rows * self.panels.size, args)
        return out


def empty(*shape: int) -> ndarray:
    """An uninitialised float32 array; a large one starts on a cache line."""
    size = math.prod(shape)
    return np.empty(shape, np.float32) if size < 4096 else aligned(size).reshape(shape)


@kernel("f4[::1](intp)")
def aligned(size: int) -> ndarray:
    memory = np.empty(size + 15, np.float32)
    start = -np.intp(memory.ctypes.data) % 64 // 4
    return memory[start : start + size]


@kernel(f"void({MATRIX}, f4[:, :, ::1])")
def pack(matrix: ndarray, panels: ndarray) -> None:
    """panels[p, k, j] = matrix[k, p * LANES + j], and 0 past the last column."""
    depth, width = matrix.shape
    if matrix.strides[1] == 4:
        for k in range(depth):
            for panel in range(len(panels)):
                row = load(matrix, (k, panel * LANES), width - panel * LANES)
                store(panels, (panel, k, 0), LANES, row)
        return
    for panel in range(len(panels)):
        for j in range(0, LANES, 8):
            column, done = panel * LANES + j, 0
            while matrix.strides[0] == 4 and column + 8 <= width and done + 8 <= depth:
                transpose_block(matrix.T, (column, done), panels[panel], (done, j))
                done += 8
            for k in range(done, depth):
                for i in range(8):
                    panels[panel, k, j + i] = matrix[k, column + i] if column + i < width else 0.0


@inline
def _one_row(x: ndarray, i: int, panels: ndarray, panel: int, ks: range, c0: Vector) -> Vector:
    for k in ks:
        c0 = fma(x[i, k], load(panels, (panel, k, 0), LANES), c0)
    return c0


@inline
def _two_rows(
    x: ndarray, i: tuple[int, ...], panels: ndarray, panel: int, ks: range, start: Vector
) -> tuple[Vector, Vector]:
    c0 = c1 = start
    for k in ks:
        weights = load(panels, (panel, k, 0), LANES)
        c0 = fma(x[i[0], k], weights, c0)
        c1 = fma(x[i[1], k], weights, c1)
    return c0, c1


@inline
def _two_rows_of_two_panels(
    x: ndarray, i: tuple[int, ...], panels: ndarray, panel: int, ks: range, c0: Vector, d0: Vector
) -> tuple[Vector, Vector, Vector, Vector]:
    """Four sums at once, as in `_four_rows`: with fewer, each FMA waits for the one before."""
    c1, d1 = c0, d0
    for k in ks:
        left, right = load(panels, (panel - 1, k, 0), LANES), load(panels, (panel, k, 0), LANES)
        c0, d0 = fma(x[i[0], k], left, c0), fma(x[i[0], k], right, d0)
        c1, d1 = fma(x[i[1], k], left, c1), fma(x[i[1], k], right, d1)
    return c0, c1, d0, d1


@inline
def _four_rows(
    x: ndarray, i: tuple[int, ...], panels: ndarray, panel: int, ks: range, start: Vector
) -> tuple[Vector, Vector, Vector, Vector]:
    c0 = c1 = c2 = c3 = start
    for k in ks:
        weights = load(panels, (panel, k, 0), LANES)
        c0 = fma(x[i[0], k], weights, c0)
        c1 = fma(x[i[1], k], weights, c1)
        c2 = fma(x[i[2], k], weights, c2)
        c3 = fma(x[i[3], k], weights, c3)
    return c0, c1, c2, c3


@inline
def _write(out: ndarray, row: int, column: int, count: int, value: Vector, add: bool) -> None:
    if add:
        value = value + load(out, (row, column), count)
    store(out, (row, column), count, value)


@kernel(f"void({MATRIX}, {PACKED}, f4[:, ::1], uintp[::1], b1)")
def multiply_rows(
    x: ndarray, panels: ndarray, bias: ndarray, out: ndarray, rows: ndarray, add: bool
) -> None:
    """out[rows, :N] = x[rows, :K] @ matrix + bias; added to it if `add`.

    `rows` ascend. They are unsigned, which spares each access a test for negative indices.
    """
    depth = panels.shape[1]
    if not (
        (len(rows) == 0 or rows[-1] < min(len(x), len(out)))
        and depth <= x.shape[1]
        and panels.shape[2] == LANES
        and (len(panels) - 1) * LANES < len(bias) <= out.shape[1]
    ):
        raise ValueError("The arrays of a matrix product do not fit each other.")
    for first_row in range(0, len(rows), ROW_BLOCK):
        last_row = min(first_row + ROW_BLOCK, len(rows))
        for first_k in range(0, max(depth, 1), DEPTH_BLOCK):
            ks = range(np.uintp(first_k), np.uintp(min(first_k + DEPTH_BLOCK, depth)))
            adding = add or first_k > 0
            for panel in range(len(panels)):
                column = panel * LANES
                count = len(bias) - column
                start = load(bias, (column,), count if first_k == 0 else 0)
                i = first_row
                while i + 4 <= last_row:
                    four = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
                    c0, c1, c2, c3 = _four_rows(x, four, panels, panel, ks, start)
                    _write(out, four[0], column, count, c0, adding)
                    _write(out, four[1], column, count, c1, adding)
                    _write(out, four[2], column, count, c2, adding)
                    _write(out, four[3], column, count, c3, adding)
                    i += 4
                if i + 2 <= last_row:
                    two = rows[i], rows[i + 1]
                    if panel % 2:  # together with the panel before, which waited for this one
                        before = load(bias, (column - LANES,), LANES if first_k == 0 else 0)
                        c0, c1, c2, c3 = _two_rows_of_two_panels(
                            x, two, panels, panel, ks, before, start
                        )
                        _write(out, two[0], column - LANES, LANES, c0, adding)
                        _write(out, two[1], column - LANES, LANES, c1, adding)
                        _write(out, two[0], column, count, c2, adding)
                        _write(out, two[1], column, count, c3, adding)
                    elif panel == len(panels) - 1:
                        c0, c1 = _two_rows(x, two, panels, panel, ks, start)
                        _write(out, two[0], column, count, c0, adding)
                        _write(out, two[1], column, count, c1, adding)
                    i += 2
                if i < last_row:
                    c0 = _one_row(x, rows[i], panels, panel, ks, start)
                    _write(out, rows[i], column, count, c0, adding)


@kernel(f"void({MATRIX}, intp, {PACKED}, f4[:, ::1], intp, intp, b1)")
def multiply(
    x: ndarray,
    x_row: int,
    panels: ndarray,
    bias: ndarray,
    out: ndarray,
    out_row: int,
    rows: int,
    add: bool,
) -> None:
    """`multiply_rows` on `rows` consecutive rows, from `x_row` of x and `out_row` of out."""
    indices = np.empty(rows, np.uintp)
    for i in range(rows):
        indices[i] = i
    multiply_rows(x[x_row:], panels, bias, out[out_row:], indices, add)


@kernel(f"void({MATRIX}, {PACKED}, f4[:, ::1], b1, intp, intp)")
def _apply(
    x: ndarray,
    panels: ndarray,
    bias: ndarray,
    out: ndarray,
    relu: bool,
    start: int,
    stop: int,
) -> None:
    N = len(bias)
    for first in range(start, stop, ROW_BLOCK):
        last = min(first + ROW_BLOCK, stop)
        multiply(x, first, panels, bias, out, first, last - first, False)
        for row in range(first, last if relu else first):
            for j in range(0, N, LANES):
                store(out, (row, j), N - j, clip(load(out, (row, j), N - j), 0.0, inf))
