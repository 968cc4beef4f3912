"""`recurl train` and `recurl resume` from Python, for agents with envs or modules of your own."""

import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from recurl.agents.base import Agent
from recurl.agents.callbacks import Callbacks, following, functions_in
from recurl.distributed import launched
from recurl.envs.factory import EnvLike
from recurl.runs.plan import Plan, without_eval_env
from recurl.runs.run import Run

logger = logging.getLogger("recurl")

A = TypeVar("A", bound=Agent)


def train(
    agent: A,
    path: str | os.PathLike[str],
    steps: int,
    *,
    callback: Callbacks = None,
    progress_bar: bool = False,
    **plan: Any,
) -> A:
    """Trains until `agent.steps` reaches `steps`, with checkpoints and logs in a new folder.

    The keywords are `stop_at_return`, `checkpoint_every`, `keep_checkpoints`, `eval_every`,
    `eval_episodes`, `eval_env` (in any form that an agent's env takes), `eval_env_kwargs` and
    `tensorboard`. `callback` is as in `learn`; numbers that it adds to the metrics are logged.
    Ctrl-C and SIGTERM take effect once a checkpoint is written.
    """
    functions = functions_in(callback)
    plan, eval_env = without_eval_env({"steps": steps, **plan})
    _finish(Run.start(agent, Path(path), Plan().changed(plan), eval_env), functions, progress_bar)
    return agent


def resume(
    path: str | os.PathLike[str],
    *,
    env: EnvLike | None = None,
    encoder: nn.Module | None = None,
    core: nn.Module | Callable[..., nn.Module] | None = None,
    callback: Callbacks = None,
    progress_bar: bool = False,
    on_start: Callable[[Agent], object] | None = None,
    **plan: Any,
) -> Agent:
    """Carries a run on to its end, and returns its agent. Pass `env` unless it was an id.

    Likewise `eval_env`. `encoder` and `core` are as in `load`. `steps` and the keywords of `train`
    change the run, and so do settings such as `learning_rate`; `changes.json` records those.
    `on_start(agent)` is called before training, so that a callback can reach the agent.
    """
    functions = functions_in(callback)
    run = Run.resume(Path(path), plan, env, launched(), encoder=encoder, core=core)
    _finish(run, functions, progress_bar, on_start)
    return run.agent


def _finish(
    run: Run,
    callback: Callbacks,
    progress_bar: bool,
    on_start: Callable[[Agent], object] | None = None,
) -> None:
    if run.is_finished:
        logger.warning(
            "Nothing is trained: the agent has made %s steps%s. In a run, steps is the total; "
            "for more, pass steps=agent.steps + more.",
            f"{run.agent.steps:,}",
            " and reached its stop_at_return" if run.reached else f" of {run.plan.steps:,}",
        )
    shows_bar = progress_bar and run.is_writer
    with run, following(callback, shows_bar, 0, run.plan.steps) as should_stop:
        if on_start:
            on_start(run.agent)
        for _ in run.updates(should_stop):
            pass
    if run.signal:
        signal.raise_signal(run.signal)  # now for the handler that the program had
    if run.stopped_by:  # that has let it pass; the caller must not take the agent for trained
        raise KeyboardInterrupt if run.signal == signal.SIGINT else SystemExit(128 + run.signal)
