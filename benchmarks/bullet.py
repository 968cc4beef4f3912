"""PPO, with one setting, on PyBullet's Hopper with positions (P) or velocities (V) only.

python -m benchmarks.bullet [P] [V]          needs: pip install pybullet_envs_gymnasium

The entries that each task shows are those of Ni et al. 2022. Results are kept in
results/bullet.jsonl. A run takes about 16 minutes.
"""

import argparse
import functools

import gymnasium as gym
import numpy as np
import torch

import recurl
from benchmarks import stored

STEPS, EPISODES = 1_500_000, 20
ENTRIES = {"P": [0, 1, 2, 6, 7, 8, 10, 12, 14], "V": [3, 4, 5, 9, 11, 13]}
SETTINGS = dict(
    preset="memory",
    core="gru",
    hidden_size=128,
    num_envs=16,
    rollout_length=128,
    bptt_length=32,
    epochs=5,
    minibatches=8,
    learning_rate=6e-4,
    target_kl=0.03,
    gae_lambda=0.9,
    entropy_coef=0.02,  # with less, the policy narrows and its updates grow unstable
    initial_std=0.6,
)


def hopper(entries):
    env = gym.make("pybullet_envs_gymnasium:HopperBulletEnv-v0", disable_env_checker=True)
    space = gym.spaces.Box(-np.inf, np.inf, (len(entries),))
    return gym.wrappers.TransformObservation(env, lambda x: x[entries], space)


def train(task, seed):
    settings = stored.ANNEALED | dict(monte_carlo_weight=0) | SETTINGS
    agent = recurl.PPO(functools.partial(hopper, ENTRIES[task]), seed=seed, **settings).learn(STEPS)
    play = functools.partial(recurl.evaluate, agent, episodes=EPISODES, seed=seed)
    scores = {"greedy": round(play().mean), "sampled": round(play(deterministic=False).mean)}
    agent.close()
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(ENTRIES))
    stored.add_flags(parser)
    args, results = parser.parse_args(), stored.Stored("bullet")
    torch.set_num_threads(1)
    print("| Task | Greedy, by seed | Sampled |")
    for task in args.tasks:
        plan = f"Hopper {task}, {STEPS}, {SETTINGS}"
        results.complete(plan, args, functools.partial(train, task))
        runs = results.of(plan).values()
        cells = (", ".join(f"{run[key]:,}" for run in runs) for key in ("greedy", "sampled"))
        print(f"| Hopper {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
