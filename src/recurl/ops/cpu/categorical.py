"""The log-probability and entropy of independent choices, and the gradient of their logits.

logits  [N, size]      each choice's logits, side by side; `counts` [choices] says how many
action  [N, choices]   the value that each choice took
tape    [2, N, size]   log p, and p
"""

import math

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats, Integers, Record
from recurl.ops.cpu.simd import LANES, exp, load_part, store_part, zero_unless_above


class Choices(Record):
    rows: int
    size: int
    choices: int
    counts: Integers
    action: Integers
    tape: Floats


@Kernel
def forward(given: Choices, logits: Floats, log_prob: Floats, entropy: Floats) -> bool:
    """Writes the tape, `log_prob` [N] and `entropy` [N]; false if an action is out of range."""
    N, size, end = given.rows, given.size, 0
    log_p, p = given.tape, given.tape + N * size
    for k in range(given.choices):
        begin, end = end, end + given.counts[k]
        for n in range(N):
            peak = logits[n * size + begin]
            for j in range(n * size + begin, n * size + end):
                peak = max(peak, logits[j])
            for j in range(n * size + begin, n * size + end):
                gap = logits[j] - peak
                log_p[j] = -1e30 if gap < -1e30 else gap  # finite, so that 0 log 0 is 0

    for i in range(0, N * size, LANES):
        weight = exp(load_part(log_p + i, N * size - i))
        # exp saturates just below this, and a forbidden action must have no weight at all.
        store_part(p + i, N * size - i, zero_unless_above(weight, weight, 1e-26))

    for n in range(N):
        log_prob[n], entropy[n], end = 0, 0, n * size
        for k in range(given.choices):
            begin, end, action = end, end + given.counts[k], given.action[n * given.choices + k]
            if not 0 <= action < end - begin:
                return False
            total = p[begin]
            for j in range(begin + 1, end):
                total += p[j]
            log_total = math.log(total)
            for j in range(begin, end):
                log_p[j] -= log_total
                p[j] /= total
                entropy[n] -= p[j] * log_p[j]
            log_prob[n] += log_p[begin + action]
    return True


@Kernel
def backward(given: Choices, d_log_prob: Floats, d_entropy: Floats, d_logits: Floats) -> None:
    """d_logits = d_log_prob (onehot(action) - p) - d_entropy p (log p + H), for each choice."""
    log_p, p, end = given.tape, given.tape + given.rows * given.size, 0
    for n in range(given.rows):
        for k in range(given.choices):
            begin, end = end, end + given.counts[k]
            expected = p[begin] * log_p[begin]
            for j in range(begin + 1, end):
                expected += p[j] * log_p[j]
            for j in range(begin, end):
                d_logits[j] = -d_log_prob[n] * p[j] - d_entropy[n] * (p[j] * (log_p[j] - expected))
            d_logits[begin + given.action[n * given.choices + k]] += d_log_prob[n]
