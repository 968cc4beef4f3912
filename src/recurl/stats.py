"""Statistics over seeds and tasks, with intervals from a stratified bootstrap.

They are those of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021). Each resample draws every task's runs anew, with replacement.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from recurl.errors import RecurlError

Scores = ArrayLike | Mapping[Any, ArrayLike]
"""One task's scores `[runs]`, an array `[runs, tasks]`, or a dict of `[runs]` by task."""


class Estimate(NamedTuple):
    """A statistic and its percentile interval. That is NaN if a task has only one run."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        value, low, high = (format(number, spec or ".4g") for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def __str__(self) -> str:
        return format(self)


def interquartile_mean(
    scores: Scores, *, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> Estimate:
    """The mean of all n runs' scores without the lowest and the highest floor(n / 4).

    Tasks weigh the same, also if their numbers of runs differ. Bring their scores to one scale.
    """
    tasks, rng = list(_by_task(scores).values()), np.random.default_rng(seed)
    pooled = np.concatenate(tasks)
    order = pooled.argsort()
    weights = np.hstack([_weights(len(task), resamples, rng) for task in tasks])[:, order]
    cut = len(pooled) // 4 / len(pooled)
    edges = (weights.cumsum(1) / len(tasks)).clip(cut, 1 - cut)
    means = np.diff(edges, prepend=cut) @ pooled[order] / (1 - 2 * cut)
    return _estimate(means.clip(pooled.min(), pooled.max()), tasks, confidence)


def probability_of_improvement(
    scores: Scores,
    baseline: Scores,
    *,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> Estimate:
    """P(X > Y) + P(X = Y) / 2, for a run X of `scores` and a run Y of `baseline` on the same task.

    It is the mean over the tasks, whose scales need not agree. 0.5 means no difference.
    """
    ours, theirs, rng = _by_task(scores), _by_task(baseline), np.random.default_rng(seed)
    if ours.keys() != theirs.keys():
        raise RecurlError(f"Compare scores of the same tasks, not {[*ours]} with {[*theirs]}.")
    chances = []
    for task, x in ours.items():
        wins = (np.sign(x[:, None] - theirs[task]) + 1) / 2
        left, right = (_weights(runs, resamples, rng) for runs in wins.shape)
        chances.append((left @ wins * right).sum(1))
    return _estimate(np.mean(chances, 0).clip(0, 1), [*ours.values(), *theirs.values()], confidence)


def _by_task(scores: Scores) -> dict[Any, ndarray]:
    try:
        if not isinstance(scores, Mapping):
            table = np.asarray(scores, float)
            scores = dict(enumerate(table.T if table.ndim > 1 else [table]))
        tasks = {name: np.asarray(runs, float) for name, runs in scores.items()}
    except (TypeError, ValueError):
        tasks = {}
    if not tasks or any(runs.ndim != 1 or not len(runs) for runs in tasks.values()):
        raise RecurlError("Scores are [runs], [runs, tasks], or a dict of [runs] by task.")
    if not all(np.isfinite(runs).all() for runs in tasks.values()):
        raise RecurlError("A score is not finite. Give a failed run the lowest score, not NaN.")
    return tasks


def _weights(runs: int, resamples: int, rng: np.random.Generator) -> ndarray:
    """Each run's share [1 + resamples, runs]: first in the sample itself, then in each resample."""
    equal = np.full(runs, 1 / runs)
    return np.vstack([equal, rng.multinomial(runs, equal, resamples) / runs])


def _estimate(values: ndarray, tasks: list[ndarray], confidence: float) -> Estimate:
    if not 0 < confidence < 1 or len(values) < 2:
        raise RecurlError("confidence must lie between 0 and 1, and resamples be at least 1.")
    if min(map(len, tasks)) < 2:
        return Estimate(float(values[0]), math.nan, math.nan)
    low, high = np.quantile(values[1:], [(1 - confidence) / 2, (1 + confidence) / 2])
    return Estimate(float(values[0]), float(low), float(high))
