"""Seconds of several jobs, beside the same jobs at another commit. The two take turns.

    python benchmarks/beside_release.py [--commit 0bc6e82] [--threads 1] [JOB ...]

It needs the repository's history, or `--source`: a folder that holds the other `recurl`.
"""

import argparse
import functools
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from hard_cases import IMAGE_SETTINGS, Frames
from torch import nn
from workloads import WORKLOADS, masked_cartpole, recurl_agent, vector_env

import recurl

ROOT, TURN_SECONDS = Path(__file__).parents[1], 0.3
SAC_SETTINGS = dict(num_envs=8, rollout_length=16, batch_size=16, bptt_length=32, train_every=16)


class Robot(gym.Env):
    """HalfCheetah's spaces, and no physics."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.standard_normal(17), {}

    def step(self, action):
        return self.np_random.standard_normal(17), 1.0, self.np_random.random() < 0.005, False, {}


def update(agent):
    return functools.partial(agent.learn(512).learn, 1)


def one_step(width, by_actor):
    agent = recurl_agent(1, 8, width)
    return functools.partial(agent.actor() if by_actor else agent.predict, np.zeros(4, np.float32))


A = WORKLOADS["A"]
JOBS = {
    "sac": lambda: update(recurl.SAC(Robot, **SAC_SETTINGS)),
    "drqn": lambda: update(recurl.DRQN(masked_cartpole)),
    "r2d2": lambda: update(recurl.R2D2(masked_cartpole)),
    "reinforce": lambda: update(recurl.REINFORCE(masked_cartpole, learning_rate=0, seed=0)),
    "images": lambda: update(recurl.PPO(Frames, **IMAGE_SETTINGS)),
    "own-encoder": lambda: update(recurl_agent(*A, encoder=nn.Linear(4, A.width))),
    "same-step-autoreset": lambda: update(recurl_agent(*A, env=vector_env(A.envs))),
    "mingru": lambda: update(recurl.PPO(masked_cartpole, core="mingru")),
    "lru": lambda: update(recurl.PPO(masked_cartpole, core="lru")),
    "transformer": lambda: update(recurl.PPO(masked_cartpole, core="transformer")),
    "evaluate": lambda: functools.partial(recurl.evaluate, recurl.PPO("Pendulum-v1"), episodes=16),
    "predict": lambda: one_step(64, by_actor=False),
    "actor": lambda: one_step(64, by_actor=True),
    "wide-actor": lambda: one_step(512, by_actor=True),
}


def serve(threads):
    """Answers each job's name with its seconds a call, over one turn."""
    torch.set_num_threads(threads)
    made = functools.cache(lambda name: JOBS[name]())
    for line in sys.stdin:
        job, start, calls = made(line.strip()), time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < TURN_SECONDS:
            job()
            calls += 1
        print(seconds / calls, flush=True)


def compare(sources, args):
    command = [sys.executable, __file__, "--serve", f"--threads={args.threads}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, **pipes)
        for source in sources
    ]

    def turn(side, name):
        print(name, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    for name in args.jobs or JOBS:
        turns = [[turn(side, name) for side in sides] for _ in range(1 + args.rounds)][1:]
        now, then = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
        ratio = statistics.median(then / now for now, then in turns)
        print(f"{name}: {now:.2f} ms, against {then:.2f} ms; {ratio:.2f}x", flush=True)
    for side in sides:
        side.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--commit", default="0bc6e82")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        if not args.source:
            archive = subprocess.check_output(["git", "archive", args.commit, "src"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        compare([ROOT / "src", args.source or Path(folder, "src")], args)


if __name__ == "__main__":
    main()
