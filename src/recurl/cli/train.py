"""Train an agent on an environment. Flags beat the config file, which beats the task's preset."""

import argparse
import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

from recurl.cli import experiment
from recurl.cli.flags import Parser, is_numbers
from recurl.cli.terminal import follow, show_notices
from recurl.errors import RecurlError
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.settings import Settings
from recurl.settings.fields import convert, describe


def main(argv: Sequence[str]) -> int:
    asked = experiment.parse(argv, _parser, Plan, "the run", ["seeds"])
    seeds, is_writer = _seeds(asked.args, asked.config), os.environ.get("RANK", "0") == "0"
    if asked.args.ray and not seeds:
        raise RecurlError("--ray trains each of the --seeds as a task. Give one seed or more.")
    if asked.is_named and is_writer:
        folder.require_free(asked.out)

    from recurl.distributed import join
    from recurl.runs.run import Run

    show_notices()
    if not seeds and os.environ.get("WORLD_SIZE", "1") == "1":  # or the cores are taken
        asked.given.setdefault("workers", "auto")
    agent_class: Any = experiment.agent_class(asked.algorithm)
    make_agent = functools.partial(agent_class, asked.env or None, **asked.given)
    place = contextlib.nullcontext if asked.is_named or not is_writer else folder.numbered
    with place(asked.out) as out:
        if seeds:
            from recurl.cli.seeds import train_all

            return train_all(make_agent, seeds, out, asked.plan, asked.modules, asked.args.ray)
        with Run.start(join(make_agent()), out, asked.plan) as run:
            return follow(run)


def _parser(add_help: bool = True) -> Parser:
    parser = Parser("train", __doc__, add_help=add_help)
    parser.add_argument("--out", metavar="RUN", help="a new folder for the run [under runs/]")
    parser.add_list("--seeds", is_numbers, metavar="N", help="train RUN/seed-N side by side")
    parser.add_ray("the seeds")
    return parser


def _seeds(args: argparse.Namespace, config: dict[str, Any]) -> tuple[int, ...]:
    if args.seeds and hasattr(args, "seed"):
        raise RecurlError("Pass --seed or --seeds, not both.")
    if hasattr(args, "seed") or (args.seeds or config.get("seeds")) is None:
        return ()
    listed = " ".join(args.seeds) if args.seeds else config["seeds"]
    seeds = convert("seeds", listed, tuple, describe(Settings)["seed"][1])
    if len(set(seeds)) < len(seeds):
        raise RecurlError(f"Give each seed once, not {' '.join(map(str, seeds))}.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise RecurlError("--seeds starts its own processes; leave it out under torchrun.")
    return seeds
