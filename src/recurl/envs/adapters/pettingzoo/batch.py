"""A batch of teams as a batch of agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.adapters.pettingzoo.team import (
    ABSENT,
    ACTS,
    OUTCOMES,
    RETURNS,
    REWARD,
    TERMINATED,
    TRUNCATED,
    team_spaces,
)
from recurl.envs.changes import Change
from recurl.envs.infos import LOGGED
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step


class MultiAgentEnvs(EnvBatch):
    """Column `env * N + n` is that env's `possible_agents[n]`, whether it plays or not.

    To the learner, an agent's time from joining to leaving is an episode. Where agents take turns,
    a column is `pending` from one of its turns to the next. Once a parallel env has paid an agent
    that had left, last actions are pending too, until the team's episode ends or the agent is back.
    """

    def __init__(self, teams: EnvBatch, spaces: Spaces) -> None:
        assert spaces.agent_ids is not None
        self.teams, self.agent_names = teams, spaces.agent_ids.names
        self.size, self._spaces = teams.size * spaces.num_agents, spaces
        self.uses_cores = teams.uses_cores
        if spaces.agent_ids.take_turns:
            self.defers_outcomes, self.steps_per_action = True, spaces.num_agents
        whole = team_spaces(spaces)
        self._names = {leaf.path[0]: leaf.name for leaf in whole.leaves}
        self._action_dtype = whole.packed(whole.no_action(1)).dtype
        self._latest: Arrays = {}  # as the teams gave them
        self._ended = np.zeros(teams.size, bool)
        self._held: Arrays = {}  # last actions' OUTCOMES and final observations, [B, ...]

    def reset(self, seed: int) -> Arrays:
        self._ended = np.zeros(self.teams.size, bool)
        if self._held:
            self._held[OUTCOMES][:, ABSENT] = True
        return self._seated(self.teams.reset(seed))

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        waiting = None if waiting is None else waiting[:: len(self.agent_names)]
        teams = self.teams.step(self._joined(actions), waiting)
        idle, self._ended = (
            self._ended if waiting is None else self._ended | waiting,
            teams.terminated,
        )
        arrays, outcomes = self._seated(teams.observations), self._of_agents(OUTCOMES).copy()
        if not self.defers_outcomes and (outcomes[:, REWARD] * outcomes[:, ABSENT]).any():
            self._held = {k: v.copy() for k, v in (arrays | {OUTCOMES: outcomes}).items()}
            self._held[OUTCOMES][:, ABSENT] = True
            self.defers_outcomes, self.corrections = True, self.corrections + 1

        restarted, final = self._hold_last_actions(arrays, outcomes) if self._held else (None, None)
        terminated, truncated, absent = (outcomes[:, TERMINATED:] != 0).T
        pending = absent & (self._of_agents(ACTS)[:, 0] == 0) if self.defers_outcomes else None
        reward = np.where(absent, 0, outcomes[:, REWARD])
        by_env = teams._replace(report=self._report(teams), absent=idle)
        step = Step(arrays, reward, terminated, truncated, None, restarted, final)
        return step._replace(absent=absent, pending=pending, by_env=by_env)

    def close(self) -> None:
        self.teams.close()

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        return self.teams.call(name, *arguments, **keywords)

    def get_attr(self, name: str) -> list[Any]:
        return self.teams.get_attr(name)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self.teams.set_attr(name, values)

    def restore_changes(self, changes: Sequence[Change]) -> None:
        self.teams.restore_changes(changes)

    def expect_checkpoints(self) -> None:
        self.teams.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        saved = self.teams.state_dict()
        return saved and saved | {"latest": self._latest, "held": self._held}

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        """The teams' own observations tell more than the agents' do of where they stood."""
        self._held, self._latest = saved["held"], saved["latest"]
        self._ended = np.array(saved["ended"])
        self.defers_outcomes |= bool(self._held)
        self.teams.load_state_dict(saved, self._latest, returns)

    def _hold_last_actions(self, arrays: Arrays, outcomes: ndarray) -> tuple[Any, Any]:
        """Edits a step's answers. Returns its `restarted` and `final`, for agents that are back."""
        held, is_over = self._held[OUTCOMES], self._ended.repeat(len(self.agent_names))
        is_held = held[:, ABSENT] == 0
        held[is_held, REWARD] += outcomes[is_held, REWARD]
        leaves = outcomes[:, [TERMINATED, TRUNCATED]].any(1) & ~is_over
        for name, array in (arrays | {OUTCOMES: outcomes}).items():
            self._held[name][leaves] = array[leaves]
        outcomes[leaves] = 0, False, False, True

        is_back = is_held & (self._of_agents(ACTS)[:, 0] != 0)
        settled = is_back | (is_held & is_over)
        outcomes[settled], held[settled, ABSENT] = held[settled], True
        final = {name: array.copy() for name, array in arrays.items()}
        for name, array in arrays.items():
            final[name][settled] = self._held[name][settled]
            array[is_over] = final[name][is_over]
        return (is_back, final) if is_back.any() else (None, None)

    def _report(self, teams: Step) -> ndarray | None:
        """Where agents take turns, it ends with each one's return."""
        if RETURNS not in self._names or not (teams.report is not None or self._ended.any()):
            return teams.report
        own = np.full((self.teams.size, LOGGED), np.nan) if teams.report is None else teams.report
        return np.hstack([own, self._latest[self._names[RETURNS]]])

    def _of_agents(self, key: str) -> ndarray:
        return self._latest[self._names[key]].reshape(self.size, -1)

    def _joined(self, actions: ndarray) -> ndarray:
        """Packed actions [envs * N, ...] -> [envs, ...]: all agents' choices, then their floats."""
        envs, choices = self.teams.size, len(self._spaces.start)
        rows = actions.reshape(envs, len(self.agent_names), -1).astype(self._action_dtype)
        return np.hstack(
            [rows[..., :choices].reshape(envs, -1), rows[..., choices:].reshape(envs, -1)]
        )

    def _seated(self, observations: Arrays) -> Arrays:
        self._latest, arrays = observations, {}
        for leaf in self._spaces.leaves:
            rows = observations[self._names[leaf.name]]
            rows = rows.repeat(len(self.agent_names) // rows.shape[1], 1)  # all see the one state
            arrays[leaf.name] = rows.reshape(self.size, *leaf.shape)
        if "action_mask" in observations:
            arrays["action_mask"] = observations["action_mask"].reshape(self.size, -1).copy()
        return arrays
