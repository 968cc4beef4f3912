"""PPO, with one setting, on 24 POPGym tasks, by the measure of Morad et al. 2023.

python -m benchmarks.popgym_suite [WORD ...] [--steps 3000000] [--defaults]

That measure is the best mean training return of an epoch, here of at least 65,536 steps. A run
stops at 0.99, as no epoch can pass 1. A WORD chooses the tasks that start with it. Results are kept
in results/popgym.jsonl. All of it takes about two hours of one core.
"""

import argparse
import functools
import statistics

import torch

import recurl
from benchmarks import stored

EPOCH, SOLVED = 65_536, 0.99
# The paper's table 3, at second hand: its GRU, and the best of its 13 models, from easy to hard.
FAMILIES = {
    "Autoencode": [(-0.283, -0.283), (-0.425, -0.420), (-0.456, -0.448)],
    "CountRecall": [(0.177, 0.509), (-0.528, -0.519), (-0.475, -0.470)],
    "HigherLower": [(0.529, 0.529), (0.511, 0.513), (0.506, 0.509)],
    "MultiarmedBandit": [(0.619, 0.631), (0.538, 0.598), (0.516, 0.574)],
    "NoisyPositionOnlyCartPole": [(0.995, 0.995), (0.642, 0.659), (0.390, 0.404)],
    "PositionOnlyCartPole": [(1, 1), (1, 1), (1, 1)],
    "RepeatFirst": [(1, 1), (1, 1), (0.940, 0.969)],
    "RepeatPrevious": [(1, 1), (-0.315, 0.789), (-0.428, 0.191)],
}
PUBLISHED = {
    family + level: pair
    for family, pairs in FAMILIES.items()
    for level, pair in zip(("Easy", "Medium", "Hard"), pairs, strict=True)
}


class Counting(recurl.PPO):
    """Keeps every episode's return; the tracker has only the last few."""

    def build(self):
        super().build()
        self.returns, self.so_far = [], torch.zeros(self.settings.num_envs)

    def collect(self, collector):
        rollout = super().collect(collector)
        ends = rollout.terminated | rollout.truncated
        for reward, ended in zip(rollout.reward * rollout.valid, ends, strict=True):
            self.so_far += reward
            self.returns += self.so_far[ended].tolist()
            self.so_far[ended] = 0
        return rollout


def train(task, steps, settings, seed):
    agent = Counting(f"popgym:popgym-{task}-v0", schedule_steps=steps, seed=seed, **settings)
    curve = []
    while agent.steps < steps and max(curve, default=0) < SOLVED:
        curve.append(round(statistics.fmean(agent.learn(EPOCH).returns), 4))
        agent.returns.clear()
    return {"steps": agent.steps, "best": max(curve), "curve": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--defaults", action="store_true", help="in place of stored.ANNEALED")
    stored.add_flags(parser, seeds=(0, 1))
    args, results = parser.parse_args(), stored.Stored("popgym")
    for word in args.words:
        if not any(task.startswith(word) for task in PUBLISHED):
            parser.error(f"no task starts with {word}; the families are {', '.join(FAMILIES)}")
    torch.set_num_threads(1)
    print("| Task | By seed | Published GRU | Published best of 13 |")
    rows = []
    for task, (gru, best) in PUBLISHED.items():
        if any(task.startswith(word) for word in args.words):
            plan = f"{task}, {args.steps}" + ", defaults" * args.defaults
            settings = {} if args.defaults else stored.ANNEALED
            results.complete(plan, args, functools.partial(train, task, args.steps, settings))
            if scores := [run["best"] for run in results.of(plan).values()]:
                rows.append((statistics.fmean(scores), gru, best))
                ours = ", ".join(f"{score:.3f}" for score in scores)
                print(f"| {task} | {ours} | {gru:.3f} | {best:.3f} |", flush=True)
    means = (f"{statistics.fmean(column):.3f}" for column in zip(*rows, strict=True))
    print(f"| Mean of {len(rows)} | {' | '.join(means)} |")
    matched = sum(ours >= gru - 0.02 for ours, gru, _ in rows)
    print(f"Above the published GRU, or within 0.02 of it, on {matched}.")


if __name__ == "__main__":
    main()
