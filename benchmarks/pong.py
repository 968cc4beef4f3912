"""REINFORCE on Pong from pixels: the mean score of the last 100 episodes, as training goes.

python benchmarks/pong.py [--episodes 4000]

It writes the curve to results/pong.csv as it goes, and the agent to runs/pong.
"""

import argparse
import statistics
from collections import deque
from pathlib import Path

import torch

import recurl

CURVE = Path(__file__).parent / "results" / "pong.csv"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4000)
    limit = parser.parse_args().episodes
    torch.set_num_threads(1)
    agent = recurl.REINFORCE("recurl/Pong-v0", seed=0)
    scores, seen = deque(maxlen=100), 0
    CURVE.parent.mkdir(exist_ok=True)
    with CURVE.open("w", buffering=1) as file:
        print("episodes,steps,mean_of_last_100", file=file)
        for metrics in agent.updates(10**9):
            new, seen = metrics["episodes"] - seen, metrics["episodes"]
            scores.extend(episode.reward for episode in list(agent.tracker.recent)[-new:])
            mean = statistics.fmean(scores)
            done = seen >= limit or (mean > 0 and len(scores) == 100)
            if done or seen % 25 < new:
                print(f"{seen},{agent.steps},{mean:.2f}", file=file)
                agent.save("runs/pong")
            if done:
                break
    print(f"Mean score {mean:.2f} after {seen} episodes")


if __name__ == "__main__":
    main()
