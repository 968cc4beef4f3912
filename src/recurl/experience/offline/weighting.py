"""Weights for whole episodes, by how well they went: Hong et al. 2023's advantage weighting."""

import numpy as np
from numpy import ndarray

from recurl.experience.offline.dataset import Dataset

_LEAST_EPISODES = 20  # that count in effect
_MOST_SHARPNESS = 6.0  # per standard deviation of returns that owe nothing to luck


def episode_weights(data: Dataset, share: float) -> ndarray:
    """exp(b z) for each episode, at most 1. z is its return beyond what its start explains.

    b is raised until the effective sample size is `share` of the episodes, but only as far as an
    episode's first half foretells its second. A good operator's does; a lucky draw's does not.
    """
    cuts = np.column_stack([data.starts, data.starts + data.lengths // 2]).ravel()
    halves = np.add.reduceat(data.reward.astype(float), cuts).reshape(-1, 2)
    halves[data.lengths < 2, 0] = 0
    if not data.terminated.any():  # then lengths say nothing
        halves /= data.lengths[:, None]
    rounding = 1e-6 * np.abs(halves).max()
    starts = np.hstack([x[data.starts].reshape(len(data), -1) for x in data.observations.values()])
    halves -= halves.mean(0)
    if 4 * starts.shape[1] < len(data):
        starts = starts - starts.mean(0, dtype=float)
        halves -= starts @ np.linalg.lstsq(starts, halves, rcond=None)[0]
    if halves.std(0).min() <= rounding or (reliability := np.corrcoef(halves.T)[0, 1]) <= 0:
        return np.ones(len(data), np.float32)
    returns = halves.sum(1)
    for sharpness in np.linspace(reliability * _MOST_SHARPNESS, 0, 100):
        weights = np.exp(sharpness * (returns - returns.max()) / returns.std())
        if weights.sum() ** 2 >= max(share * len(data), _LEAST_EPISODES) * (weights**2).sum():
            break
    return weights.astype(np.float32)
