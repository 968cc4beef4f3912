"""Training does what its settings say, or refuses."""

import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import recurl
from tests.envs import Scripted
from tests.probes import batches_of, same, weights

SMALL = {"core": "gru", "num_envs": 2, "rollout_length": 8, "hidden_size": 8, "seed": 0}


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(6)])
def test_the_learner_computes_the_policy_that_acted(layer):
    agent = recurl.PPO("CartPole-v1", encoder=nn.Sequential(nn.Linear(4, 6), layer), **SMALL)
    agent.network.heads["action"][-1].weight.data *= 100
    agent.learn(48).settings = dataclasses.replace(agent.settings, learning_rate=0)
    assert next(agent.updates(1))["kl"] < 1e-9
    assert not layer.training


def test_batch_norm_still_follows_its_inputs():
    norm = nn.BatchNorm1d(1, momentum=1)
    agent = recurl.A2C(Scripted([3] * 99), encoder=norm, normalize_observations=False, core="gru")
    agent.learn(1)
    assert norm.running_mean.item() == pytest.approx(3)


def test_a_spent_schedule_is_refused_and_an_overshoot_still_learns():
    agent = recurl.A2C("CartPole-v1", learning_rate_schedule="linear", schedule_steps=400, **SMALL)
    with pytest.raises(recurl.RecurlError, match="schedule_steps=400"):
        agent.learn(800)
    assert agent.steps == 0
    before = weights(agent.learn(400).network)
    assert not same(before, weights(agent.learn(1).network))


@pytest.mark.parametrize("algorithm", [recurl.A2C, recurl.DRQN])
def test_changed_rewards_are_normalised_and_learned_from_but_not_logged(algorithm):
    class Doubled(algorithm):
        def process_rollout(self, rollout):
            return dataclasses.replace(rollout, reward=2 * rollout.reward)

    more = {"learning_starts": 1, "train_every": 1} if algorithm is recurl.DRQN else {}
    agent = Doubled(Scripted([0] * 3, rewards=[[1] * 3]), gamma=0, rollout_length=8, **more)
    batch = batches_of(agent)[-1]
    assert batch.reward[batch.valid].unique().tolist() == [2]
    assert agent.reward_scale.moments.size() == pytest.approx(2)
    assert next(agent.updates(1))["return"] == 3


def test_a_trained_agent_can_be_pickled_and_goes_on_alike():
    agent = recurl.PPO("CartPole-v1", **SMALL).learn(32)
    copy = pickle.loads(pickle.dumps(agent))
    assert same(weights(agent.learn(32)), weights(copy.learn(32)))


def test_a_model_without_weights_of_its_own_trains():
    agent = recurl.HybridDQN("CartPole-v1", core="none", encoder_sizes=(), learning_starts=8)
    assert agent.learn(64).gradient_steps > 0


class Pair(gym.Env):
    """Each entry's best value on average is not that of the best pair, which a mask may forbid."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.MultiDiscrete([2, 3])
    payoff = np.array([[8, -12, -12], [-12, 0, 1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_open = int(self.np_random.integers(2))
        return self.is_open, {"action_mask": [1, 1, self.is_open, 1, 1]}

    def step(self, action):
        assert self.is_open or action[1]
        return 0, float(self.payoff[tuple(action)]), True, False, {"action_mask": [1] * 5}


@pytest.fixture(scope="module")
def paired():
    return recurl.DRQN(Pair, core="none", bptt_length=4, train_every=4, seed=0).learn(1500)


def test_each_combination_of_entries_has_its_own_value(paired):
    step = paired.inspect(1, deterministic=True, action_mask=[1] * 5)
    assert step.action.tolist() == [0, 0]
    np.testing.assert_allclose(step.q_values, Pair.payoff.ravel(), atol=1.5)
    step = paired.inspect(0, deterministic=True, action_mask=[1, 1, 0, 1, 1])
    assert step.action[0] == 1
    assert np.isinf(step.q_values).tolist() == [True, False, False] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy.c", "policy.onnx"])
def test_values_of_combinations_are_exported(paired, name, tmp_path):
    recurl.export(paired, tmp_path / name)  # which compares the export's actions with the agent's
    assert (tmp_path / name).stat().st_size


def test_many_combinations_share_values():
    agent = recurl.DRQN(Pair, joint_actions=5)
    assert agent.distribution.size == 2 + 3
    assert torch.equal(agent.distribution.by_entry(torch.arange(5.0)), torch.arange(5.0))


def test_a_clone_starts_on_its_own_envs_with_its_own_seed():
    agent = recurl.PPO("CartPole-v1", **SMALL | {"num_envs": 8}).learn(700)
    assert agent.tracker.has_reached(5)
    twins = [agent.clone("CartPole-v1", num_envs=2, seed=seed) for seed in (1, 2)]
    assert not twins[0].tracker.has_reached(5)
    assert twins[0].rng.random() != twins[1].rng.random()
    assert twins[0].learn(1).steps > agent.steps


def test_a_setting_means_the_same_when_it_is_given_later(tmp_path):
    given = dict(learning_rate=1e-4, value_coef=0.4, gae_lambda=0.95, normalize_rewards=False)
    recurl.PPO("CartPole-v1", hidden_size=8, seed=0).save(tmp_path)
    later = recurl.load(tmp_path, env="CartPole-v1", **given).settings
    assert later == recurl.PPO("CartPole-v1", hidden_size=8, seed=0, **given).settings
