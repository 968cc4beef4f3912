"""`recurl train` and `recurl resume` from Python, for agents with envs or modules of your own."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from recurl.agents.base import Agent
from recurl.distributed import launched
from recurl.envs.maker import EnvLike
from recurl.runs.plan import Plan
from recurl.runs.run import Run

A = TypeVar("A", bound=Agent)


def train(agent: A, path: str | os.PathLike[str], steps: int, **plan: Any) -> A:
    """Trains until `agent.steps` reaches `steps`, with checkpoints and logs in a new folder.

    The keywords are `stop_at_return`, `checkpoint_every`, `eval_every`, `eval_episodes` and
    `tensorboard`. Ctrl-C and SIGTERM take effect once a checkpoint is written.
    """
    _finish(Run.start(agent, Path(path), Plan().changed({"steps": steps, **plan})))
    return agent


def resume(
    path: str | os.PathLike[str],
    *,
    env: EnvLike | None = None,
    encoder: nn.Module | None = None,
    core: nn.Module | Callable[..., nn.Module] | None = None,
    **plan: Any,
) -> Agent:
    """Carries a run on to its end, and returns its agent. Pass `env` unless it was an id.

    `encoder` and `core` are as in `load`; `steps` and the keywords of `train` change the run, and
    so do settings such as `learning_rate`; `changes.json` records those.
    """
    run = Run.resume(Path(path), plan, env, launched(), encoder=encoder, core=core)
    _finish(run)
    return run.agent


def _finish(run: Run) -> None:
    with run:
        for _ in run.updates():
            pass
    if run.stopped_by == signal.SIGINT and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        raise KeyboardInterrupt  # or a background job would take the agent for fully trained
    if run.stopped_by:
        signal.raise_signal(run.stopped_by)  # now for the handler that the program had
