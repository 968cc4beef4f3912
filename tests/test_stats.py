import math

import numpy as np
import pytest

from recurl import RecurlError
from recurl.stats import interquartile_mean, probability_of_improvement

scipy = pytest.importorskip("scipy.stats")


@pytest.mark.parametrize("shape", [(1,), (3,), (5,), (8,), (5, 3), (2, 7)])
def test_the_iqm_is_scipys_trimmed_mean(shape):
    scores = np.random.default_rng(0).normal(size=shape)
    assert interquartile_mean(scores).value == pytest.approx(scipy.trim_mean(scores, 0.25, None))


def test_the_interval_is_that_of_resampling_each_task_apart():
    scores = np.random.default_rng(0).normal([0, 1, 5], size=(8, 3))
    expected = scipy.bootstrap(
        scores.T,
        lambda *tasks, axis: scipy.trim_mean(np.concatenate(tasks, axis), 0.25, axis),
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert interquartile_mean(scores)[1:] == pytest.approx(tuple(expected), abs=0.03)
    assert interquartile_mean({"a": [0, 0], "b": [1, 1]}) == pytest.approx((0.5, 0.5, 0.5))


def test_a_task_with_more_seeds_weighs_no_more():
    assert interquartile_mean({"a": [0] * 10, "b": [1] * 2}).value == pytest.approx(0.5)


def test_the_probability_counts_ties_half_and_averages_over_tasks():
    x, y = [1, 2, 3, 3], [0, 3, 4]
    expected = scipy.mannwhitneyu(x, y).statistic / 12
    assert probability_of_improvement(x, y).value == pytest.approx(expected)
    both = probability_of_improvement({"a": x, "b": [900, 901]}, {"b": [1, 2], "a": y})
    assert both.value == pytest.approx((expected + 1) / 2)
    # Both resampled runs are the 0, or both the 2, a quarter of the time each.
    assert probability_of_improvement([0, 2], [1, 1]) == (0.5, 0, 1)
    assert probability_of_improvement([0, 2], [1, 1], confidence=0.4) == (0.5, 0.5, 0.5)


def test_one_run_has_no_interval():
    assert math.isnan(interquartile_mean([3]).low)
    assert f"{interquartile_mean([3])}; {interquartile_mean([1, 3]):.1f}" == "3; 2.0 [1.0, 3.0]"


@pytest.mark.parametrize("scores", [[], 3, [1, math.nan], [[1], [1, 2]], {"other": [1, 2]}])
def test_unfit_scores_are_refused(scores):
    with pytest.raises(RecurlError):
        probability_of_improvement(scores, [1, 2])
