"""Reinforcement learning with memory.

Importing recurl registers its tasks with Gymnasium; torch is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recurl import tasks as tasks
from recurl.errors import RecurlError as RecurlError
from recurl.settings import ALGORITHMS
from recurl.version import __version__ as __version__

if TYPE_CHECKING:
    from recurl import cores as cores
    from recurl import distributed as distributed
    from recurl import returns as returns
    from recurl import sequences as sequences
    from recurl import settings as settings
    from recurl import stats as stats
    from recurl.agents.actor_critic import ActorCritic as ActorCritic
    from recurl.agents.base import Agent as Agent
    from recurl.agents.evaluation import evaluate as evaluate
    from recurl.agents.off_policy import OffPolicy as OffPolicy
    from recurl.agents.q_learning import QLearning as QLearning
    from recurl.agents.recording import record as record
    from recurl.algorithms.a2c import A2C as A2C
    from recurl.algorithms.bc import BC as BC
    from recurl.algorithms.drqn import DRQN as DRQN
    from recurl.algorithms.hybrid_dqn import HybridDQN as HybridDQN
    from recurl.algorithms.iql import IQL as IQL
    from recurl.algorithms.ppo import PPO as PPO
    from recurl.algorithms.r2d2 import R2D2 as R2D2
    from recurl.algorithms.reinforce import REINFORCE as REINFORCE
    from recurl.algorithms.sac import SAC as SAC
    from recurl.auditing import audit as audit
    from recurl.auditing import audit_training as audit_training
    from recurl.cores import check_core as check_core
    from recurl.envs.compiled import CompiledEnv as CompiledEnv
    from recurl.experience.offline.table import read_table as read_table
    from recurl.exporting import export as export
    from recurl.runs.api import resume as resume
    from recurl.runs.api import train as train
    from recurl.runs.loading import load as load
    from recurl.tuning.api import tune as tune

_HOMES = {
    "Agent": "agents.base",
    "ActorCritic": "agents.actor_critic",
    "OffPolicy": "agents.off_policy",
    "QLearning": "agents.q_learning",
    **{name: f"algorithms.{module}" for module, name, _ in ALGORITHMS.values()},
    "CompiledEnv": "envs.compiled",
    "audit": "auditing",
    "audit_training": "auditing",
    "check_core": "cores",
    "evaluate": "agents.evaluation",
    "export": "exporting",
    "load": "runs.loading",
    "read_table": "experience.offline.table",
    "record": "agents.recording",
    "resume": "runs.api",
    "train": "runs.api",
    "tune": "tuning.api",
}
_SUBMODULES = ("cores", "distributed", "losses", "returns", "sequences", "settings", "stats")

__all__ = ["RecurlError", *_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"recurl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"recurl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'recurl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
