import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (9, 10, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(4, start=2), spaces.MultiBinary(3)]),
    precise=spaces.Box(1e6, 1e6 + 1, (2,), np.float64),
    small=spaces.Box(-9, 9, (), np.int8),
    half=spaces.Box(0, 1, (2,), np.float16),
    flags=spaces.Box(0, 1, (2,), np.bool_),
    codes=spaces.MultiDiscrete([[2, 3], [4, 2]]),
)
BOX = spaces.Box(np.float32([[0, -5]]), np.float32([[1, 20]]))


class Sampled(gym.Env):
    def __init__(self, observations=None, actions=None, masks=False):
        self.observation_space = observations or spaces.Box(3, 50, (3,))
        self.action_space, self.masks = actions or spaces.Discrete(3, start=-1), masks
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[::4]

    def step(self, action):
        rng = self.np_random
        info = {"action_mask": rng.permutation([0, 1, 1])} if self.masks else {}
        return self.observation_space.sample(), rng.normal(), rng.random() < 0.1, False, info


def shaken(agent):
    """Trained a little, for the normalisers; then shaken, so that memory decides the actions."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in agent.learn(60).parameters():
            weight += 0.3 * torch.randn_like(weight)
    return agent
