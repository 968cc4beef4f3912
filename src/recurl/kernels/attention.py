"""Attention over a sliding window of W steps, with relative positions and resets.

    x          [T, B, 3 H]    each step's query, key and value
    positions  [H, W]         added to the keys of a window, oldest first
    cache      [B, 2 H, W-1]  the keys and values before step 0, oldest first
    initial    [B, 2 H, W-1]  what replaces them at an episode's start
    seen       [T, B]         how many earlier steps each query may see

Time is the last axis, so that a window is a run of vectors. Each episode's keys and values are
laid out behind its cache on a `line` [2 H, W - 1 + T], where step t's window is `t : t + W`.
Backward recomputes the attention weights, which is cheaper than keeping them.
"""

from typing import NamedTuple

import numpy as np
from numpy import inf, ndarray

from recurl.kernels.jit import inline, kernel
from recurl.kernels.matmul import empty
from recurl.kernels.simd import LANES, clip, exp, fma, largest, load, store, total, zeros
from recurl.kernels.threads import run_rows


class Inputs(NamedTuple):
    first: ndarray
    seen: ndarray
    x: ndarray
    positions: ndarray
    cache: ndarray
    initial: ndarray


def forward(heads: int, inputs: Inputs) -> tuple[ndarray, ndarray]:
    """What each step reads [T, B, H], and the cache after the last step."""
    arrays, (T, B), (H, W) = _checked(heads, inputs), inputs.first.shape, inputs.positions.shape
    read, last = empty(T, B, H), empty(*inputs.cache.shape)
    run_rows(_forward, B, 8 * read.size * W, (heads, *arrays, read, last))
    return read, last


