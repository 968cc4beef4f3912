"""Where a PPO update's time goes, in milliseconds and shares of the whole.

python benchmarks/ppo_profile.py [--threads 2]
"""

import argparse
import time
from collections import Counter

import torch
from workloads import WIDE, WORKLOADS, masked_cartpole, recurl_agent

import recurl
from recurl.envs.vector.serial import SerialEnvs
from recurl.ops.cpu import collecting, network, optim

UPDATES = 20
PARTS = {
    "envs in Python": [(SerialEnvs, "step")],
    "the rollout's kernel": [(collecting.Collecting, "advance")],
    "forward, loss and backward": [(network.LossPass, "run")],
    "Adam": [(optim.Steps, "take")],
    "the rest": [(recurl.PPO, "learn")],
}
CASES = [
    *(
        (f"{name}, built-in", shape, "recurl/CartPoleNoVel-v0")
        for name, shape in (WORKLOADS | WIDE).items()
    ),
    *((f"{name}, Gymnasium's", shape, masked_cartpole) for name, shape in WORKLOADS.items()),
]


def charge(seconds, running, part, function):
    """`function`, with its time booked to `part` and taken off the part that called it."""

    def timed(*args):
        running.append(part)
        start = time.perf_counter()
        result = function(*args)
        spent = time.perf_counter() - start
        seconds[running.pop()] += spent
        if running:
            seconds[running[-1]] -= spent
        return result

    return timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    seconds, running = Counter(), []
    for part, places in PARTS.items():
        for owner, name in places:
            setattr(owner, name, charge(seconds, running, part, getattr(owner, name)))
    for name, shape, env in CASES:
        agent = recurl_agent(*shape, env).learn(1)
        seconds.clear()
        for _ in range(UPDATES):
            agent.learn(1)
        print(f"{name}: {1000 * seconds.total() / UPDATES:.0f} ms an update")
        for part in PARTS:
            share = seconds[part] / seconds.total()
            print(f"  {part}: {1000 * seconds[part] / UPDATES:.1f} ms, {share:.0%}")


if __name__ == "__main__":
    main()
