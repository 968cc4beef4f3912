"""What `recurl.tune` gains, and how well it uses cores and Ray.

python benchmarks/tuning.py gain [TASK...]   the share of the gap to the best known score it closes
python benchmarks/tuning.py jobs             trials a minute, two at a time against one
python benchmarks/tuning.py ray              seconds of a study on a cluster against local processes
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import torch

import recurl

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.cluster import VARIABLES, Cluster

SEEDS = (0, 1, 2)  # no study trains on these
# The env, the steps of a trial, and the best known score. A function gets no preset.
TASKS = {
    "pendulum": (functools.partial(gym.make, "recurl/PendulumNoVel-v0"), 50_000, -183),
    "tmaze": (functools.partial(gym.make, "recurl/TMaze-v0", length=20), 50_000, 1),
    "mailing": (functools.partial(gym.make, "recurl/Mailing-v0", causes=4), 50_000, 29.7),
    "cartpole": (functools.partial(gym.make, "recurl/CartPoleNoVel-v0"), 40_000, 500),
}
TIMED = "recurl/CartPoleNoVel-v0"


def scores(env, steps, settings, seeds=SEEDS):
    agents = (recurl.PPO(env, seed=seed, **settings).learn(steps) for seed in seeds)
    return [recurl.evaluate(agent, episodes=100, seed=1).mean for agent in agents]


def gain(args):
    for name in args.tasks or TASKS:
        env, steps, best = TASKS[name]
        with tempfile.TemporaryDirectory() as out:
            tuned = recurl.tune(env, out, steps=steps, seed=args.seed, jobs=1, verbose=False)
        before, after = (scores(env, steps, settings) for settings in ({}, tuned.settings))
        closed = (sum(after) - sum(before)) / (best * len(SEEDS) - sum(before))
        pruned = sum(trial.state == "pruned" for trial in tuned.trials)
        print(f"# {name}, {pruned} trials pruned\n{tuned}")
        for label, each in ("Defaults", before), ("Tuned", after):
            print(f"{label} on seeds {SEEDS}:", ", ".join(f"{score:.4g}" for score in each))
        print(f"Gap closed: {closed:.0%}", flush=True)


def steps_for(seconds):
    recurl.evaluate(agent := recurl.PPO(TIMED, seed=0).learn(5_000))  # compiles, or loads, kernels
    start = time.perf_counter()
    agent.learn(50_000)
    return round(50_000 * seconds / (time.perf_counter() - start))


def study_seconds(steps, trials, **keywords):
    """Of a whole study, its start included: `trials` trials and two reruns, all as costly."""
    alike = dict(space={"gamma": [0.97, 0.98]}, prune=False, finalists=1, reruns=1, seed=0)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        recurl.tune(TIMED, out, steps=steps, trials=trials, verbose=False, **alike, **keywords)
        return time.perf_counter() - start


def compare(args, seconds, sides):
    """Times the two `sides` in turns, and prints the second's time over the first's."""
    steps, ratios = steps_for(args.seconds or seconds), []
    for _ in range(args.repeats):
        times = {label: study_seconds(steps, args.trials, **side) for label, side in sides.items()}
        print(*(f"{label}: {each:.1f} s" for label, each in times.items()), sep="; ", flush=True)
        first, second = times.values()
        ratios.append(second / first)
    print(f"{args.trials} trials and 2 reruns of {steps:,} steps:", end=" ")
    print(f"{statistics.median(ratios):.2f} times, from {min(ratios):.2f} to {max(ratios):.2f}")


def jobs(args):
    compare(args, 3, {"two at a time": {"jobs": 2}, "one at a time": {"jobs": 1}})


def ray(args):
    """Each study joins the cluster anew, and its workers import PyTorch."""
    os.environ.update(VARIABLES)
    with Cluster(1, 1) as cluster:
        compare(args, 20, {"processes": {"jobs": 2}, "Ray": {"ray": cluster.address}})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gain, jobs, ray)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("tasks", nargs="*", help=f"of gain: {', '.join(TASKS)}")
    parser.add_argument("--seed", type=int, default=0, help="of gain's studies")
    parser.add_argument("--seconds", type=float, help="of a timed trial [jobs 3, ray 20]")
    parser.add_argument("--trials", type=int, default=10, help="of a timed study")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts[arguments.part](arguments)
