"""An env whose return is known whatever the agent does, so the best settings are known too."""

import json
import os

import gymnasium as gym
import numpy as np

TINY = dict(hidden_size=8, head_sizes=(), num_envs=2, rollout_length=8, epochs=1, minibatches=1)
BRIEF = dict(steps=64, eval_episodes=2, finalists=1, reruns=1, jobs=1, seed=0)
PAID = f"{__name__}:Paid"


class Paid(gym.Env):
    """Each episode returns `wage`, and some `luck`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, wage=1.0, luck=0.0, shape=(1,)):
        assert isinstance(shape, tuple)
        self.wage, self.luck = wage, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.wage == "<b>raise":
            raise RuntimeError("no <b>wage")
        if self.wage == "crash":
            os._exit(3)
        self.steps += 1
        reward = (self.wage + self.luck * self.np_random.random()) / 8
        return np.zeros(1, np.float32), reward, self.steps == 8, False, {}


def wages(*values):
    return {"env_kwargs": [{"wage": wage} for wage in values]}


def flags(**changes):
    given = TINY | BRIEF | {"head_sizes": 8} | changes
    return [f"--{name}={value}" for name, value in given.items() if value is not None]


def trials_of(study):
    """Without their times."""
    return [row | {"seconds": 0} for row in json.loads((study / "trials.json").read_text())]
