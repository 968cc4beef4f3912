"""Envs that tell an episode's end in another library's way are read rightly, or refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

import recurl
from tests.envs import Scripted
from tests.probes import MODES, collect, vector


class Batch(VectorEnv):
    """Resets within the step. Episodes see 0, 1 and 2, pay 10, 1 and 1, and time out at 3."""

    num_envs, single_observation_space, single_action_space = 2, Box(0, 3, (1,)), Discrete(2)

    def __init__(self, key, kind=np.asarray, mode=None):
        self.key, self.kind, self.metadata = key, kind, {"autoreset_mode": mode}
        if kind is not np.asarray:
            self.device = "cpu"

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros((2, 1), np.float32)
        return self.kind(self.time), {}

    def step(self, actions):
        reward, after = np.where(self.time[:, 0] == 0, 10.0, 1.0), self.time + 1
        ended, self.time = after[:, 0] == 3, after % 3
        info = {self.key: self.kind(after)} if self.key and ended.any() else {}
        return *map(self.kind, (self.time, reward, ended & False, ended)), info


def agent_on(env, algorithm=recurl.A2C, **settings):
    return algorithm(env, seed=0, core="gru", hidden_size=4, rollout_length=6, **settings)


KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["arrays", "tensors"])


@KINDS
@pytest.mark.parametrize("algorithm", [recurl.A2C, recurl.REINFORCE])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_a_final_observation_shows_an_undeclared_reset_within_the_step(key, algorithm, kind):
    agent = agent_on(Batch(key, kind), algorithm)
    rollout = collect(agent)
    assert rollout.inputs["obs"][:8, 0, 0].tolist() == [0, 1, 2, 3] * 2
    assert rollout.reward[:8, 0].tolist() == [10, 1, 1, 0] * 2
    assert {episode[1:3] for episode in agent.collector.take_episodes()} == {(12, 3)}
    assert recurl.evaluate(agent, Batch(key, kind), 6).returns == [12] * 6


@KINDS
@pytest.mark.parametrize(("key", "mode"), [(None, None), ("final_obs", AutoresetMode.NEXT_STEP)])
def test_one_that_cannot_be_read_is_refused_before_any_update(key, mode, kind):
    agent = agent_on(Batch(key, kind, mode))
    with pytest.raises(recurl.RecurlError, match="SAME_STEP"):
        agent.learn(1)
    assert agent.steps == 0


class Foreign(gym.Wrapper):
    """Resets by itself after two steps, and says in its info that this was a time limit."""

    def __init__(self, key, terminated):
        super().__init__(Scripted([1, 2], final=7))
        self.key, self.terminated = key, terminated

    def step(self, action):
        observation, reward, ended, _, _ = self.env.step(action)
        if not ended:
            return observation, reward, False, False, {self.key: False}
        info = {self.key: True, "terminal_observation": observation}
        return self.env.reset()[0], reward, self.terminated, False, info


@pytest.mark.parametrize(
    ("key", "terminated", "mode"),
    [
        ("TimeLimit.truncated", False, None),
        *((key, True, None) for key in ("TimeLimit.truncated", "time_outs", "truncation")),
        *(("TimeLimit.truncated", True, mode) for mode in MODES),
    ],
)
def test_a_time_limit_in_the_info_is_bootstrapped_from_its_final_observation(key, terminated, mode):
    env = Foreign(key, terminated)
    rollout = collect(agent_on(vector(mode, lambda: env) if mode else env))
    assert rollout.inputs["obs"][:6, 0, 0].tolist() == [1, 2, 7] * 2
    assert rollout.truncated[:6, 0].tolist() == [0, 1, 0] * 2
    assert not rollout.terminated.any()
