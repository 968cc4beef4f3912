"""An env that computes for a chosen time in each step."""

import statistics
import time

import gymnasium as gym


def compute(rounds):
    total = 0
    for number in range(rounds):
        total += number * number
    return total


class Slow(gym.Wrapper):
    """CartPole, with a call of `work` in each step."""

    def __init__(self, work):
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self.work = work

    def step(self, action):
        self.work()
        return self.env.step(action)


def rounds_for(milliseconds):
    times = []
    for _ in range(50):
        start = time.perf_counter()
        compute(20_000)
        times.append(time.perf_counter() - start)
    return round(20_000 * milliseconds / 1000 / statistics.median(times))
