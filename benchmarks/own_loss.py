"""What extending PPO costs: steps a second as a share of PPO's own, in turns, in one run.

python benchmarks/own_loss.py [--rounds 5] [--threads 1]
"""

import argparse
import runpy
import statistics
import time

import gymnasium as gym
import torch
from torch import nn
from workloads import WIDE, WORKLOADS, recurl_agent

import recurl.algorithms

ENV, TURN_SECONDS = "recurl/CartPoleNoVel-v0", 0.4


class PredictsReward(recurl.PPO):
    """As in docs/own-algorithm.md."""

    def build(self):
        super().build()
        self.reward_head = nn.Linear(self.network.memory_size, 1)
        self.optimizer.add_param_group({"params": self.reward_head.parameters()})

    def losses(self, batch):
        losses = super().losses(batch)
        error = self.reward_head(losses.unroll.memory).squeeze(-1) - batch.reward
        return losses | {"reward": error.square()}


def speed(agent):
    start, before = time.perf_counter(), agent.steps
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        agent.learn(1)
    return (agent.steps - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    copy = runpy.run_path(f"{recurl.algorithms.__path__[0]}/ppo.py")["PPO"]
    classes = recurl.PPO, copy, PredictsReward
    # As a function, so that the task brings no settings of its own.
    cases = {"defaults": [cls(lambda: gym.make(ENV), seed=0) for cls in classes]}
    for name, shape in (WORKLOADS | WIDE).items():
        cases[name] = [recurl_agent(*shape, ENV, cls) for cls in classes]
    for name, agents in cases.items():
        _, *turns = ([speed(agent) for agent in agents] for _ in range(1 + args.rounds))
        own = statistics.median(turn[0] for turn in turns)
        copied, added = (statistics.median(turn[i] / turn[0] for turn in turns) for i in (1, 2))
        print(f"{name}: PPO {own:,.0f} steps/s; a copy {copied:.0%}; PredictsReward {added:.0%}")


if __name__ == "__main__":
    main()
