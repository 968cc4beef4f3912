"""Until its last two callers import from `evaluation`."""

from typing import Any

from recurl.agents.base import Agent
from recurl.agents.evaluation import playing

__all__ = ["env_function", "playing"]


def env_function(agent: Agent, env: Any, kwargs: Any) -> Any:
    return agent.envs.factory_for(env, kwargs)
