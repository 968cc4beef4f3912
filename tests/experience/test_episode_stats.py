"""The oracle adds up one step at a time."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recurl.experience.episode_stats import EpisodeStats, Outcomes
from recurl.experience.source import Episode


@given(st.integers(0, 999), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_episodes_are_exact_however_the_steps_are_cut(seed, lengths):
    rng, shape = np.random.default_rng(seed), (sum(lengths), 3)
    played = rng.random(shape) < 0.8
    reward, done = rng.normal(size=shape) * played, played & (rng.random(shape) < 0.3)
    report = np.where(rng.random((*shape, 3)) < 0.5, np.nan, rng.integers(2, size=(*shape, 3)))
    partial = rng.random(3) < 0.3

    stats = EpisodeStats(3, ("cost",))
    stats.restart(partial)
    for rows in np.split(np.arange(shape[0]), np.cumsum(lengths)[:-1]):
        stats.add(Outcomes(reward[rows], played[rows], done[rows], report[rows]))

    expected, sums = [], np.zeros((3, 4))
    for t, env in zip(*played.nonzero(), strict=True):
        success, own, cost = (None if np.isnan(x) else x for x in report[t, env])
        sums[env] += reward[t, env], 1, cost or 0, cost is not None
        if done[t, env]:
            if not partial[env]:
                info = {"cost": tuple(sums[env, 2:])}
                expected.append(Episode(env, *sums[env, :2], success, own, info))
            sums[env], partial[env] = 0, False
    assert stats.take_episodes() == expected
    assert (stats.returns.tolist(), stats.lengths.tolist()) == tuple(sums.T[:2].tolist())
    costs = report[played, 2]
    assert stats.take_info() == {"cost": (np.nansum(costs), np.isfinite(costs).sum())}
