"""The source that steps parallel envs. Its columns are agents, and its episodes are teams'."""

from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.adapters.pettingzoo.batch import MultiAgentEnvs
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.experience.collector import Collector
from recurl.experience.figures import Figures
from recurl.experience.position import Position
from recurl.experience.source import Episode


def collector_for(
    envs: EnvBatch, spaces: Spaces, rng: np.random.Generator, log_info: tuple[str, ...]
) -> Collector:
    if isinstance(envs, MultiAgentEnvs):
        return TeamCollector(envs, spaces, rng, log_info)
    return Collector(envs, spaces, rng, log_info)


class TeamCollector(Collector):
    """An episode's return is the sum over its agents, and its length counts steps of the env."""

    envs: MultiAgentEnvs
    _figures: "_Scores"

    def __init__(
        self,
        envs: MultiAgentEnvs,
        spaces: Spaces,
        rng: np.random.Generator,
        log_info: tuple[str, ...] = (),
    ) -> None:
        super().__init__(envs, spaces, rng, log_info)
        self.seats, self._figures = len(envs.agents), _Scores(log_info, envs.teams.size)

    def running(self, position: Position) -> tuple[ndarray, ndarray]:
        return self._figures.returns, self._figures.lengths

    def expect_checkpoints(self) -> None:
        if self.position is None:
            self.envs.keep_journal()

    def _add_episodes(self, of_agents: list[Episode]) -> None:
        self._episodes += self._figures.take_episodes()

    def _name(self, column: int) -> str:
        return f"Env {column // self.seats}, {self.envs.agents[column % self.seats]}"


class _Scores(Figures):
    """Reads the teams' part of each step."""

    def __init__(self, keys: tuple[str, ...], envs: int) -> None:
        super().__init__(keys, envs)
        self.returns, self.lengths = np.zeros(envs), np.zeros(envs, int)
        self._ended: list[Episode] = []

    def restart(self) -> None:
        super().restart()
        self.returns[:] = self.lengths[:] = 0

    def add(self, step: Step, valid: ndarray) -> dict[int, dict[str, Any]]:
        assert step.teams is not None
        assert step.absent is not None
        teams, has_played = step.teams, (valid & ~step.absent).reshape(len(self.returns), -1).any(1)
        returns, lengths = teams.observations["return"], teams.observations["length"].astype(int)
        for env, fields in super().add(teams, has_played).items():
            totals = float(returns[env]), int(lengths[env])
            self._ended.append(Episode(env, *totals, teams.success.get(env), **fields))
        self.returns, self.lengths = (np.where(teams.terminated, 0, x) for x in (returns, lengths))
        return {}

    def take_episodes(self) -> list[Episode]:
        episodes, self._ended = self._ended, []
        return episodes
