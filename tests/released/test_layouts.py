"""`state_dict` and `predict`'s state keep their keys and shapes, and weights their meaning."""

import functools

import pytest

import recurl
from tests.released import observe
from tests.released.cases import LAYOUTS, RUNS, small

PINNED = observe.pinned("layouts")
FIRST_DEFAULTS = dict(
    core="gru",
    num_layers=1,
    learn_initial_state=False,
    shared_core=True,
    encoder_sizes=None,
    cnn=True,
    dueling=True,
    baseline=True,
    prev_reward=False,
    normalize_observations=True,
    normalize_rewards=True,
)


@functools.cache
def as_first_released(algorithm):
    """The first release's defaults, and what its files mean by the settings that they lack."""
    run = observe.HERE / "v1" / next(name for name in RUNS if RUNS[name][0] is algorithm)
    had, now = observe.saved(run, "agent")["settings"], observe.as_json(recurl.load(run).settings)
    defaults = {name: value for name, value in FIRST_DEFAULTS.items() if name in had}
    return defaults | {name: value for name, value in now.items() if name not in had}


@pytest.mark.parametrize("name", PINNED)
def test_weights_and_states_are_laid_out_as_they_were(name):
    algorithm, env, settings = LAYOUTS[name]
    by_preset = {"prev_action": env is None and issubclass(algorithm, recurl.OffPolicy)}
    agent = small(algorithm, env, **as_first_released(algorithm) | by_preset | settings)
    now, before = observe.layout(agent), PINNED[name]
    assert now["weights"] == before["weights"]
    assert now["predict"] == before["predict"]
    assert now["digest"] == pytest.approx(before["digest"], abs=2e-4)
