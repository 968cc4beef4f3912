"""Who plays in a PettingZoo env, and what is added to each one's own observation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from recurl.errors import RecurlError, unknown

OWN, AGENT_ID, ENV_STATE = "observation", "agent_id", "env_state"
"""Keys of an observation that has been added to. One that is a Dict keeps its keys instead."""


@dataclass(frozen=True)
class AgentIds:
    names: tuple[str, ...]  # the env's possible_agents, as text
    added: tuple[str, ...] = ()  # those of the three keys that are not the env's own
    take_turns: bool = False

    def nested(self, observation: Any) -> Any:
        """An agent's own observation in the form of the space. One that has that form stays."""
        if isinstance(observation, Mapping) and observation and self._are_agents(observation):
            raise RecurlError(
                "These are the observations of several agents, and each has a memory of its own. "
                "Pass one agent's, with its own state; or stack them into a batch."
            )
        is_nested = isinstance(observation, Mapping) and OWN in observation
        return {OWN: observation} if OWN in self.added and not is_nested else observation

    def identified(self, observation: Any, agent_id: Any, rows: tuple[int, ...]) -> Any:
        """With the seat of the agent `agent_id`; for a batch of `rows`, that may be a list."""
        if agent_id is None and AGENT_ID in observation:
            return observation
        if agent_id is None:
            raise RecurlError(
                f"This policy reads whose observation it is: pass agent_id={self.names[0]!r}, "
                "or a list of names for a batch."
            )
        if str(agent_id) in self.names or not np.ndim(agent_id):
            return {**observation, AGENT_ID: np.full(rows, self._seat(agent_id))}
        if rows != (len(agent_id),):
            raise RecurlError(f"agent_id has {len(agent_id)} names; give one for each observation.")
        return {**observation, AGENT_ID: np.array([self._seat(name) for name in agent_id])}

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"agents": list(self.names), "added": list(self.added)}
        return data | ({"take_turns": True} if self.take_turns else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        agents, added = (tuple(map(str, data[key])) for key in ("agents", "added"))
        return cls(agents, added, data.get("take_turns") is True)

    def _are_agents(self, observation: Mapping[Any, Any]) -> bool:
        return all(str(key) in self.names for key in observation)

    def _seat(self, name: object) -> int:
        if str(name) not in self.names:
            raise unknown("agent", name, self.names)
        return self.names.index(str(name))
