"""PPO's steps a second with worker processes and without, on an env that computes for a while.

python benchmarks/workers.py [--milliseconds 0.3] [--workers 2]

The env computes for that much CPU time; and then does a fixed amount of arithmetic that took as
long at the start. The two differ where a core slows down when its neighbour is busy.
"""

import argparse
import statistics
import time
from functools import partial

import gymnasium as gym

import recurl


def compute(rounds):
    total = 0
    for number in range(rounds):
        total += number * number
    return total


def compute_for(milliseconds):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        compute(50)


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


def speed(agent, steps):
    before, start = agent.steps, time.perf_counter()
    agent.learn(steps)
    return (agent.steps - before) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--milliseconds", type=float, default=0.3, help="of each env step")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4000, help="of each timing")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    works = {
        "fixed CPU time": partial(compute_for, args.milliseconds),
        "fixed arithmetic": partial(compute, rounds_for(args.milliseconds)),
    }
    for name, work in works.items():
        agents = [
            recurl.PPO(partial(Slow, work), core="gru", workers=n, seed=0)
            for n in (0, args.workers)
        ]
        for agent in agents:
            agent.learn(2000)  # compiles, or loads, the kernels
        timings = [[speed(agent, args.steps) for agent in agents] for _ in range(args.repeats)]
        alone, shared = map(statistics.median, zip(*timings, strict=True))
        ratios = sorted(pair[1] / pair[0] for pair in timings)
        print(
            f"{name}: {alone:,.0f} steps/s with no workers, {shared:,.0f} with {args.workers}; "
            f"{statistics.median(ratios):.2f} times, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )
        for agent in agents:
            agent.close()


if __name__ == "__main__":
    main()
