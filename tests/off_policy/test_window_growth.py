"""The Q-learners' windows lengthen where episodes are long and pay at their end."""

import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl import cli
from tests.probes import MODES, collect, same, vector, weights

q_learners = pytest.mark.parametrize("algorithm", [recurl.DRQN, recurl.R2D2])


class Waiting(gym.Env):
    """Episodes of these `lengths` in turn. The last step pays `last`, and the others `each`."""

    observation_space, action_space = gym.spaces.Box(0, 9999, (1,)), gym.spaces.Discrete(2)

    def __init__(self, lengths, last=1.0, each=0.0):
        self.lengths, self.last, self.each = itertools.cycle(lengths), last, each

    def reset(self, *, seed=None, options=None):
        self.left = next(self.lengths)
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        reward = self.each if self.left else self.last
        return np.float32([self.left]), reward, not self.left, False, {}


def filled(algorithm, env, steps=1200, **settings):
    """An agent that has stored so many steps of one env, and learned nothing."""
    settings |= dict(num_envs=1, rollout_length=steps, normalize_rewards=False, hidden_size=16)
    agent = algorithm(env, **settings)
    agent.replay.add(collect(agent))
    return agent


@pytest.mark.parametrize(
    ("episodes", "length"),
    [
        (dict(lengths=[150]), 192),
        (dict(lengths=[150], last=-1, each=-0.001), 192),
        (dict(lengths=[70, 100]), 96),
        (dict(lengths=[400]), 256),
        (dict(lengths=[1100]), 256),  # it began before the rows that are looked at
        (dict(lengths=[50]), 64),
        (dict(lengths=[30, 200, 200]), 64),  # the short ones teach
        (dict(lengths=[150], each=0.1), 64),
        (dict(lengths=[150], last=0), 64),
        (dict(lengths=[5000]), 64),
    ],
    ids=str,
)
@q_learners
def test_windows_span_the_episodes_that_pay_at_their_end(algorithm, episodes, length):
    agent = filled(algorithm, lambda: Waiting(**episodes))
    rows, windows = agent.next_batch().valid.shape
    assert rows == agent.settings.burn_in + length + 1
    assert 512 <= windows * length < 512 + length


@pytest.mark.parametrize("mode", MODES)
def test_windows_grow_in_every_autoreset_mode_and_in_a_ring_that_has_wrapped(mode):
    env = vector(mode, lambda: Waiting([120]))
    assert filled(recurl.R2D2, env, buffer_size=300).grown_length == 160


def test_windows_shrink_again_with_the_episodes():
    agent = filled(recurl.DRQN, lambda: Waiting([150] * 8 + [20] * 100))
    assert agent.grown_length == 192
    agent.replay.add(collect(agent))
    assert agent.grown_length == 0


@q_learners
def test_a_grown_trace_takes_the_reward_back_over_the_whole_episode(algorithm):
    agent = filled(algorithm, lambda: Waiting([150]), gamma=1, batch_size=200)
    batch = agent.next_batch()
    returns, left = (
        agent.returns(batch, torch.zeros(batch.valid.shape)),
        batch.inputs["obs"][..., 0],
    )
    sees_end = batch.valid & (batch.terminated & batch.valid).flip(0).cummax(0).values.flip(0)
    assert left[sees_end].max() == 150
    torch.testing.assert_close(returns[sees_end], (1 - 5 / 192) ** (left[sees_end] - 1))


@pytest.mark.parametrize(
    "given", [{"bptt_length": 48}, {"trace_lambda": 0.5}, {"n_step": 3}, {"core": "gru"}], ids=str
)
@q_learners
def test_a_length_that_is_given_holds(algorithm, given):
    assert filled(algorithm, lambda: Waiting([150]), **given).grown_length == 0
    assert filled(algorithm, lambda: Waiting([150]), **given, window_growth=True).grown_length


def test_a_trace_that_is_changed_later_holds():
    agent = filled(recurl.DRQN, lambda: Waiting([150]))
    agent.settings = dataclasses.replace(agent.settings, trace_lambda=0.5)
    assert (agent.grown_length, agent.returns.trace_lambda) == (0, 0.5)


def test_a_flags_length_beats_a_configs_growth(tmp_path):
    (tmp_path / "c.json").write_text('{"env": "CartPole-v1", "window_growth": true}')
    flags = ["--algo", "drqn", "--bptt-length", "8", "--steps", "1", "--out", f"{tmp_path}/run"]
    assert cli.main(["train", "--config", str(tmp_path / "c.json"), *flags]) == 0
    assert recurl.load(tmp_path / "run").settings.window_growth is False


@pytest.mark.parametrize(
    ("lengths", "reach", "warns"),
    [([150], 192, False), ([300], 256, True), ([9, 99, 99], 64, True)],
)
def test_only_episodes_that_the_windows_do_not_span_get_the_warning(lengths, reach, warns, caplog):
    agent = recurl.DRQN(lambda: Waiting(lengths), learning_starts=10**9)
    *_, metrics = agent.updates(3000)
    assert metrics["sequence_length"] == reach
    assert (f"back through only {reach}." in caplog.text) == warns == ("late" in caplog.text)


def test_windows_stay_long_in_a_replay_that_seldom_holds_a_whole_episode():
    agent = recurl.DRQN(lambda: Waiting([200]), buffer_size=2400, learning_starts=10**9).learn(1700)
    assert {metrics["sequence_length"] for metrics in agent.updates(4000)} == {256}


@q_learners
def test_the_length_follows_from_the_replay_alone(algorithm):
    alone, restored = (filled(algorithm, lambda: Waiting([150]), 200, seed=0) for _ in "12")
    saved, restored.replay = restored.replay.state_dict(), restored.make_replay()
    restored.replay.load_state_dict(saved)
    before = weights(alone)
    assert same(weights(alone.learn(1)), weights(restored.learn(1)))
    assert alone.grown_length == 192
    assert not same(before, weights(alone))
