import dataclasses

import pytest
import torch

import recurl

ENVS = {"SAC": "recurl/PendulumNoVel-v0"}
SMALL = dict(seed=0, hidden_size=8, num_envs=4, rollout_length=16)


def made(name, **settings):
    if name not in ("PPO", "A2C", "REINFORCE"):
        settings |= dict(learning_starts=32, bptt_length=8, batch_size=4)
    return getattr(recurl, name)(ENVS.get(name, "recurl/CartPoleNoVel-v0"), **SMALL | settings)


def weights(agent):
    return {name: weight.detach().clone() for name, weight in agent.named_parameters()}


def moves(agent, steps=200):
    """The largest change of a core's weight, and of another."""
    before, after = weights(agent), weights(agent.learn(steps))
    change = {n: (after[n] - before[n]).abs().max().item() for n in before if "target" not in n}
    return [max(x for n, x in change.items() if (".core." in n) == is_) for is_ in (True, False)]


@pytest.mark.parametrize("name", ["PPO", "REINFORCE", "DRQN", "HybridDQN", "SAC"])
def test_a_rate_of_zero_holds_the_cores_and_nothing_else(name):
    core, rest = moves(made(name, core_learning_rate=0))
    assert core == 0 < rest


def test_adams_first_step_is_as_long_as_each_rate():
    agent = made("A2C", learning_rate=1e-2, core_learning_rate=1e-4, adam_epsilon=1e-12)
    assert moves(agent, 1) == pytest.approx([1e-4, 1e-2], rel=1e-3)


def test_the_same_rate_changes_nothing():
    plain, split = (made("PPO", learning_rate=1e-3, core_learning_rate=r) for r in (None, 1e-3))
    torch.testing.assert_close(weights(plain.learn(100)), weights(split.learn(100)))


@pytest.mark.parametrize("name", ["PPO", "HybridDQN"])
def test_it_can_be_set_and_unset_later_and_the_moments_stay_with_their_weights(name, tmp_path):
    env = "recurl/CartPoleNoVel-v0"
    made(name).learn(100).save(tmp_path / "plain")
    recurl.load(tmp_path / "plain", core_learning_rate=0).save(tmp_path / "held")
    assert moves(recurl.load(tmp_path / "held", env=env))[0] == 0

    plain = recurl.load(tmp_path / "plain", env=env)
    freed = recurl.load(tmp_path / "held", env=env, core_learning_rate=None)
    torch.testing.assert_close(weights(freed.learn(200)), weights(plain.learn(200)))

    plain.settings = dataclasses.replace(plain.settings, core_learning_rate=0)
    assert moves(plain)[0] == 0


def test_a_new_learning_rate_leaves_the_cores_alone(tmp_path):
    made("PPO", core_learning_rate=1e-5).save(tmp_path)
    groups = recurl.load(tmp_path, learning_rate=0.5).optimizer.param_groups
    assert [group["lr"] for group in groups] == [0.5, 1e-5]
