"""REINFORCE on Pong from pixels: the mean score of the last 100 episodes, as training goes.

python benchmarks/pong.py [--episodes 4000]
python benchmarks/pong.py --pictures     draws that curve, and that agent's play, for the docs

It writes the curve to results/pong.csv as it goes, and the agent to runs/pong.
"""

import argparse
import statistics
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from long_memory_curves import text
from PIL import Image

import recurl

CURVE = Path(__file__).parent / "results" / "pong.csv"
DOCS = Path(__file__).parents[1] / "docs"


def draw_curve():
    episodes, _, scores = np.loadtxt(CURVE, delimiter=",", skiprows=1, unpack=True)
    points = zip(40 + 380 * episodes / episodes[-1], 40 - 7 * scores, strict=True)
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    (DOCS / "pong-curve.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="440" height="210" font-size="12" '
        'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
        '<rect x="40" y="40" width="380" height="147" fill="none" stroke="#ccc"/>'
        f'<polyline points="{line}" fill="none" stroke="#0072b2"/>'
        + text(40, 24, "Mean score of the last 100 episodes", "start")
        + text(36, 44, "0")
        + text(36, 190, "-21")
        + text(420, 202, f"{episodes[-1]:.0f} episodes")
        + "</svg>\n"
    )


def draw_play(steps=400):
    """The start of one greedy game; the agent has the right paddle."""
    env, actor = (
        gym.make("recurl/Pong-v0", render_mode="rgb_array"),
        recurl.load("runs/pong").actor(),
    )
    (observation, _), frames = env.reset(seed=0), []
    for _ in range(steps):
        observation, *_ = env.step(actor(observation))
        frames.append(Image.fromarray(env.render()))
    frames[0].save(DOCS / "pong.gif", save_all=True, append_images=frames[1:], duration=60, loop=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--pictures", action="store_true")
    args = parser.parse_args()
    if args.pictures:
        draw_curve(), draw_play()
        return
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
            done = seen >= args.episodes or (mean > 0 and len(scores) == 100)
            if done or seen % 25 < new:
                print(f"{seen},{agent.steps},{mean:.2f}", file=file)
                agent.save("runs/pong")
            if done:
                break
    print(f"Mean score {mean:.2f} after {seen} episodes")


if __name__ == "__main__":
    main()
