"""`state_dict` and `predict`'s state keep their keys and shapes, and weights their meaning."""

import pytest

from tests.released import observe
from tests.released.cases import LAYOUTS, small

PINNED = observe.pinned("layouts")


@pytest.mark.parametrize("name", PINNED)
def test_weights_and_states_are_laid_out_as_they_were(name):
    algorithm, env, settings = LAYOUTS[name]
    now, before = observe.layout(small(algorithm, env, **settings)), PINNED[name]
    assert now["weights"] == before["weights"]
    assert now["predict"] == before["predict"]
    assert now["digest"] == pytest.approx(before["digest"], abs=2e-4)
