"""What the trials so far say: which settings to try next, when to give up, and what mattered.

Optuna's study is made anew from ours for each question, so there is no second record to keep
whole, and a resumed study asks what it would have asked.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recurl.errors import optional
from recurl.tuning.space import Dimension, Range, is_ordered, rounded
from recurl.tuning.study import COMPLETE, RUNNING, Study

STAGES = 4  # evaluations of a trial, evenly spread
_QUANTILES = (0.25, 0.5, 0.5)  # of the other trials, at each evaluation but the last
_FEWEST_TO_COMPARE = 4
_RANDOM_TRIALS = 8


def propose(study: Study) -> dict[str, Any]:
    """The next trial's settings: at first at random, and then by the TPE sampler."""
    with _optuna() as optuna:
        seed = np.random.default_rng([study.definition["settings"]["seed"], len(study.trials)])
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=int(seed.integers(2**32))
        )
        drawn = _replica(optuna, study, sampler).ask(_distributions(optuna, study)).params
    return {name: _value(dimension, drawn[name]) for name, dimension in study.space.items()}


def bars(study: Study) -> list[float]:
    """For each evaluation but the last, the score that a trial must have reached by then.

    That is a quantile of what the other trials had, or what the best of them had, if that is less:
    so a slow start is forgiven where it has paid off.
    """
    ranking, found = study.ranking, []
    for stage, quantile in enumerate(_QUANTILES, 1):
        reached = [max(trial.scores[:stage]) for trial in ranking if len(trial.scores) >= stage]
        can_judge = len(reached) >= _FEWEST_TO_COMPARE and ranking[0].state == COMPLETE
        found.append(min(np.quantile(reached, quantile), reached[0]) if can_judge else -math.inf)
    return list(map(float, found))


def importances(study: Study) -> dict[str, float]:
    """Each setting's share, by PED-ANOVA, in what sets the best quarter of the trials apart.

    Empty while the trials are too few, or all alike.
    """
    if len(study.ranking) < _RANDOM_TRIALS or len({t.merit for t in study.ranking}) < 2:
        return {}
    with _optuna() as optuna:
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        replica = _replica(optuna, study, optuna.samplers.RandomSampler(0))
        return optuna.importance.get_param_importances(replica, evaluator=evaluator)


@contextlib.contextmanager
def _optuna() -> Iterator[Any]:
    optuna = optional("optuna", "tune")
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(before)


def _replica(optuna: Any, study: Study, sampler: Any) -> Any:
    """Its values are ranks, so that pruned and failed trials count, as the worst."""
    replica = optuna.create_study(direction="maximize", sampler=sampler)
    space, distributions = study.space, _distributions(optuna, study)
    ranks = {merit: rank for rank, merit in enumerate(sorted({t.merit for t in study.ranking}))}
    for trial in study.trials:
        params = {name: _param(space[name], trial.settings[name]) for name in space}
        if None not in params.values():
            outcome: dict[str, Any] = {"state": optuna.trial.TrialState.RUNNING}
            if trial.state != RUNNING:
                outcome = {"value": ranks[trial.merit]}
            made = optuna.trial.create_trial(params=params, distributions=distributions, **outcome)
            replica.add_trial(made)
    return replica


def _distributions(optuna: Any, study: Study) -> dict[str, Any]:
    def distribution(dimension: Dimension) -> Any:
        kinds = optuna.distributions
        if isinstance(dimension, Range):
            is_whole = isinstance(dimension.low, int)
            kind = kinds.IntDistribution if is_whole else kinds.FloatDistribution
            return kind(dimension.low, dimension.high, log=dimension.log)
        if is_ordered(dimension):
            return kinds.IntDistribution(0, len(dimension) - 1)
        return kinds.CategoricalDistribution(range(len(dimension)))

    return {name: distribution(dimension) for name, dimension in study.space.items()}


def _value(dimension: Dimension, param: Any) -> Any:
    if not isinstance(dimension, Range):
        return dimension[param]
    is_wide = dimension.high - dimension.low > 0.1 * abs(dimension.high)  # or all digits count
    tidy = rounded(param) if is_wide and isinstance(param, float) else param
    return min(max(tidy, dimension.low), dimension.high)


def _param(dimension: Dimension, value: Any) -> Any:
    """None if `value` is outside the space, as a default may be."""
    if isinstance(dimension, Range):
        return value if is_ordered([value]) and dimension.low <= value <= dimension.high else None
    return dimension.index(value) if value in dimension else None
