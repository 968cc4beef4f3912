"""A batch of teams as a batch of agents."""

from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.adapters.pettingzoo.parallel import OUTCOMES, TOTALS, team_spaces
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.action_log import journaled
from recurl.envs.vector.base import EnvBatch, Step


class MultiAgentEnvs:
    """Column `env * N + seat` is that env's `possible_agents[seat]`, whether it plays or not.

    To the learner, an agent's time from joining to leaving is an episode.
    """

    resets_next_step = True

    def __init__(self, teams: EnvBatch, spaces: Spaces) -> None:
        assert spaces.agent_ids is not None
        self.teams, self.size, self.agents = (
            teams,
            teams.size * spaces.seats,
            spaces.agent_ids.names,
        )
        self._spaces, self._whole = spaces, team_spaces(spaces)
        self._names = {leaf.path[0]: leaf.name for leaf in self._whole.leaves}
        self._action_dtype = self._whole.packed(self._whole.no_action(1)).dtype
        self._latest: Arrays = {}  # as the teams gave them

    def reset(self, seed: int) -> Arrays:
        return self._seated(self.teams.reset(seed))

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        seats = self._spaces.seats
        step = self.teams.step(self._joined(actions), None if waiting is None else waiting[::seats])
        outcomes, totals = (step.observations[self._names[key]] for key in (OUTCOMES, TOTALS))
        reward, *flags = outcomes.reshape(self.size, -1).T
        terminated, truncated, absent = (flag != 0 for flag in flags)
        teams = step._replace(observations={"return": totals[:, 0], "length": totals[:, 1]})
        arrays = self._seated(step.observations)
        return Step(arrays, reward.copy(), terminated, truncated, {}, absent=absent, teams=teams)

    def close(self) -> None:
        self.teams.close()

    def keep_journal(self) -> None:
        self.teams = journaled(self.teams, self._whole)

    def state_dict(self) -> dict[str, Any] | None:
        if not hasattr(self.teams, "state_dict"):
            return None
        return self.teams.state_dict() | {"latest": self._latest}

    def replay(self, saved: dict[str, Any], *_: Any) -> bool:
        """The teams' own observations tell more than the agents' do of where they stood."""
        self._latest = saved["latest"]
        returns = self._latest[self._names[TOTALS]][:, 0]
        return self.teams.replay(saved, self._latest, returns)  # type: ignore[attr-defined]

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
