"""What SAC's defaults learn from few steps, and what a step costs beside Stable-Baselines3's SAC.

python -m benchmarks.sac [TASK ...] [--setup NAME] [--seeds 0 1 2 3 4]
python -m benchmarks.sac --time

A score is the final agent's greedy return on fresh episodes. Results are kept in results/sac.jsonl.
MuJoCo's tasks need gymnasium[mujoco], and PyBullet's pybullet_envs_gymnasium.
"""

import argparse
import functools
import statistics
import time

import gymnasium as gym
import numpy as np
import torch

import recurl
from benchmarks import stored
from benchmarks.probe_tasks import built_in
from examples.tank import Tank
from tests.envs import CueRecall

CHEETAH = "pybullet_envs_gymnasium:HalfCheetahBulletEnv-v0"


def showing(env_id, entries):
    def make():
        space = gym.spaces.Box(-np.inf, np.inf, (len(entries),), float)
        env = gym.make(env_id, disable_env_checker=True)
        return gym.wrappers.TransformObservation(env, lambda x: x[list(entries)], space)

    return make


def cue(delay):
    """Name one of three cues, `delay` noisy steps later. The return is the share that is right."""
    actions = gym.spaces.Box(-1, 1, (1,))
    return functools.partial(CueRecall, delay, actions=actions, read=lambda a: round(a[0]) + 1)


TASKS = {  # the env, the steps to learn from, and the episodes to score on
    "pendulum": (built_in("PendulumNoVel"), 30_000, 100),
    "tank": (Tank, 30_000, 200),
    "cue-6": (cue(6), 10_000, 500),
    "cue-20": (cue(20), 30_000, 500),
    "cheetah": ("HalfCheetah-v5", 100_000, 10),
    "cheetah-positions": (showing("HalfCheetah-v5", range(8)), 100_000, 10),
    "walker": ("Walker2d-v5", 100_000, 10),
    "hopper-positions": (showing("Hopper-v5", range(5)), 300_000, 10),
    # As in Ni et al. 2022: the body's eight entries, and then each joint's angle and speed.
    "bullet-positions": (
        showing(CHEETAH, [0, 1, 2, 6, 7, *range(8, 20, 2), *range(20, 26)]),
        500_000,
        10,
    ),
    "bullet-velocities": (showing(CHEETAH, [3, 4, 5, *range(9, 20, 2)]), 500_000, 10),
}
SETUPS = {
    "defaults": {},
    "uniform": dict(recency=0),
    "gru": dict(core="gru"),
    "without-gain": dict(action_gain=1),
    "without-change": dict(observation_change=False),
    "without-skip": dict(skip_connection=False),
    "without-norm": dict(critic_layer_norm=False),
    "separate-cores": dict(shared_core=False),
    "long-windows": dict(long_interval=1),
    "short-burn-in": dict(short_length=4, burn_in=2),
    "without-entropy": dict(backup_entropy=False),
    "whole-entropy": dict(center_entropy=False),
    "lower-twin": dict(pessimism=1),
    "twins-mean": dict(pessimism=0),
    "fixed-horizon": dict(horizon_growth=False),
    "without-average": dict(averaging_steps=0),
    "one-step": dict(n_step=1),
    "uncorrected": dict(trace_lambda=None, n_step=5),
}


def train(task, setup, seed):
    env, steps, episodes = TASKS[task]
    agent, curve = recurl.SAC(env, seed=seed, **SETUPS[setup]), []
    for part in range(1, 5):
        agent.learn(steps * part // 4 - agent.steps)
        count = episodes if part == 4 else episodes // 5
        curve.append(round(recurl.evaluate(agent, episodes=count, seed=seed).mean, 2))
    return {"score": curve[-1], "curve": curve}


def compare_time(steps=1_000):
    """Both on their defaults, on HalfCheetah, once they have begun to learn."""
    import stable_baselines3

    theirs = stable_baselines3.SAC("MlpPolicy", "HalfCheetah-v5", seed=0).learn(200)
    ours = recurl.SAC("HalfCheetah-v5", seed=0).learn(1_500)
    sides = {
        "recurl": (ours.learn, lambda: ours.steps),
        "Stable-Baselines3": (
            functools.partial(theirs.learn, reset_num_timesteps=False),
            lambda: theirs.num_timesteps,
        ),
    }
    for name, (learn, count) in sides.items():
        before, started = count(), time.process_time()
        learn(steps)
        seconds = (time.process_time() - started) / (count() - before) * 100_000
        print(f"{name}: {seconds:.0f} CPU seconds for 100,000 steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=" ".join(TASKS))
    parser.add_argument("--setup", choices=SETUPS, default="defaults")
    parser.add_argument("--time", action="store_true", help="only compare the cost of a step")
    stored.add_flags(parser, seeds=range(5))
    args, results = parser.parse_args(), stored.Stored("sac")
    torch.set_num_threads(1)
    if args.time:
        return compare_time()
    print("| Task | Steps | Seeds | Score by seed | Median |")
    for task in args.tasks:
        plan = f"{task}, {args.setup}"
        results.complete(plan, args, functools.partial(train, task, args.setup))
        if runs := results.of(plan):
            scores = [run["score"] for run in runs.values()]
            cells = [", ".join(f"{x:g}" for x in part) for part in (runs, scores)]
            median = statistics.median(scores)
            print(f"| {task} | {TASKS[task][1]:,} | {' | '.join(cells)} | {median:g} |", flush=True)


if __name__ == "__main__":
    main()
