"""PPO's defaults on well-known tasks, and whether a task that is solved stays solved.

python -m benchmarks.known_tasks [TASK ...] [--setup NAME] [--seeds 0 1 2 3 4]

A run trains to the end, and its score is the final agent's greedy return. "staying/" runs go on for
ten times as long as it took to first score 0.95 in training, and give the share of those later
updates that score under 0.8. Results are kept in results/known_tasks.jsonl.
"""

import argparse
import functools
import statistics

import gymnasium as gym
import torch

import recurl
from benchmarks import stored
from benchmarks.probes import PROBES, SETUPS


def door_key_in_pixels():
    """56 x 56 x 3."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")))


TASKS = {  # the env, the steps, and the episodes that are scored
    "Acrobot": ("Acrobot-v1", 500_000, 100),
    "MountainCar": ("MountainCar-v0", 500_000, 100),
    "Pendulum": ("Pendulum-v1", 500_000, 100),
    "LunarLander": ("LunarLander-v3", 500_000, 100),
    "tank": (PROBES["tank"].make, 500_000, 1000),
    "DoorKey": ("minigrid:MiniGrid-DoorKey-8x8-v0", 500_000, 50),
    "KeyCorridor": ("minigrid:MiniGrid-KeyCorridorS3R2-v0", 2_000_000, 50),
    "MultiRoom": ("minigrid:MiniGrid-MultiRoom-N4-S5-v0", 2_000_000, 50),
    "pixels/light-cnn": (door_key_in_pixels, 120_000, 50),
}
STAYING = {f"staying/{name}": PROBES[name] for name in ("cartpole", "heaven-hell")}


def train(env, steps, episodes, seed, **settings):
    agent = recurl.PPO(env, seed=seed, workers=0, **settings).learn(steps)
    return {"score": round(recurl.evaluate(agent, episodes=episodes, seed=seed).mean, 3)}


def stay(probe, seed, **settings):
    agent = recurl.PPO(probe.make, seed=seed, **settings)
    for metrics in agent.updates(1_000_000):
        if "return" in metrics and probe.score(metrics["return"]) >= 0.95:
            break
    solved_at = agent.steps
    later = [probe.score(metrics["return"]) for metrics in agent.updates(10 * solved_at)]
    return {"score": round(statistics.fmean(x < 0.8 for x in later), 3), "solved_at": solved_at}


def main():
    runs = {name: functools.partial(train, *task) for name, task in TASKS.items()}
    runs["pixels/large-cnn"] = functools.partial(runs["pixels/light-cnn"], space_rules=3)
    runs |= {name: functools.partial(stay, probe) for name, probe in STAYING.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(runs), help=" ".join(runs))
    setups = [name for name, settings in SETUPS.items() if "algorithm" not in settings]
    parser.add_argument("--setup", choices=setups, default="defaults")
    stored.add_flags(parser, seeds=range(5))
    args, results = parser.parse_args(), stored.Stored("known_tasks")
    torch.set_num_threads(1)
    for task in args.tasks:
        plan = task if args.setup == "defaults" else f"{task}, {args.setup}"
        results.complete(plan, args, functools.partial(runs[task], **SETUPS[args.setup]))
        scores = ", ".join(f"{run['score']:.3g}" for run in results.of(plan).values())
        print(f"| {plan} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
