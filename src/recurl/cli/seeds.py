"""Trains the runs of several seeds side by side, in processes here or on a Ray cluster."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from recurl import credentials
from recurl.agents.base import Agent
from recurl.agents.progress import Bars
from recurl.cli.terminal import conclude, result_of, show_notices
from recurl.envs.registry import import_module
from recurl.envs.workers.waiting import cores
from recurl.errors import RecurlError
from recurl.pools.base import Failure, Job, Pool, Progress, Report
from recurl.pools.cluster import RayPool
from recurl.pools.local import LocalPool
from recurl.pools.shipping import Shipment
from recurl.runs import folder
from recurl.runs.config import read_config
from recurl.runs.plan import ENV_ARGUMENTS, Plan
from recurl.runs.run import Run
from recurl.runs.signals import StopRequest
from recurl.settings.fields import Rule, convert
from recurl.wording import counted


def share_cores(runs: int, ray: str | None) -> None:
    """Leaves this process, and those that it starts, one run's share of the cores."""
    torch.set_num_threads(1 if ray else max(1, min(torch.get_num_threads(), cores() // runs)))


def train_all(
    make_agent: Callable[..., Agent],
    seeds: Sequence[int],
    out: Path,
    plan: Plan,
    modules: list[str],
    ray: str | None = None,
) -> int:
    """Starts a run in `out` for each seed, and trains them. Their processes import `modules`."""
    share_cores(len(seeds), ray)
    existed = os.path.lexists(out)
    with folder.new_run(out) as partial:  # all at once, so that `resume` finds them all
        for seed in seeds:
            with Run.start(make_agent(seed=seed), partial / f"seed-{seed}", plan) as run:
                run.agent.close()
            arguments = vars(run.agent.settings) | vars(plan)
            unsaved = {k: kept for k in ENV_ARGUMENTS if (kept := credentials.among(arguments[k]))}
    try:
        return resume_all(folder.seeds(out), unsaved, None, modules, ray)
    except RecurlError:
        folder.discard_if_untrained(out, keep_folder=existed)
        raise


def resume_all(
    paths: Sequence[Path],
    changes: dict[str, Any],
    env: str | None,
    modules: list[str],
    ray: str | None = None,
) -> int:
    """`recurl resume` on each path; one that fails leaves the others running."""
    work = functools.partial(_resume, changes, env, modules)
    jobs = [Job(path.name, functools.partial(work, path.name), path) for path in paths]
    pool, failed = _pool(paths[0], changes, env, modules, ray), 0
    with contextlib.closing(pool), StopRequest() as request, Bars() as bars:
        for name, event in pool.run(jobs, lambda: request.signal):
            if isinstance(event, Progress):
                bars.show(name, *event.value)
            elif isinstance(event, Failure) and not request.signal:
                print(f"{event.traceback}error: {name}: {event.cause}", file=sys.stderr)
                failed += 1
    if failed and not request.signal:
        raise RecurlError(f"{failed} of {counted(len(paths), 'seed')} failed.")
    for path in paths:
        if result := result_of(path):
            print(f"{path.name}: {result}")
    saved = f"Saved {counted(len(paths), 'run')}"
    return conclude(saved, paths[0].parent, request.signal, modules, ray)


def _pool(
    run: Path, changes: dict[str, Any], env: str | None, modules: list[str], ray: str | None
) -> Pool:
    if not ray:
        return LocalPool(2 * cores(), torch.get_num_threads())
    if module := (env or "").rpartition(":")[0]:
        import_module(module)  # so that it is found
    config = read_config(run / folder.CONFIG)
    arguments = [
        convert(key, source.get(key) or {}, dict, Rule())
        for key in ENV_ARGUMENTS
        for source in (config, changes)
    ]
    named = (str(config.get(key)).rpartition(":")[0] for key in ("core", "critic_core"))
    shipment = Shipment.of(
        [arguments, config.get("data")], [*modules, module, *filter(sys.modules.get, named)]
    )
    return RayPool(ray, None, shipment, str((config | changes).get("device")))


def _resume(
    changes: dict[str, Any],
    env: str | None,
    modules: list[str],
    name: str,
    path: Path,
    report: Report,
) -> None:
    show_notices(f"{name}: ")
    for module in modules:
        import_module(module)
    with Run.resume(path, changes, env) as run, contextlib.closing(run.agent):
        for metrics in run.updates():
            report((metrics, run.plan.steps))
    if run.stopped_by:
        signal.raise_signal(signal.SIGTERM)  # the run is saved; to the pool, its worker has died
