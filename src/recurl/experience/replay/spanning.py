"""How long a replay's windows must be for gradient to reach from a late reward to its cue."""

import math

import numpy as np

from recurl.experience.replay.ring import Ring

_LONGEST = 256
_LATEST_ROWS = 1024  # of each env


def spanning_length(ring: Ring) -> int:
    """A window that can hold an episode, if episodes' last rewards outweigh all others; else 0.

    It is 1.25 times the lower quartile of the latest lengths, rounded up to a multiple of 32. An
    agent that only wanders has short episodes too, and learns better from many short windows.
    """
    if not ring.arrays:
        return 0
    t = np.arange(min(_LATEST_ROWS, (ring.newest - ring.oldest).max()))
    rows = ring.newest[:, None] - len(t) + t
    first, reward, terminated, truncated, valid = (
        np.take_along_axis(ring.arrays[name], rows % ring.rows, 1)
        for name in ("first", "reward", "terminated", "truncated", "valid")
    )
    valid &= rows >= ring.oldest[:, None]
    size, is_last = np.where(valid, np.abs(reward), 0), valid & (terminated | truncated)
    if 2 * size[is_last].sum() <= size.sum():
        return 0
    start = np.maximum.accumulate(np.where(first, t, -1), 1)
    whole = np.sort((t + 1 - start)[is_last & (start >= 0)])
    length = whole[len(whole) // 4] if len(whole) else valid.sum() / is_last.sum()
    return min(_LONGEST, ring.rows - 1, 32 * math.ceil(1.25 * length / 32))
