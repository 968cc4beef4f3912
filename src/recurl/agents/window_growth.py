"""How long a replay's windows must be for gradient to reach from a late reward to its cue."""

import math

import numpy as np

from recurl.experience.replay import Ring

LONGEST_WINDOW = 256
_LATEST_ROWS = 1024  # of each env


def spanning_length(ring: Ring) -> int:
    """A window that can hold an episode, if episodes' last rewards outweigh all others; else 0.

    It is 1.25 times the lower quartile of the latest lengths, rounded up to a multiple of 32. An
    agent that only wanders has short episodes too, and learns better from many short windows.
    """
    if not ring.arrays:
        return 0
    t = np.arange(min(_LATEST_ROWS, (ring.newest - ring.oldest).min()))
    rows = (ring.newest[:, None] - len(t) + t) % ring.rows
    first, reward, terminated, truncated, valid = (
        np.take_along_axis(ring.arrays[name], rows, 1)
        for name in ("first", "reward", "terminated", "truncated", "valid")
    )
    size, is_last = np.where(valid, np.abs(reward), 0), valid & (terminated | truncated)
    start = np.maximum.accumulate(np.where(first, t, -1), 1)
    length = t + 1 - start
    lengths = length[is_last & ((start >= 0) | (length > LONGEST_WINDOW))]  # whole, or long enough
    if not len(lengths) or 2 * size[is_last].sum() <= size.sum():
        return 0
    return min(LONGEST_WINDOW, 32 * math.ceil(1.25 * np.sort(lengths)[len(lengths) // 4] / 32))
