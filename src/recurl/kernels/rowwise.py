"""Activations, normalisations and means, where NumPy's several calls each would add up."""

import math

import numpy as np
from numpy import ndarray

from recurl.kernels import simd
from recurl.kernels.jit import MATRIX, kernel
from recurl.kernels.simd import LANES, clip, fma, load, store, total, zero_unless_above, zeros

_ROW = "Array(f4, 1, 'C', True)"


@kernel(f"f4[:, ::1]({MATRIX})")
def sigmoid(x: ndarray) -> ndarray:
    """1 / (1 + exp(-x)) of x [B, H]."""
    out, H = x.copy(), x.shape[1]
    for b in range(len(x)):
        for j in range(0, H, LANES):
            store(out, (b, j), H - j, simd.sigmoid(load(out, (b, j), H - j)))
    return out


@kernel(f"f4[:, ::1]({MATRIX}, {_ROW}, {_ROW}, f8)")
def layer_norm(x: ndarray, weight: ndarray, bias: ndarray, eps: float) -> ndarray:
    """`torch.nn.LayerNorm` over the rows of x [B, H]."""
    out, H = x.copy(), x.shape[1]
    if not len(weight) == len(bias) == H:
        raise ValueError("The weights of a normalisation do not fit its rows.")
    for b in range(len(x)):
        sums, squares = zeros(), zeros()
        for j in range(0, H, LANES):
            sums = sums + load(out, (b, j), H - j)
        for j in range(0, H, LANES):
            store(out, (b, j), H - j, load(out, (b, j), H - j) - total(sums) / H)
            centred = load(out, (b, j), H - j)
            squares = fma(centred, centred, squares)
        scale = 1 / math.sqrt(total(squares) / H + eps)
        for j in range(0, H, LANES):
            unit = load(out, (b, j), H - j) * scale
            store(out, (b, j), H - j, fma(unit, load(weight, (j,), H - j), load(bias, (j,), H - j)))
    return out


@kernel(f"f4[:, ::1]({MATRIX}, {_ROW}, {_ROW}, f4, f4, f4)")
def standardize(
    x: ndarray, mean: ndarray, deviation: ndarray, knee: float, slope: float, limit: float
) -> ndarray:
    """z = (x - mean) / deviation for x [B, H], within +-limit; past +-knee it grows by `slope`."""
    B, H = x.shape
    if not len(mean) == len(deviation) == H:
        raise ValueError("The statistics of a normalisation do not fit its rows.")
    out = np.empty((B, H), np.float32)
    for b in range(B):
        for j in range(H):
            out[b, j] = (x[b, j] - mean[j]) / deviation[j]
    flat = out.reshape(-1)
    for i in range(0, B * H, LANES):
        z = clip(load(flat, (i,), B * H - i), -limit, limit)
        inner = clip(z, -knee, knee)
        store(flat, (i,), B * H - i, fma(slope, z - inner, inner))
    return out


@kernel("f8[::1](f4[:, :, ::1], Array(b1, 2, 'A', True))")
def masked_means(values: ndarray, mask: ndarray) -> ndarray:
    """The mean of each of `values` [K, T, B] where `mask` [T, B] is set, or 0; no NaN leaks in."""
    K, T, B = values.shape
    if mask.shape[0] != T or mask.shape[1] != B:
        raise ValueError("A mask does not fit its values.")
    flags, count = np.empty(T * B, np.float32), 0
    for t in range(T):  # by hand, as NumPy's functions for this take seconds to compile
        for b in range(B):
            flags[t * B + b] = mask[t, b]
            count += mask[t, b]
    flat, means = values.reshape(K, T * B), np.empty(K)
    for k in range(K):
        sums = zeros()
        for i in range(0, len(flags), LANES):
            left = len(flags) - i
            sums = sums + zero_unless_above(load(flat, (k, i), left), load(flags, (i,), left), 0)
        means[k] = total(sums) / max(count, 1)
    return means
