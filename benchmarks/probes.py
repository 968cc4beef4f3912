"""PPO's defaults and its memory preset on the small tasks of `probe_tasks.py`.

python -m benchmarks.probes [SETUP ...] [--tasks TASK ...] [--steps 1000000]

A score is 0 at chance and 1 at the best return. A run stops once greedy play scores 0.97, which is
tried every 100,000 steps on episodes of its own. Results are kept in results/probes.jsonl.
"""

import argparse
import functools
import statistics

import torch

import recurl
from benchmarks import stored
from benchmarks.probe_tasks import PROBES

PRESET = dict(preset="memory")
SETUPS = {
    "defaults": {},
    "preset": PRESET,
    "defaults-without-growth": dict(rollout_growth="none"),
    "preset-without-growth": PRESET | dict(rollout_growth="none"),
    "preset-with-gru": PRESET | dict(core="gru"),
    "preset-with-adam": PRESET | dict(optimizer="adam"),
    "preset-without-decay": PRESET | dict(learning_rate_schedule="constant"),
    "preset-with-usual-gae": PRESET | dict(gae_lambda=0.95, monte_carlo_weight=0),
    "preset-without-monte-carlo": PRESET | dict(monte_carlo_weight=0),
    "preset-with-usual-entropy": PRESET | dict(entropy_coef=0.01, entropy_coef_schedule="constant"),
    "preset-without-prev-action": PRESET | dict(prev_action=False),
}
INTERVAL, SOLVED, EPISODES = 100_000, 0.97, 500


def train(probe, settings, steps, seed):
    agent = recurl.PPO(probe.make, seed=seed, schedule_steps=steps, **settings)

    def score(episodes, seed, deterministic=True):
        played = recurl.evaluate(agent, episodes=episodes, seed=seed, deterministic=deterministic)
        return round(probe.score(played.mean), 3)

    for until in range(INTERVAL, steps + 1, INTERVAL):
        agent.learn(max(0, until - agent.steps))
        if score(200, until) >= SOLVED:
            break
    greedy, sampled = score(EPISODES, seed), score(EPISODES, seed, False)
    return {"steps": agent.steps, "greedy": greedy, "sampled": sampled}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=["defaults", "preset"], help=" ".join(SETUPS))
    parser.add_argument("--tasks", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument("--steps", type=int, default=1_000_000)
    stored.add_flags(parser)
    args, results = parser.parse_args(), stored.Stored("probes")
    torch.set_num_threads(1)
    for setup in args.setups:
        print(f"{setup}\n| Task | Greedy, by seed | Sampled | Steps |")
        means = []
        for task in args.tasks:
            plan = f"{task}, {setup}, {args.steps}"
            run = functools.partial(train, PROBES[task], SETUPS[setup], args.steps)
            results.complete(plan, args, run)
            if runs := results.of(plan).values():
                cells = [", ".join(f"{x[key]:.2f}" for x in runs) for key in ("greedy", "sampled")]
                steps = ", ".join(f"{x['steps'] / 1e6:.1f}M" for x in runs)
                print(f"| {task} | {' | '.join(cells)} | {steps} |", flush=True)
                means.append([statistics.fmean(x[k] for x in runs) for k in ("greedy", "sampled")])
        cells = (f"{statistics.fmean(column):.2f}" for column in zip(*means, strict=True))
        print(f"| Mean of {len(means)} | {' | '.join(cells)} | |")


if __name__ == "__main__":
    main()
