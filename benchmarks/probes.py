"""PPO's defaults, their ablations and the Q-learners, on small tasks of unlike kinds.

python -m benchmarks.probes [SETUP ...] [--tasks TASK ...] [--steps 1000000]

A score is 0 at chance and 1 at the best return. A run stops once greedy play scores 0.97, which is
tried every 50,000 steps on episodes of its own. Results are kept in results/probes.jsonl.
The tasks that are set aside must have no say in any setting.
"""

import argparse
import functools
import statistics

import torch

import recurl
from benchmarks import probe_control, probe_exploration, probe_tasks, stored
from recurl.stats import interquartile_mean

TUNING = probe_tasks.PROBES | probe_exploration.PROBES | probe_control.PROBES
SET_ASIDE = probe_exploration.SET_ASIDE | probe_control.SET_ASIDE
PROBES = TUNING | SET_ASIDE
SETUPS = {
    "defaults": {},
    "preset": dict(preset="memory"),
    "gru": dict(core="gru"),
    "adam": dict(optimizer="adam"),
    "without-bonus": dict(exploration_bonus=0),
    "without-credit": dict(adaptive_credit=False),
    "without-floor": dict(advantage_floor=0),
    "without-value-scale": dict(scale_value_loss=False),
    "without-growth": dict(rollout_growth="none"),
    "constant-rate": dict(learning_rate_schedule="constant"),
    "bfloat16": dict(bfloat16=True),
    "drqn": dict(algorithm=recurl.DRQN),
    "r2d2": dict(algorithm=recurl.R2D2),
}
INTERVAL, SOLVED, EPISODES = 50_000, 0.97, 500


def train(probe, steps, seed, algorithm=recurl.PPO, **settings):
    agent = algorithm(probe.make, seed=seed, **settings)

    def score(episodes, seed, deterministic=True):
        played = recurl.evaluate(agent, episodes=episodes, seed=seed, deterministic=deterministic)
        return round(probe.score(played.mean), 3)

    for until in range(INTERVAL, steps + 1, INTERVAL):
        agent.learn(max(0, until - agent.steps))
        if score(32, until) >= 0.9 and score(200, until + 1) >= SOLVED:
            break
    greedy, sampled = score(EPISODES, seed), score(EPISODES // 5, seed, False)
    return {"steps": agent.steps, "greedy": greedy, "sampled": sampled}


def report(title, scores):
    """`scores` has each task's by seed. The mean counts no task as more than solved."""
    if scores:
        mean = statistics.fmean(statistics.fmean(min(1, x) for x in xs) for xs in scores.values())
        print(f"| Mean of {len(scores)} {title} | {mean:.2f} | | |")
        capped = {task: [min(1, x) for x in xs] for task, xs in scores.items()}
        print(f"| Their interquartile mean | {interquartile_mean(capped):.2f} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", default=["defaults"], help=" ".join(SETUPS))
    parser.add_argument("--tasks", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument("--steps", type=int, default=1_000_000)
    stored.add_flags(parser)
    args, results = parser.parse_args(), stored.Stored("probes")
    torch.set_num_threads(1)
    for setup in args.setups:
        print(f"{setup}\n| Task | Greedy, by seed | Sampled | Steps |")
        scores = {}
        for task in args.tasks:
            plan = f"{task}, {setup}, {args.steps}"
            run = functools.partial(train, PROBES[task], args.steps, **SETUPS[setup])
            results.complete(plan, args, run)
            if runs := results.of(plan).values():
                cells = [", ".join(f"{x[key]:.2f}" for x in runs) for key in ("greedy", "sampled")]
                steps = ", ".join(f"{x['steps'] / 1e3:.0f}k" for x in runs)
                print(f"| {task} | {' | '.join(cells)} | {steps} |", flush=True)
                scores[task] = [x["greedy"] for x in runs]
        report("used in tuning", {task: x for task, x in scores.items() if task in TUNING})
        report("set aside", {task: x for task, x in scores.items() if task in SET_ASIDE})


if __name__ == "__main__":
    main()
