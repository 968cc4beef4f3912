"""One side of a comparison, in a process of its own; it runs on earlier commits of recurl too.

Its argument says what to train, as JSON. Each line on its input asks for so many seconds of
training, and it answers with the steps a second, as `jax_peer.py` does.
"""

import functools
import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from slow_env import Slow, compute
from workloads import recurl_agent

import recurl

CARTPOLE = "recurl/CartPoleNoVel-v0"


class Pictures(gym.Env):
    """Eight pictures of noise in turn, at almost no cost."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.pictures = np.random.default_rng(0).integers(256, size=(8, *shape), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.pictures[0], {}

    def step(self, action):
        self.age += 1
        return self.pictures[self.age % 8], float(action), self.age == 200, False, {}


def make_agent(shape=None, image=None, env_rounds=None, **settings):
    """Without a `shape`, PPO's defaults: the env is a function, so it brings no settings."""
    env = functools.partial(gym.make, CARTPOLE)
    if image:
        env = functools.partial(Pictures, tuple(image))
        settings |= {"cnn": True, "space_rules": 2}  # the same CNN on every commit
    elif env_rounds:
        env = functools.partial(Slow, functools.partial(compute, env_rounds))
    settings = {"workers": 0} | settings
    return recurl_agent(*shape, env, **settings) if shape else recurl.PPO(env, seed=0, **settings)


def main():
    torch.set_num_threads(int(sys.argv[2]))
    agent = make_agent(**json.loads(sys.argv[1]))
    updates = agent.updates(10**12)
    for line in sys.stdin:
        start, before = time.perf_counter(), agent.steps
        while (seconds := time.perf_counter() - start) < float(line):
            next(updates)
        print((agent.steps - before) / seconds, flush=True)


if __name__ == "__main__":
    main()
