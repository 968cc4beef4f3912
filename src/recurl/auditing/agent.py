"""Audits one of recurl's agents, by training a copy of it under the same probes as a script."""

import contextlib
import copy
import random
from collections.abc import Generator, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv

from recurl.agents.attributes import untrained
from recurl.agents.base import Agent
from recurl.agents.offline import Offline
from recurl.auditing.compiled import check_compiled, kernel_cache, load_kernels
from recurl.auditing.findings import note
from recurl.auditing.report import Report
from recurl.auditing.sandbox import process
from recurl.auditing.session import Limits, Session
from recurl.auditing.sites import NOWHERE
from recurl.envs.factory import EnvLike, is_recipe
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.storage.values import is_plain

_TRUSTED = ("recurl.", "torch.", "gymnasium.")


def audit(
    agent: Agent,
    env: EnvLike | None = None,
    *,
    updates: int = 20,
    episodes: int = 10,
    seconds: float = 120.0,
    only: str | None = None,
    sandbox: bool = True,
) -> Report:
    """Measures where gradient, state and reward go in `agent`'s real collector, losses and updates.

    A copy is trained, on new envs or on `env`. The agent, its envs and the global random
    generators are left as they were. With `only="state"`, rewards are not followed.

    Code of yours, such as an env, runs in a sandbox that leaves every file as it was. Where there
    is none, it asks first. With `sandbox=False` that code works on the real files.
    """
    if not isinstance(agent, Agent):
        raise RecurlError(
            f"recurl.audit takes one of recurl's agents, not a {type(agent).__name__}. "
            "For other code, train inside `with recurl.audit_training() as report:`."
        )
    limits = Limits(updates, episodes, seconds, only=only)
    if sandbox and _runs_code_of_others(agent, env):
        report = process.run(lambda: _audit(agent, env, limits), limits.seconds, but=kernel_cache())
    else:
        report = _audit(agent, env, limits)
    name = type(agent).__name__
    report.target = f"{name} on {agent.envs.id}" if agent.envs.id else name
    return report


def _runs_code_of_others(agent: Agent, env: EnvLike | None) -> bool:
    """recurl's own parts, PyTorch's modules and Gymnasium's registered envs write no file."""
    if env is None:
        env = agent.envs.maker.factory.env if agent.envs.maker else agent.envs.id
    spec = gym.registry.get(env) if isinstance(env, str) else None
    if spec is None or spec.additional_wrappers:
        return True
    modules = [str(spec.entry_point), *(type(part).__module__ for part in agent.modules())]
    are_plain = all(map(is_plain, vars(agent.settings).values()))
    return not are_plain or not all(name.startswith(_TRUSTED) for name in modules)


def _audit(agent: Agent, env: EnvLike | None, limits: Limits) -> Report:
    with _own_random_numbers(), contextlib.ExitStack() as cleanup:
        clone = _clone(agent, env, cleanup)
        try:
            load_kernels(clone)
            with agent.envs.beside_workers():
                with Session(limits, whole_run=True) as session:
                    clone.learn(2**40)
                if not session.report.faults:  # it trains on, and a fault may crash that
                    session.report.findings += check_compiled(clone)
        finally:
            if env is None or is_recipe(env):
                clone.close()
    report = session.report
    for i, found in enumerate(report.findings):
        if found.code == "autoreset-in-loss":  # a Trajectory marks such rows as not valid
            fix = "Average the loss over `batch.valid` alone, as `Agent.optimize` does."
            report.findings[i] = replace(found, code="padding-in-loss", severity="fault", fix=fix)
    if message := untrained(clone):
        report.findings.append(note("untrained-parameters", NOWHERE, message))
    return report


def _clone(agent: Agent, env: EnvLike | None, cleanup: contextlib.ExitStack) -> Agent:
    """An agent with copies of this one's modules and optimisers, and no experience."""
    own: Any = _own_env(agent, cleanup) if env is None else env
    settings: dict[str, Any] = {"workers": 0, "schedule_steps": None}
    if env is None and agent.envs.maker:  # a resumed run's settings may be those of an id instead
        settings["env_kwargs"] = agent.envs.maker.factory.kwargs
    if "critic_warmup" in vars(agent.settings):  # it is to see the actor learn
        settings |= {"critic_warmup": 0, "max_kl": None}
    try:
        clone = Agent.clone(agent, own, **settings)
    except RecurlError:
        raise
    except Exception as error:
        raise RecurlError(
            f"The audit trains a copy of the agent, and cannot make one: {error}. If its env can "
            "be open only once, save and close the agent, and audit recurl.load(path)."
        ) from error
    clone.steps = 0
    return clone


def _own_env(agent: Agent, cleanup: contextlib.ExitStack) -> EnvLike | Spaces:
    if isinstance(agent, Offline) and agent.settings.data:
        return agent.spaces
    if agent.envs.maker is None:
        return agent.envs.description.usable_id()
    if agent.envs.maker.can_make:
        return agent.envs.maker.factory.env
    try:
        return _copy_of(agent.envs.maker.factory.env, cleanup)
    except Exception as error:
        raise RecurlError(
            f"The agent's env cannot be copied ({error}), and the audit must not disturb it. "
            "Pass another: recurl.audit(agent, env)."
        ) from error


def _copy_of(env: Any, cleanup: contextlib.ExitStack) -> EnvLike:
    """Workers are started anew. A pipe is never copied: its copy would close the original."""
    base = env.unwrapped
    made: dict[int, Any] = {}
    if isinstance(base, AsyncVectorEnv):
        workers = AsyncVectorEnv(
            base.env_fns,
            shared_memory=base.shared_memory,
            context=base.context,
            autoreset_mode=base.autoreset_mode,
        )
        cleanup.callback(workers.close, terminate=True)
        made[id(base)] = workers
    if isinstance(makers := getattr(base, "env_fns", None), Generator):
        made[id(makers)] = makers  # spent, and not copyable; `make_vec` leaves it in Gymnasium 1.1
    with mock.patch.object(Connection, "__deepcopy__", _refuse_to_copy, create=True):
        return copy.deepcopy(env, made)


def _refuse_to_copy(pipe: Connection, memo: object) -> NoReturn:
    raise TypeError("it holds a pipe to another process")


@contextlib.contextmanager
def _own_random_numbers() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