def backward(
    heads: int, inputs: Inputs, d_read: ndarray, d_last: ndarray
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """The gradients of x, positions, cache and initial."""
    arrays, (T, B), (H, W) = _checked(heads, inputs), inputs.first.shape, inputs.positions.shape
    shape = inputs.cache.shape
    given = (
        np.ascontiguousarray(d_read).reshape(T, B, H),
        np.ascontiguousarray(d_last).reshape(shape),
    )
    d_x, d_positions, d_cache, d_initial = gradients = tuple(
        np.zeros(size, np.float32) for size in (inputs.x.shape, (B, H, W), shape, shape)
    )
    run_rows(_backward, B, 16 * d_read.size * W, (heads, *arrays, *given, *gradients))
    return d_x, d_positions.sum(0), d_cache, d_initial


def _checked(heads: int, inputs: Inputs) -> list[ndarray]:
    (T, B), (H, W) = inputs.first.shape, inputs.positions.shape
    shapes = [array.shape for array in inputs]
    if H % heads or shapes[1:] != [(T, B), (T, B, 3 * H), (H, W), *[(B, 2 * H, W - 1)] * 2]:
        raise ValueError(f"The arrays of {heads} attention heads do not fit: {shapes}.")
    return [np.ascontiguousarray(array) for array in inputs]


@inline
def _copy(source: ndarray, at: int, target: ndarray, to: int, count: int, add: bool) -> None:
    """target[:, to:][:, :count] = source[:, at:][:, :count]; added to it if `add`."""
    for row in range(len(source)):
        for j in range(0, count, LANES):
            value = load(source, (row, at + j), count - j)
            if add:
                value = value + load(target, (row, to + j), count - j)
            store(target, (row, to + j), count - j, value)


@inline
def _lay_out(line: ndarray, cache: ndarray, x: ndarray, first: ndarray, b: int, begin: int) -> int:
    """Puts the episode that goes on from step `begin` on the line; returns where it ends."""
    H, cached = len(cache) // 2, cache.shape[1]
    _copy(cache, 0, line, begin, cached, False)
    end = begin
    while end == begin or (end < len(first) and not first[end, b]):
        for row in range(2 * H):
            line[row, cached + end] = x[end, b, H + row]
        end += 1
    return end


@inline
def _weigh(
    weights: ndarray,
    query: ndarray,
    rows: range,
    line: ndarray,
    positions: ndarray,
    t: int,
    count: int,
) -> None:
    """weights[:count] = softmax(query . (key + position)) over the newest `count` of a window."""
    oldest, peak = positions.shape[1] - count, zeros() - inf
    for j in range(0, count, LANES):
        score = zeros()
        for row in rows:
            key = load(line, (row, t + oldest + j), count - j)
            score = fma(query[row], key + load(positions, (row, oldest + j), count - j), score)
        store(weights, (j,), LANES, zeros() - inf)
        store(weights, (j,), count - j, score)
        peak = clip(load(weights, (j,), LANES), peak, inf)
    highest, sums = largest(peak), zeros()
    for j in range(0, count, LANES):
        weight = exp(load(weights, (j,), LANES) - highest)
        store(weights, (j,), LANES, weight)
        sums = sums + weight
    scale = 1 / total(sums)
    for j in range(0, count, LANES):
        store(weights, (j,), LANES, load(weights, (j,), count - j) * scale)


@inline
def _dot(weights: ndarray, array: ndarray, row: int, at: int, count: int) -> float:
    sums = zeros()
    for j in range(0, count, LANES):
        sums = fma(load(weights, (j,), LANES), load(array, (row, at + j), count - j), sums)
    return total(sums)


@inline
def _spread(weights: ndarray, scale: float, array: ndarray, row: int, at: int, count: int) -> None:
    for j in range(0, count, LANES):
        value = fma(scale, load(weights, (j,), LANES), load(array, (row, at + j), count - j))
        store(array, (row, at + j), count - j, value)


_READ, _WRITE = "Array(f4, 3, 'C', True), ", "f4[:, :, ::1], "
_INPUTS = (
    "intp, Array(b1, 2, 'C', True), Array(i8, 2, 'C', True), "
    f"{_READ}Array(f4, 2, 'C', True), {_READ * 2}"
)


@kernel(f"void({_INPUTS}{_WRITE * 2}intp, intp)")
def _forward(
    heads: int,
    first: ndarray,
    seen: ndarray,
    x: ndarray,
    positions: ndarray,
    cache: ndarray,
    initial: ndarray,
    read: ndarray,
    last: ndarray,
    start: int,
    stop: int,
) -> None:
    T, (H, W) = len(x), positions.shape
    line, weights = np.empty((2 * H, W - 1 + T), np.float32), np.empty(W + LANES, np.float32)
    for b in range(start, stop):
        end = 0
        while (begin := end) < T:
            end = _lay_out(line, initial[b] if first[begin, b] else cache[b], x, first, b, begin)
            for head in range(heads):
                rows = range(head * H // heads, (head + 1) * H // heads)
                for t in range(begin, end):
                    count = min(max(seen[t, b], 0), W - 1) + 1
                    _weigh(weights, x[t, b], rows, line, positions, t, count)
                    for row in rows:
                        read[t, b, row] = _dot(weights, line, H + row, t + W - count, count)
        _copy(line, T, last[b], 0, W - 1, False)


@kernel(f"void({_INPUTS}{_READ * 2}{_WRITE * 4}intp, intp)")
def _backward(
    heads: int,
    first: ndarray,
    seen: ndarray,
    x: ndarray,
    positions: ndarray,
    cache: ndarray,
    initial: ndarray,
    d_read: ndarray,
    d_last: ndarray,
    d_x: ndarray,
    d_positions: ndarray,
    d_cache: ndarray,
    d_initial: ndarray,
    start: int,
    stop: int,
) -> None:
    T, (H, W) = len(x), positions.shape
    line, d_line = np.empty((2, 2 * H, W - 1 + T), np.float32)
    weights, d_scores = np.empty((2, W + LANES), np.float32)
    for b in range(start, stop):
        end, d_position = 0, d_positions[b]
        while (begin := end) < T:
            end = _lay_out(line, initial[b] if first[begin, b] else cache[b], x, first, b, begin)
            for row in range(2 * H):
                for j in range(begin, end + W - 1, LANES):
                    store(d_line, (row, j), end + W - 1 - j, zeros())
            if end == T:
                _copy(d_last[b], 0, d_line, T, W - 1, False)
            for head in range(heads):
                rows = range(head * H // heads, (head + 1) * H // heads)
                for t in range(begin, end):
                    count = min(max(seen[t, b], 0), W - 1) + 1
                    oldest, mean = W - count, zeros()
                    _weigh(weights, x[t, b], rows, line, positions, t, count)
                    for j in range(0, count, LANES):
                        d_weight = zeros()
                        for row in rows:
                            value = load(line, (H + row, t + oldest + j), count - j)
                            d_weight = fma(d_read[t, b, row], value, d_weight)
                        store(d_scores, (j,), LANES, d_weight)
                        mean = fma(load(weights, (j,), LANES), d_weight, mean)
                    for j in range(0, count, LANES):
                        d_weight = load(d_scores, (j,), LANES) - total(mean)
                        store(d_scores, (j,), LANES, load(weights, (j,), LANES) * d_weight)
                    for row in rows:
                        d_query = _dot(d_scores, line, row, t + oldest, count)
                        d_x[t, b, row] = d_query + _dot(d_scores, positions, row, oldest, count)
                        _spread(d_scores, x[t, b, row], d_line, row, t + oldest, count)
                        _spread(d_scores, x[t, b, row], d_position, row, oldest, count)
                        _spread(weights, d_read[t, b, row], d_line, H + row, t + oldest, count)
            for t in range(begin, end):
                for row in range(2 * H):
                    d_x[t, b, H + row] = d_line[row, W - 1 + t]
            _copy(d_line, begin, d_initial[b] if first[begin, b] else d_cache[b], 0, W - 1, True)
