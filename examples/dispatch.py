"""A courier chooses among the open orders. docs/lists.md trains an agent on it."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST = 16
HANDLING, SHIFT = 0.2, 20.0  # in the time that it takes to cross the town


class Dispatch(gym.Env):
    """An order is (east, north, pay), seen from the courier, and takes its distance in time.

    After each delivery, other couriers have taken a third of the orders, and new ones come in until
    there are between 1 and `level`. The return is the pay of one shift.
    """

    observation_space = spaces.Dict(
        orders=spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True),
        courier=spaces.Box(0, 1, (3,)),  # where it is, and how much of the shift is over
    )
    action_space = spaces.Discrete(MOST)

    def __init__(self, level=8):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time, self.orders = [0.5, 0.5], 0.0, []
        return self._look(), {}

    def step(self, action):
        *goal, pay = self.orders.pop(action)
        self.at, self.time = goal, self.time + HANDLING + math.dist(goal, self.at)
        self.orders = [order for order in self.orders if self.np_random.random() > 1 / 3]
        return self._look(), pay * (self.time <= SHIFT), self.time > SHIFT, False, {}

    def _look(self):
        new = max(0, self.np_random.integers(1, self.level + 1) - len(self.orders))
        self.orders += self.np_random.random((new, 3)).tolist()
        orders = [(x - self.at[0], y - self.at[1], pay) for x, y, pay in self.orders]
        courier = [*self.at, min(1, self.time / SHIFT)]
        return {"orders": np.float32(orders), "courier": np.float32(courier)}
