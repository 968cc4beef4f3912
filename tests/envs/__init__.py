"""Small envs whose right answers can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Scripted(gym.Env):
    """Plays the given episodes over and over. An episode lists the observations acted on.

    The final observation is `final`; `ending` is "terminated", "truncated" or "both".
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, *episodes, rewards=None, ending="terminated", final=0.0, actions=None):
        self.episodes, self.rewards, self.ending, self.final = episodes, rewards, ending, final
        self.action_space = actions or spaces.Discrete(2)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = (self.episode + 1) % len(self.episodes), 0
        return np.float32([self.episodes[self.episode][0]]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.rewards[self.episode][self.time] if self.rewards else 1.0
        self.time += 1
        script = self.episodes[self.episode]
        if self.time < len(script):
            return np.float32([script[self.time]]), reward, False, False, {}
        flags = self.ending != "truncated", self.ending != "terminated"
        return np.float32([self.final]), reward, *flags, {}


def noisy_vector(cue, ask, rng):
    """Three cue lamps, a lamp that asks, and two channels of noise."""
    return np.float32([*(np.arange(3) == cue), ask, *rng.normal(size=2)])


class CueRecall(gym.Env):
    """Shows one of three cues, and pays for naming it `delay` steps later. Chance is 1/3.

    `draw(cue or -1, asking, rng)` makes an observation; `read(action)` says which cue is named.
    """

    def __init__(self, delay=6, reward=1.0, space=None, draw=noisy_vector, actions=None, read=int):
        self.observation_space = spaces.Box(-np.inf, np.inf, (6,)) if space is None else space
        self.action_space = actions or spaces.Discrete(3)
        self.delay, self.reward, self.draw, self.read = delay, reward, draw, read

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(3)), 0
        return self.draw(self.cue, self.delay == 0, self.np_random), {}

    def step(self, action):
        self.time += 1
        observation = self.draw(-1, self.time == self.delay, self.np_random)
        if self.time <= self.delay:
            return observation, 0.0, False, False, {}
        right = bool(self.read(action) == self.cue)
        return observation, self.reward * right, True, False, {"is_success": right}
