"""A batch of teams as a batch of agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.adapters.pettingzoo.parallel import OUTCOMES, team_spaces
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.base import EnvBatch, Step


class MultiAgentEnvs(EnvBatch):
    """Column `env * N + n` is that env's `possible_agents[n]`, whether it plays or not.

    To the learner, an agent's time from joining to leaving is an episode.
    """

    def __init__(self, teams: EnvBatch, spaces: Spaces) -> None:
        assert spaces.agent_ids is not None
        self.teams, self.agent_names = teams, spaces.agent_ids.names
        self.size, self._spaces = teams.size * spaces.seats, spaces
        whole = team_spaces(spaces)
        self._names = {leaf.path[0]: leaf.name for leaf in whole.leaves}
        self._action_dtype = whole.packed(whole.no_action(1)).dtype
        self._latest: Arrays = {}  # as the teams gave them

    def reset(self, seed: int) -> Arrays:
        return self._seated(self.teams.reset(seed))

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        seats = self._spaces.seats
        step = self.teams.step(self._joined(actions), None if waiting is None else waiting[::seats])
        reward, *flags = step.observations[self._names[OUTCOMES]].reshape(self.size, -1).T
        terminated, truncated, absent = (flag != 0 for flag in flags)
        arrays = self._seated(step.observations)
        return Step(arrays, reward.copy(), terminated, truncated, absent=absent, by_env=step)

    def close(self) -> None:
        self.teams.close()

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        return self.teams.call(name, *arguments, **keywords)

    def get_attr(self, name: str) -> list[Any]:
        return self.teams.get_attr(name)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self.teams.set_attr(name, values)

    def expect_checkpoints(self) -> None:
        self.teams.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        saved = self.teams.state_dict()
        return saved and saved | {"latest": self._latest}

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        """The teams' own observations tell more than the agents' do of where they stood."""
        self._latest = saved["latest"]
        self.teams.load_state_dict(saved, self._latest, returns)

    def _joined(self, actions: ndarray) -> ndarray:
        """Packed actions [envs * N, ...] -> [envs, ...]: all agents' choices, then their floats."""
        envs, choices = self.teams.size, len(self._spaces.start)
        rows = actions.reshape(envs, self._spaces.seats, -1).astype(self._action_dtype)
        return np.hstack([part.reshape(envs, -1) for part in np.split(rows, [choices], 2)])

    def _seated(self, observations: Arrays) -> Arrays:
        self._latest, arrays = observations, {}
        for leaf in self._spaces.leaves:
            rows = observations[self._names[leaf.name]]
            rows = rows.repeat(self._spaces.seats // rows.shape[1], 1)  # all see the one state
            arrays[leaf.name] = rows.reshape(self.size, *leaf.shape)
        if "action_mask" in observations:
            arrays["action_mask"] = observations["action_mask"].reshape(self.size, -1).copy()
        return arrays
