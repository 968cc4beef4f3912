"""PPO's steps per second beside sb3-contrib, a plain step loop and, if it is installed, TorchRL.

python benchmarks/ppo_speed.py [--rounds 9]
"""

import argparse
import importlib.util
import os
import statistics
import time
from collections import defaultdict

import torch
from sb3_peer import workload
from step_loop_peer import StepLoopPPO
from torch import nn
from workloads import WORKLOADS, recurl_agent

THREADS = sorted({1, min(2, os.cpu_count()), os.cpu_count()})
TURN_SECONDS = 0.5


def ours(shape, **settings):
    agent = recurl_agent(*shape, **settings)
    return lambda: -agent.steps + agent.learn(1).steps


def sb3_contrib(shape):
    model = workload(*shape)
    return lambda: -model.num_timesteps + model.learn(1, reset_num_timesteps=False).num_timesteps


def rivals(shape):
    """For each, a function that makes one update and returns its number of steps."""
    encoder = nn.Sequential(nn.Linear(4, shape.width), nn.ReLU())
    updates = {
        "sb3-contrib": sb3_contrib(shape),
        "recurl": ours(shape),
        "recurl, own encoder": ours(shape, encoder=encoder),
        "step loop": StepLoopPPO(*shape).update,
    }
    if importlib.util.find_spec("torchrl"):
        from torchrl_peer import TorchRLPPO

        updates["TorchRL"] = TorchRLPPO(*shape).update
    return updates


def take_turn(update):
    """Steps a second, over whole updates."""
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        steps += update()
    return steps / seconds


def steps_per_second(shape, rounds):
    """Each rival's median at each thread count. They take turns, so drift touches all alike."""
    players, rates = {}, defaultdict(list)
    for threads in THREADS:
        torch.set_num_threads(threads)
        for name, update in rivals(shape).items():
            players[name, threads] = update
            update()
    for _ in range(rounds):
        for (name, threads), update in players.items():
            torch.set_num_threads(threads)
            rates[name, threads].append(take_turn(update))
    return {name: {n: statistics.median(rates[name, n]) for n in THREADS} for name, _ in players}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    for name, shape in WORKLOADS.items():
        rates = steps_per_second(shape, rounds)
        peer = max(rates["sb3-contrib"].values())
        for rival, by_threads in rates.items():
            figures = ", ".join(f"{rate:,.0f} on {n} thread(s)" for n, rate in by_threads.items())
            print(f"{name} {rival}: {figures}; best {max(by_threads.values()) / peer:.2f}x")


if __name__ == "__main__":
    main()
