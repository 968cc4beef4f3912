"""Trains PPO on the memory tasks of `long_memory_plan.py`, and prints the results as a table.

python -m benchmarks.long_memory [WORD ...]     run what is missing, of the rows with every WORD
python -m benchmarks.long_memory --report       only print; also redraws the docs' learning curves

Each finished run is a line of results/long_memory.jsonl, and is skipped from then on. Changing a
row's plan runs it again, and so does --afresh.
"""

import argparse
import dataclasses
import functools
import statistics
from pathlib import Path

import torch

import recurl
from benchmarks import stored
from benchmarks.long_memory_curves import draw
from benchmarks.long_memory_plan import PLAN

RESULTS = stored.Stored("long_memory")
CURVES = Path(__file__).parents[1] / "docs" / "learning-curves.svg"
POINTS = 20  # of a learning curve, over the whole budget


def train(row, seed):
    """One run: its curve of training returns, and the final agent's score on fresh episodes."""
    agent = recurl.PPO(row.env, seed=seed, **row.base | row.settings)
    curve, returns = [], []
    for metrics in agent.updates(row.steps):
        returns += [metrics["return"]] if "return" in metrics else []
        if returns and agent.steps >= (len(curve) + 1) * row.steps / POINTS:
            curve.append([agent.steps, round(statistics.fmean(returns), 3)])
            returns = []
            if row.stop_when_solved and is_solved(agent):
                break
    final = recurl.evaluate(agent, episodes=row.episodes, seed=seed)
    sampled = recurl.evaluate(agent, episodes=row.episodes, seed=seed, deterministic=False)
    agent.close()
    return {
        "steps": agent.steps,
        "return": round(final.mean, 4),
        "sampled_return": round(sampled.mean, 4),
        "success": final.success_rate,
        "curve": curve,
        "settings": dataclasses.asdict(agent.settings),
    }


def is_solved(agent):
    """Whether greedy play wins all of 16 episodes, then all of 64. These are not scored."""
    plays = (recurl.evaluate(agent, episodes=n, seed=agent.steps + n) for n in (16, 64))
    # POPGym reports no success; its best return is 1.
    return all(p.mean > 0.9999 if p.success_rate is None else p.success_rate == 1 for p in plays)


def table_line(row):
    runs = RESULTS.of(row.plan).values()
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
    stored.add_flags(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    words = {word.lower() for word in args.words}
    rows = [row for row in PLAN if words <= {*row.task.lower().split(), row.core}]
    if not rows:
        parser.error(f"no row has all of {args.words}; --report lists the rows")
    for row in rows:
        RESULTS.complete(row.plan, args, functools.partial(train, row))
    print("| Task | Core | Score by seed | Steps | CPU seconds |\n|---|---|---|---|---|")
    print(*map(table_line, rows), sep="\n")
    if args.report:
        runs = [(row, run) for row in PLAN if row.drawn for run in RESULTS.of(row.plan).values()]
        CURVES.write_text(draw([(row.task, row.core, run["curve"]) for row, run in runs]))


if __name__ == "__main__":
    main()
