"""The log-probability and entropy of independent choices, and the gradient of their logits.

logits  [N, sum(counts)]   each choice's logits, side by side
action  [N, len(counts)]   the value that each choice took
"""

import math

import numpy as np
from numpy import ndarray

from recurl.kernels.jit import MATRIX, kernel
from recurl.kernels.simd import LANES, exp, load, store, zero_unless_above

_CHOICES = "Array(i8, 2, 'A', True), i8[::1]"
_STEPS = "Array(f4, 1, 'A', True)"


@kernel(f"Tuple((f4[::1], f4[::1], f4[:, :, ::1]))({MATRIX}, {_CHOICES})")
def forward(logits: ndarray, action: ndarray, counts: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """The log-probability [N], the entropy [N], and a tape [2, N, size] of log p and p."""
    N, size = logits.shape
    if action.shape != (N, len(counts)) or size != counts.sum():
        raise ValueError("The logits and the actions do not fit the action space.")
    tape = np.empty((2, N, size), np.float32)
    log_p, p, end = tape[0], tape[1], np.uintp(0)  # unsigned: no test for negative indices
    for count in counts:
        begin, end = end, end + np.uintp(count)
        for n in range(N):
            peak = logits[n, begin]
            for j in range(begin, end):
                peak = max(peak, logits[n, j])
            for j in range(begin, end):
                gap = logits[n, j] - peak
                log_p[n, j] = -1e30 if gap < -1e30 else gap  # finite, so that 0 log 0 is 0

    flat = tape.reshape(2, N * size)
    for i in range(0, N * size, LANES):
        weight = exp(load(flat, (0, i), N * size - i))
        # exp saturates just below this, and a forbidden action must have no weight at all.
        store(flat, (1, i), N * size - i, zero_unless_above(weight, weight, 1e-26))

    log_prob, entropy, end = np.zeros(N, np.float32), np.zeros(N, np.float32), np.uintp(0)
    for k, count in enumerate(counts):
        begin, end = end, end + np.uintp(count)
        for n in range(N):
            if not 0 <= action[n, k] < count:
                raise IndexError("An action lies outside the action space.")
            total, expected = np.float32(0), np.float32(0)
            for j in range(begin, end):
                total += p[n, j]
            log_total = math.log(total)
            for j in range(begin, end):
                log_p[n, j] -= log_total
                p[n, j] /= total
                expected += p[n, j] * log_p[n, j]
            entropy[n] -= expected
            log_prob[n] += log_p[n, begin + np.uintp(action[n, k])]
    return log_prob, entropy, tape


@kernel(f"f4[:, ::1](f4[:, :, ::1], {_CHOICES}, {_STEPS}, {_STEPS})")
def backward(
    tape: ndarray, action: ndarray, counts: ndarray, d_log_prob: ndarray, d_entropy: ndarray
) -> ndarray:
    """d_logits = d_log_prob (onehot(action) - p) - d_entropy p (log p + H), for each choice."""
    log_p, p, end = tape[0], tape[1], np.uintp(0)
    if not len(p) == len(action) == len(d_log_prob) == len(d_entropy):
        raise ValueError("The gradients do not fit the logits.")
    d_logits = np.empty_like(p)
    for k, count in enumerate(counts):
        begin, end = end, end + np.uintp(count)
        for n in range(len(p)):
            entropy = np.float32(0)
            for j in range(begin, end):
                entropy -= p[n, j] * log_p[n, j]
            for j in range(begin, end):
                d_logits[n, j] = -d_log_prob[n] * p[n, j] - d_entropy[n] * (
                    p[n, j] * (log_p[n, j] + entropy)
                )
            d_logits[n, begin + np.uintp(action[n, k])] += d_log_prob[n]
    return d_logits
