"""PPO's steps a second with worker processes and without, on an env that computes for a while.

python benchmarks/workers.py [--milliseconds 0.3] [--workers 2]
"""

import argparse
import statistics
import time

import gymnasium as gym

import recurl


def compute(rounds):
    total = 0
    for number in range(rounds):
        total += number * number
    return total


class Slow(gym.Wrapper):
    """CartPole and a fixed amount of arithmetic, which takes longer if a core is shared."""

    def __init__(self, rounds):
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self.rounds = rounds

    def step(self, action):
        compute(self.rounds)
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
    parser.add_argument("--steps", type=int, default=5000, help="of each timing")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    kwargs = {"rounds": rounds_for(args.milliseconds)}
    agents = [recurl.PPO(Slow, env_kwargs=kwargs, workers=n, seed=0) for n in (0, args.workers)]
    for agent in agents:
        agent.learn(2000)  # compiles, or loads, the kernels
    timings = [[speed(agent, args.steps) for agent in agents] for _ in range(args.repeats)]
    for agent, speeds in zip(agents, zip(*timings, strict=True), strict=True):
        print(f"workers={agent.settings.workers}: {statistics.median(speeds):,.0f} steps/s")
        agent.close()
    ratios = sorted(shared / alone for alone, shared in timings)
    print(f"{statistics.median(ratios):.2f} times, from {ratios[0]:.2f} to {ratios[-1]:.2f}")


if __name__ == "__main__":
    main()
