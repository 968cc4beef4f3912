"""PPO on mpe2's simple_spread, beside a script in which each agent goes to its nearest landmark.

python benchmarks/teams.py [--seeds 0 1 2] [--steps 2000000]

Steps count each agent's actions. Returns are the team's, over 200 episodes.
"""

import argparse
import statistics

import numpy as np
import torch
from mpe2.simple_spread_v4 import parallel_env

import recurl

EPISODES = 200
SETTINGS = dict(core="none", shared_core=False, gamma=0.9, learning_rate_schedule="linear")
SETTINGS |= dict(exploration_bonus=0, advantage_floor=0)
PUSHES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


def to_nearest(observation, braking):
    """The push towards the nearest landmark, less `braking` times the agent's velocity."""
    velocity, landmarks = observation[:2], observation[4:10].reshape(3, 2)
    way = min(landmarks, key=np.linalg.norm) - braking * velocity
    return int((PUSHES @ way).argmax()) if np.abs(way).max() > 0.03 else 0


def scripted(braking):
    env, returns = parallel_env(), []
    for episode in range(EPISODES):
        observations, _ = env.reset(seed=episode)
        returns.append(0)
        while env.agents:
            actions = {name: to_nearest(observations[name], braking) for name in env.agents}
            observations, rewards, *_ = env.step(actions)
            returns[-1] += sum(rewards.values())
    return statistics.fmean(returns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=2_000_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for braking in 0, 0.3:
        print(f"The script, braking {braking}: {scripted(braking):.1f}", flush=True)
    for seed in args.seeds:
        agent = recurl.PPO(parallel_env, seed=seed, workers=0, **SETTINGS).learn(args.steps)
        print(f"Seed {seed}: {recurl.evaluate(agent, episodes=EPISODES).mean:.1f}", flush=True)


if __name__ == "__main__":
    main()
