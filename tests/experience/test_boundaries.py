"""The table of what each kind of answer means, for arrays and for tensors."""

import numpy as np
import pytest
import torch

from recurl.envs.vector.base import Step
from recurl.experience.boundaries import boundaries

# What holds of a column before and in the step -> what holds of its row and of the next.
TABLE = [
    ("", "valid"),
    ("terminated", "valid terminated ended"),
    ("truncated", "valid truncated ended"),
    ("terminated truncated", "valid terminated truncated ended"),
    ("ended", "first"),
    ("ended terminated truncated", "first"),
    ("terminated restarted", "valid terminated first"),
    ("truncated restarted", "valid truncated first"),
    ("absent", "first"),
    ("waiting terminated restarted", ""),
]


@pytest.mark.parametrize("kind", [np.array, torch.tensor], ids=["arrays", "tensors"])
@pytest.mark.parametrize(("given", "expected"), TABLE)
def test_the_table(given, expected, kind):
    def flag(name):
        return kind([name in given.split()])

    options = {name: flag(name) for name in ("restarted", "absent") if name in given}
    step = Step({}, kind([0.0]), flag("terminated"), flag("truncated"), **options)
    flags = boundaries(flag("ended"), step, flag("waiting") if "waiting" in given else None)
    assert {name for name, value in flags._asdict().items() if value} == set(expected.split())
