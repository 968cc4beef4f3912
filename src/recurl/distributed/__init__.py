"""Data-parallel PPO and A2C on `torch.distributed`.

Each rank steps its own envs and keeps their rollouts. Ranks exchange gradients and statistics, so
that an update is the one that a single process would make on the same minibatches.
"""

from typing import TypeVar

from recurl.agents.base import Agent
from recurl.distributed.group import launched

__all__ = ["join"]

A = TypeVar("A", bound=Agent)


def join(agent: A) -> A:
    """From now on `agent.learn` trains together with the other processes of `torchrun`."""
    launched().attach(agent)
    return agent
