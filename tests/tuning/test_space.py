import math
from pathlib import Path

import pytest

from recurl import RecurlError
from recurl.settings import BY_ALGORITHM, PPOSettings
from recurl.tuning import opening, sampling
from recurl.tuning.plan import StudyPlan
from recurl.tuning.space import Range, default_space, read_space
from recurl.tuning.study import Study, Trial


def study_of(space, *trials, **plan):
    definition = opening.definition_of("E-v0", "ppo", vars(StudyPlan(**plan)), {"seed": 0}, space)
    return Study(Path(), definition, list(trials))


def ended(number, *scores, **settings):
    return Trial(number, settings, "complete" if len(scores) == 4 else "pruned", list(scores))


@pytest.mark.parametrize("settings_class", BY_ALGORITHM.values())
def test_an_algorithms_space_holds_its_defaults_and_only_valid_settings(settings_class):
    defaults = settings_class()
    space = default_space(defaults, 100_000, ["gamma"])
    assert {"core", "learning_rate"} <= space.keys()
    assert "gamma" not in space
    assert read_space(space, settings_class) == space
    for name, each in space.items():
        value = getattr(defaults, name)
        assert each.low <= value <= each.high if isinstance(each, Range) else value in each


def test_no_rollout_is_so_large_that_a_trial_would_get_extra_steps():
    space = default_space(PPOSettings(), 25_000, [])
    assert max(space["num_envs"]) * max(space["rollout_length"]) == 2048


def test_a_space_is_read_as_people_type_it():
    written = {
        "Learning-Rate": {"low": "1e-4", "HIGH": "1e-2", "log": "yes"},
        "core": ["LSTM", "gru", "lstm"],
        "epochs": {"low": 1, "high": 4.0},
        "hidden_size": ["64", 16],
        "head_sizes": [[], [32, 32]],
        "target_kl": ["none", 0.01],
    }
    assert read_space(written, PPOSettings) == {
        "learning_rate": Range(1e-4, 1e-2, True),
        "core": ["lstm", "gru"],
        "epochs": Range(1, 4),
        "hidden_size": [16, 64],
        "head_sizes": [(), (32, 32)],
        "target_kl": [None, 0.01],
    }


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({}, "must name settings"),
        ({"lr": [1, 2]}, "Did you mean 'learning_rate'"),
        ({"gamma": 0.9}, "outside space"),
        ({"gamma": [0.9, 2]}, "at most 1"),
        ({"gamma": {"min": 0, "high": 1}}, "Did you mean 'low'"),
        ({"gamma": {"low": 0.5}}, "both low and high"),
        ({"gamma": {"low": 1, "high": 0.5}}, "low < high"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "0 < low"),
        ({"core": {"low": 0, "high": 1}}, "not a number"),
        ({"seed": [0, 1]}, "cannot be searched"),
    ],
)
def test_a_bad_space_is_refused(written, message):
    with pytest.raises(RecurlError, match=message):
        read_space(written, PPOSettings)


def test_the_sampler_closes_in_on_a_known_optimum_and_knows_what_mattered():
    space = {"learning_rate": Range(1e-5, 1.0, True), "core": ["a", "b"], "epochs": Range(1, 9)}
    study = study_of(space)
    for number in range(40):
        settings = sampling.propose(study)
        miss = abs(math.log10(settings["learning_rate"]) + 4)
        study.trials.append(ended(number, 0, 0, 0, -miss, **settings))
    late = sorted(-trial.scores[-1] for trial in study.trials[-11:])
    assert late[5] < 0.5  # at random the median is 1.5
    shares = sampling.importances(study)
    assert max(shares, key=shares.get) == "learning_rate"


def test_the_bars_are_quantiles_but_no_higher_than_the_leaders_scores():
    curves = [(1, 2, 3, 4), (2, 1, 5, 5), (3, 4, 6, 6), (4, 5, 7, 7), (0,)]
    study = study_of({}, *(ended(n, *curve) for n, curve in enumerate(curves)))
    assert sampling.bars(study) == [1, 3, 5.5]
    study.trials.append(ended(5, 0, 0, 1, 9))
    assert sampling.bars(study) == [0, 0, 1]
    assert sampling.bars(study_of({}, *study.trials[:3])) == [-math.inf] * 3


def test_the_winner_is_chosen_on_fresh_seeds_alone():
    study = study_of({}, *(ended(n, 0, 0, 0, n, epochs=n) for n in range(5)), reruns=2)
    assert [trial.number for trial in study.finalists] == [0, 4, 3, 2]
    assert not set(study.rerun_seeds) & set(map(study.seed_of, study.trials))
    for trial, scores in zip(study.finalists, [(2, 2), (0, 1), (9, None), (2, 3)], strict=True):
        trial.reruns = dict(zip(map(str, study.rerun_seeds), scores, strict=True))
    assert [trial.number for trial in study.standings] == [2, 0, 4, 3]
