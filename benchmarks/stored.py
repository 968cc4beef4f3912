"""Results that take long to measure: a line of JSON for each run, with its commit."""

import json
import subprocess
import time
from pathlib import Path

FOLDER = Path(__file__).parent / "results"

# Sets of PPO's settings that stored results were measured with.
PLAIN = dict(exploration_bonus=0, advantage_floor=0, scale_value_loss=False)
ANNEALED = PLAIN | dict(
    preset="memory",
    gae_lambda=0.5,
    monte_carlo_weight=0.05,
    entropy_coef=0.06,
    entropy_coef_schedule="linear",
    learning_rate_schedule="linear",
)


class Stored:
    def __init__(self, name):
        self.path = FOLDER / f"{name}.jsonl"

    def of(self, plan):
        """The newest run of `plan` for each seed."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        runs = {run["seed"]: run for run in map(json.loads, lines) if run["plan"] == plan}
        return dict(sorted(runs.items()))

    def complete(self, plan, args, train):
        """Stores `train(seed)` for each of the seeds that `plan` lacks."""
        for seed in [] if args.report else args.seeds:
            if args.afresh or seed not in self.of(plan):
                started = time.process_time()
                run = {"plan": plan, "seed": seed, "commit": COMMIT, **train(seed)}
                run["cpu_seconds"] = round(time.process_time() - started, 1)
                with self.path.open("a") as file:
                    file.write(json.dumps(run, separators=(",", ":")) + "\n")


def add_flags(parser, seeds=(0, 1, 2)):
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--afresh", action="store_true", help="also run what is stored already")
    parser.add_argument("--report", action="store_true", help="run nothing, only print")


def _commit():
    command = ["git", "log", "-1", "--format=%h", "--", "src"]
    found = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True)
    return found.stdout.strip() or "unknown"


COMMIT = _commit()  # the last that changed the library
