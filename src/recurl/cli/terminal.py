"""What the commands show while they work. Users' text is never read as markup."""

import argparse
import contextlib
import logging
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recurl.agents.progress import Bars, print_above_bars
from recurl.settings.fields import Rule, convert
from recurl.wording import counted

if TYPE_CHECKING:
    from recurl.agents.base import Agent
    from recurl.runs.run import Run


def show_notices(prefix: str = "") -> None:
    """Sends the library's notices to standard error, each once."""
    logger, seen = logging.getLogger("recurl"), set()

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in seen:
                seen.add(message)
                print_above_bars(prefix + message)

    logger.handlers, logger.propagate = [Notices()], False
    logger.setLevel(logging.INFO)


def open_agent(path: Path, args: argparse.Namespace) -> "Agent":
    """The agent that a command names, as its flags have it."""
    from recurl.envs.registry import import_module
    from recurl.runs.loading import load

    show_notices()
    for module in args.allow_import:
        import_module(module)
    settings = {"device": args.device} if getattr(args, "device", None) else {}
    settings |= {"env_kwargs": args.env_kwargs} if args.env_kwargs else {}
    return load(path, best=getattr(args, "best", False), **settings)


def env_for(agent: "Agent", args: argparse.Namespace) -> Any:
    """The env that --env names, with the --env-kwargs; None for the agent's own."""
    if not (args.env and args.env_kwargs):
        return args.env
    return agent.envs.factory_for(args.env, convert("env_kwargs", args.env_kwargs, dict, Rule()))


def follow(run: "Run") -> int:
    """Trains behind a progress bar, and says how it ended; returns the exit status."""
    with contextlib.closing(run.updates()) as updates, Bars() as bars:
        for metrics in updates:
            if run.is_writer:
                bars.show("", metrics, run.plan.steps)
    run.agent.close()
    if not run.is_writer:
        return run.stopped_by and 128 + run.stopped_by
    modules = [(env or "").rpartition(":")[0] for env in (run.agent.envs.id, run.plan.eval_env)]
    modules.append(type(run.agent).__module__)
    saved = f"Saved {counted(run.agent.steps, 'step')} of training"
    if run.reached:
        print(f"The last 20 episodes average {run.plan.stop_at_return:g} or more.")
    if result := result_of(run.path):
        print(f"Result: {result}")
    return conclude(saved, run.path, run.stopped_by, modules)


def result_of(run: Path) -> str:
    """The last return in training and the best in evaluation, in words; empty if there is none."""
    from recurl.runs.evaluator import record_of
    from recurl.runs.logs import read_metrics

    last, (score, steps) = [{}, *read_metrics(run)][-1], record_of(run)
    parts = [f"return {last['return']:.4g} in the last episodes"] if "return" in last else []
    if score > -math.inf:
        parts.append(f"best evaluation {score:.4g}, at {counted(steps, 'step')} (--best opens it)")
    return "; ".join(parts)


def conclude(
    saved: str, path: Path, signal: int, modules: list[str], ray: str | None = None
) -> int:
    print(f"{saved} in {path}")
    if signal:
        words = ["recurl", "resume", as_word(path), *import_flags(modules)]
        print(f"To carry on: {shlex.join([*words, '--ray', ray] if ray else words)}")
    return signal and 128 + signal


def as_word(path: Path) -> str:
    """For a command that we suggest, where it must not look like a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def import_flags(modules: list[str]) -> list[str]:
    own = [name for name in dict.fromkeys(modules) if name and not name.startswith("recurl.")]
    return ["--allow-import", *own] if own else []
