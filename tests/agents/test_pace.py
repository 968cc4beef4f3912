from types import SimpleNamespace

import pytest
import torch

import recurl
from recurl.agents.pace import Pace
from recurl.agents.ranks import Ranks
from tests.envs import CueRecall

SIGNS = torch.tensor([[1.0, -1.0]]).repeat(5, 1)


def measured(deviation, reward, ends=False, floor=0.03):
    valid = torch.ones_like(SIGNS, dtype=torch.bool)
    rollout, pace = SimpleNamespace(valid=valid, terminated=valid & ends), Pace()
    moments = Ranks().moments([7 + deviation * SIGNS, reward + 0 * SIGNS], valid)
    return pace.measure(rollout, *moments, floor, Ranks()), pace


@pytest.mark.parametrize(
    ("deviation", "reward", "ends", "share"),
    [
        (0.5, 0.01, False, 1),
        (0.003, 0.01, False, 0.1),  # no pole falls
        (0.003, SIGNS, True, 0.1),  # every reward is foreseen
        (0.003, 0.01 + 0.002 * SIGNS, False, 1),  # a small reward on a steady one
        (0.003, -0.02, True, 0.5),  # a race to a goal
        (0.003, -0.02, False, 0.1),  # which nobody has reached
    ],
)
def test_advantages_count_as_far_as_they_are_above_the_floor(deviation, reward, ends, share):
    found, pace = measured(deviation, reward, ends)
    assert found == pytest.approx(share, rel=1e-3)
    assert pace.scale == pytest.approx(deviation / share, rel=1e-3)
    assert pace.rate(600_000) == pytest.approx((0.8 + 0.2 * share**2) / 2, rel=1e-3)


def test_without_a_floor_all_is_signal():
    assert measured(0.0, 0.0, floor=0)[0] == measured(1e-4, 0.01, floor=0)[0] == 1


def test_the_auto_schedule_sets_the_rate_and_a_given_rate_is_constant():
    auto, given = (
        recurl.PPO(CueRecall, core="gru", num_envs=2, rollout_length=8, **rate)
        for rate in ({}, {"learning_rate": 1e-3})
    )
    for agent in auto, given:
        agent.steps, agent.pace.signal = 600_000, 0.5
        agent.learn(1)
    assert auto.optimizer.param_groups[0]["lr"] == pytest.approx(1e-3 * auto.pace.signal / 2)
    assert given.optimizer.param_groups[0]["lr"] == 1e-3


def test_the_value_loss_is_divided_as_the_advantages_are():
    agent, given = recurl.PPO(CueRecall), recurl.PPO(CueRecall, value_coef=0.5)
    agent.pace.scale = given.pace.scale = 0.1
    assert (agent.value_weight, given.value_weight) == (5, 0.5)
