"""What the commands show while they work. Users' text is never read as markup."""

import argparse
import contextlib
import logging
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from recurl.wording import counted

if TYPE_CHECKING:
    from recurl.agents.base import Agent
    from recurl.runs.run import Run

_SECONDS_BETWEEN_LINES = 5.0


def show_notices(prefix: str = "") -> None:
    """Sends the library's notices to standard error, each once."""
    logger, seen = logging.getLogger("recurl"), set()

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in seen:
                seen.add(message)
                print(prefix + message, file=sys.stderr)

    logger.handlers, logger.propagate = [Notices()], False
    logger.setLevel(logging.INFO)


def open_agent(path: Path, args: argparse.Namespace) -> "Agent":
    """The agent that a command names, as its flags --allow-import, --best and --device have it."""
    from recurl.envs.maker import import_module
    from recurl.runs.loading import load

    show_notices()
    for module in args.allow_import:
        import_module(module)
    settings = {"device": args.device} if getattr(args, "device", None) else {}
    return load(path, best=getattr(args, "best", False), **settings)


def follow(run: "Run") -> int:
    """Trains behind a progress bar, and says how it ended; returns the exit status."""
    with contextlib.closing(run.updates()) as updates, Bars() as bars:
        for metrics in updates:
            if run.is_writer:
                bars.show("", metrics, run.plan.steps)
    run.agent.close()
    if not run.is_writer:
        return run.stopped_by and 128 + run.stopped_by
    modules = [(run.agent.env_id or "").rpartition(":")[0], type(run.agent).__module__]
    saved = f"Saved {counted(run.agent.steps, 'step')} of training"
    if run.reached:
        print(f"The last 20 episodes average {run.plan.stop_at_return:g} or more.")
    return conclude(saved, run.path, run.stopped_by, modules)


def conclude(saved: str, path: Path, signal: int, modules: list[str]) -> int:
    print(f"{saved} in {path}")
    if signal:
        own = [name for name in dict.fromkeys(modules) if name and not name.startswith("recurl.")]
        name = f"./{path}" if str(path).startswith("-") else str(path)
        words = ["recurl", "resume", name, *(["--allow-import", *own] if own else [])]
        print(f"To carry on: {shlex.join(words)}")
    return signal and 128 + signal


class Bars:
    """A progress bar for each run; without a terminal, a line now and then, and at the end."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, float]] = {}  # the first report's time and steps
        self._unprinted: dict[str, str] = {}
        self._printed = time.perf_counter()
        self._tasks: dict[str, Any] = {}
        self._progress = _progress() if sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        if self._progress:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress:
            self._progress.stop()
        self._print()

    def show(self, name: str, metrics: dict[str, float], total: int) -> None:
        now, steps = time.perf_counter(), metrics["steps"]
        began, start = self._starts.setdefault(name, (now, steps))
        text = f"{name}{': ' if name else ''}{counted(int(steps), 'step')}"
        text += f", {(steps - start) / (now - began):,.0f}/s" if now > began else ""
        text += f", return {metrics['return']:.4g}" if "return" in metrics else ""
        if self._progress is None:
            self._unprinted[name] = text
            if now - self._printed > _SECONDS_BETWEEN_LINES:
                self._print()
            return
        if name not in self._tasks:
            self._tasks[name] = self._progress.add_task("", total=total, completed=steps)
        self._progress.update(self._tasks[name], completed=steps, description=text)

    def _print(self) -> None:
        for name in sorted(self._unprinted):
            print(self._unprinted.pop(name), file=sys.stderr, flush=True)
        self._printed = time.perf_counter()


def _progress() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
