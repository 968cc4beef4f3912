"""Trains the runs of several seeds side by side, each in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from recurl.agents.base import Agent
from recurl.agents.progress import Bars
from recurl.cli.terminal import conclude, result_of, show_notices
from recurl.envs.maker import import_module
from recurl.errors import RecurlError
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.runs.run import Run
from recurl.runs.signals import StopRequest
from recurl.wording import counted


def share_cores(runs: int) -> None:
    """Leaves this process, and those that it starts, one run's share of the cores."""
    torch.set_num_threads(max(1, min(torch.get_num_threads(), _cores() // runs)))


def train_all(
    make_agent: Callable[..., Agent],
    seeds: Sequence[int],
    out: Path,
    plan: Plan,
    modules: list[str],
) -> int:
    """Starts a run in `out` for each seed, and trains them. Their processes import `modules`."""
    share_cores(len(seeds))
    existed = os.path.lexists(out)
    with folder.new_run(out) as partial:  # all at once, so that `resume` finds them all
        for seed in seeds:
            with Run.start(make_agent(seed=seed), partial / f"seed-{seed}", plan) as run:
                run.agent.close()
    try:
        return resume_all(folder.seeds(out), {}, None, modules)
    except RecurlError:
        folder.discard_if_untrained(out, keep_folder=existed)
        raise


def resume_all(
    paths: Sequence[Path], changes: dict[str, Any], env: str | None, modules: list[str]
) -> int:
    """`recurl resume` on each path; one that fails leaves the others running."""
    context = multiprocessing.get_context("spawn")  # forking is unsafe once torch has used threads
    job = changes, env, modules, torch.get_num_threads()
    waiting, statuses = list(paths), []
    running: dict[Any, Any] = {}
    with StopRequest() as request, Bars() as bars:
        while running or (waiting and not request.signal):
            while waiting and not request.signal and len(running) < 2 * _cores():
                ours, theirs = context.Pipe(duplex=False)
                running[ours] = context.Process(target=_work, args=(waiting.pop(0), theirs, *job))
                running[ours].start()
                theirs.close()
            for pipe in _ready(running, request):
                try:
                    bars.show(*pipe.recv())
                except EOFError:
                    process = running.pop(pipe)
                    process.join()
                    statuses.append(process.exitcode)
    if not request.signal and any(statuses):
        failed, seeds = sum(map(bool, statuses)), counted(len(paths), "seed")
        raise RecurlError(f"{failed} of {seeds} failed, with exit codes {statuses}.")
    for path in paths:
        if result := result_of(path):
            print(f"{path.name}: {result}")
    return conclude(f"Saved {counted(len(paths), 'run')}", paths[0].parent, request.signal, modules)


def _ready(running: dict[Any, Any], request: StopRequest) -> Iterator[Any]:
    if request.signal:
        for process in running.values():
            process.terminate()
    yield from wait(list(running), timeout=0.2)


def _work(
    path: Path,
    pipe: Connection,
    changes: dict[str, Any],
    env: str | None,
    modules: list[str],
    threads: int,
) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    show_notices(f"{path.name}: ")
    try:
        for module in modules:
            import_module(module)
        with Run.resume(path, changes, env) as run:
            for metrics in run.updates():
                with contextlib.suppress(BrokenPipeError):
                    pipe.send((path.name, metrics, run.plan.steps))
            run.agent.close()
    except RecurlError as error:
        sys.exit(f"error: {path.name}: {error}")
    sys.exit(run.stopped_by and 128 + run.stopped_by)


def _stop_with_parent() -> None:
    """So that killing the command leaves no process behind to hold a run's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
