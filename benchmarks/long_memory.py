"""Trains PPO on the memory tasks of `long_memory_plan.py`, and prints the results as a table.

python -m benchmarks.long_memory [WORD ...]     run what is missing, of the rows with every WORD
python -m benchmarks.long_memory --report       only print; also redraws the docs' learning curves

Each finished run is a line of results/long_memory.jsonl, and is skipped from then on. Changing a
row's plan runs it again; after changing the library, delete the lines.
"""

import argparse
import dataclasses
import json
import statistics
import time
from pathlib import Path

import torch

import recurl
from benchmarks.long_memory_curves import draw
from benchmarks.long_memory_plan import PLAN

RESULTS = Path(__file__).parent / "results" / "long_memory.jsonl"
CURVES = Path(__file__).parents[1] / "docs" / "learning-curves.svg"
SEEDS = (0, 1, 2)
POINTS = 20  # of a learning curve, over the whole budget


def train(row, seed):
    """One run: its curve of training returns, and the final agent's score on fresh episodes."""
    started = time.process_time()
    agent = recurl.PPO(row.env, seed=seed, **row.settings)
    curve, returns = [], []
    for metrics in agent.updates(row.steps):
        returns += [metrics["return"]] if "return" in metrics else []
        if returns and agent.steps >= (len(curve) + 1) * row.steps / POINTS:
            curve.append([agent.steps, round(statistics.fmean(returns), 3)])
            returns = []
            if row.stop_when_solved and is_solved(agent):
                break
    seconds = time.process_time() - started
    final = recurl.evaluate(agent, episodes=row.episodes, seed=seed)
    agent.close()
    return {
        "steps": agent.steps,
        "return": round(final.mean, 4),
        "success": final.success_rate,
        "cpu_seconds": round(seconds, 1),
        "curve": curve,
        "settings": dataclasses.asdict(agent.settings),
    }


def is_solved(agent):
    """Whether greedy play wins all of 16 episodes, then all of 64. These are not scored."""
    plays = (recurl.evaluate(agent, episodes=n, seed=agent.steps + n) for n in (16, 64))
    # POPGym reports no success; its best return is 1.
    return all(p.mean > 0.9999 if p.success_rate is None else p.success_rate == 1 for p in plays)


def finished(row):
    """The stored results of a row's present plan, by seed."""
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    runs = {run["seed"]: run for run in map(json.loads, lines) if run["plan"] == row.plan}
    return dict(sorted(runs.items()))


def table_line(row):
    runs = finished(row).values()
    if not runs:
        return f"| {row.task} | {row.core} | not measured | | |"
    scores = (f"{r['return']:.3f}" if r["success"] is None else f"{r['success']:.1%}" for r in runs)
    steps = (f"{run['steps'] / 1000:.0f}k" for run in runs)
    seconds = statistics.fmean(run["cpu_seconds"] for run in runs)
    return f"| {row.task} | {row.core} | {', '.join(scores)} | {', '.join(steps)} | {seconds:.0f} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--report", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    words = {word.lower() for word in args.words}
    rows = [row for row in PLAN if words <= {*row.task.lower().split(), row.core}]
    if not rows:
        parser.error(f"no row has all of {args.words}; --report lists the rows")
    for row in [] if args.report else rows:
        for seed in sorted(set(args.seeds) - set(finished(row))):
            run = {"plan": row.plan, "seed": seed, **train(row, seed)}
            with RESULTS.open("a") as file:
                file.write(json.dumps(run, separators=(",", ":")) + "\n")
            print(f"{row.task}, {row.core}, seed {seed}: return {run['return']}", flush=True)
    print("| Task | Core | Score by seed | Steps | CPU seconds |\n|---|---|---|---|---|")
    print(*map(table_line, rows), sep="\n")
    if args.report:
        runs = [(row, run) for row in PLAN if row.drawn for run in finished(row).values()]
        CURVES.write_text(draw([(row.task, row.core, run["curve"]) for row, run in runs]))


if __name__ == "__main__":
    main()
