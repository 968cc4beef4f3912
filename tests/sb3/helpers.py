"""Small envs and models for the tests on Stable-Baselines3."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

VECTOR = Box(-3, 7, (3,), np.float32)
IMAGE = Box(0, 255, (38, 41, 3), np.uint8)
MIXED = Dict(camera=IMAGE, kind=Discrete(4), position=VECTOR)
CHOICE = Discrete(3)
FORCES = Box(np.float32([-2, 0]), np.float32([1, 5]))


class Noise(gym.Env):
    """Random observations. Episodes end at random, or by a time limit after 9 steps."""

    def __init__(self, observations=VECTOR, actions=CHOICE):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = self.np_random.normal() + float(np.sum(action))
        return self.observe(), reward, self.np_random.random() < 0.15, self.time == 9, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, last=nn.Softplus):
        super().__init__(space, 5)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 5), last())

    def forward(self, observations):
        return self.layers(observations)


def noise(observations=VECTOR, actions=CHOICE, count=3):
    return DummyVecEnv([lambda: Noise(observations, actions)] * count)


def small(algorithm, env=None, policy=None, network=None, **options):
    """A model with 3 envs of 20 steps, whose minibatches begin and end in mid-episode."""
    env = noise() if env is None else env
    kinds = {Dict: "MultiInputLstmPolicy", Box: "MlpLstmPolicy"}
    policy = policy or kinds.get(type(env.observation_space), "MlpLstmPolicy")
    network = dict(lstm_hidden_size=10, net_arch=[6]) | (network or {})
    options = dict(n_steps=20, batch_size=33, n_epochs=2, ent_coef=0.01, seed=0) | options
    return algorithm(policy, env, policy_kwargs=network, device="cpu", **options)
