"""REINFORCE on Pong from pixels: the mean score of the last 100 episodes, as training goes.

python -m benchmarks.pong [--seeds 7]
python -m benchmarks.pong --report --pictures     draws the curves, and the last agent's play

A run stops once that mean is above 0. Results are kept in results/pong.jsonl, and the agent in
runs/pong.
"""

import argparse
import statistics
from collections import deque
from pathlib import Path

import gymnasium as gym
import torch
from PIL import Image

import recurl
from benchmarks import stored
from benchmarks.long_memory_curves import text

DOCS = Path(__file__).parents[1] / "docs"
STEPS, INTERVAL = 3_000_000, 50_000


def train(seed):
    agent = recurl.REINFORCE("recurl/Pong-v0", seed=seed)
    scores, seen, curve = deque(maxlen=100), 0, []
    for metrics in agent.updates(STEPS):
        new, seen = metrics["episodes"] - seen, metrics["episodes"]
        scores.extend(episode.reward for episode in list(agent.tracker.recent)[-new:])
        mean = round(statistics.fmean(scores), 2)
        is_won = mean > 0 and len(scores) == 100
        if is_won or agent.steps >= INTERVAL * (len(curve) + 1):
            curve.append([agent.steps, mean])
            print(f"{agent.steps:,} steps: {mean}, entropy {metrics['entropy']:.2f}", flush=True)
        if is_won:
            break
    agent.save("runs/pong")
    return {"steps": agent.steps, "episodes": seen, "mean": mean, "curve": curve}


def draw_curves(curves):
    end, lines = max(curve[-1][0] for curve in curves), ""
    for curve in curves:
        points = " ".join(f"{40 + 380 * x / end:.0f},{40 - 7 * y:.0f}" for x, y in curve)
        lines += f'<polyline points="{points}" fill="none" stroke="#0072b2"/>'
    (DOCS / "pong-curve.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="440" height="210" font-size="12" '
        'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
        '<rect x="40" y="40" width="380" height="147" fill="none" stroke="#ccc"/>'
        + lines
        + text(40, 24, "Mean score of the last 100 episodes", "start")
        + text(36, 44, "0")
        + text(36, 190, "-21")
        + text(420, 202, f"{end / 1e6:.1f}M steps")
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
    parser.add_argument("--pictures", action="store_true")
    stored.add_flags(parser, seeds=(11, 12, 13))
    args, results = parser.parse_args(), stored.Stored("pong")
    torch.set_num_threads(1)
    results.complete("preset", args, train)
    runs = results.of("preset")
    for seed, run in runs.items():
        print(f"Seed {seed}: {run['mean']} after {run['episodes']} games, {run['steps']:,} steps")
    if args.pictures:
        draw_curves([run["curve"] for run in runs.values()]), draw_play()


if __name__ == "__main__":
    main()
