"""A rank's own rollouts."""

from collections.abc import Callable

import numpy as np

from recurl.agents.metrics import RECENT_EPISODES, Tracker
from recurl.agents.ranks import Ranks
from recurl.experience.collector import Collector
from recurl.experience.source import Episode, SourceWrapper, Totals, summed
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy


class OwnEnvs(SourceWrapper):
    """Steps the envs from `offset` on. Its episodes are the newest of all ranks."""

    def __init__(self, group: Ranks, own: Collector, offset: int, tracker: Tracker) -> None:
        super().__init__(own)
        self._group, self._own, self._offset, self._tracker = group, own, offset, tracker
        self._episodes: list[Episode] = []

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_info(self) -> Totals:
        own = self._own.take_info()
        return summed(self._group.gather(own)) if own else own

    def around(self, policy: Policy, collect: Callable[[], Trajectory]) -> Trajectory:
        group, shared = self._group, self._own.rng.bit_generator
        if group.size > 1 and (buffers := dict(policy.network.named_buffers())):
            for name, value in group.gather(buffers)[0].items():  # batch norm's would drift apart
                buffers[name].copy_(value)
        # The agent's generator must stay in step, so each rank acts from a stream of its own.
        stream = np.random.default_rng([int(self._own.rng.integers(2**62)), group.rank])
        in_step, shared.state = shared.state, stream.bit_generator.state
        try:
            rollout = collect()
        finally:
            shared.state = in_step
        self._share_episodes(rollout)
        return rollout

    def _share_episodes(self, rollout: Trajectory) -> None:
        """In the order of time, as one process has them: the newest decide when to stop."""
        ended = [[self._offset + env, *rest] for env, *rest in self._own.take_episodes()]
        rows = (rollout.terminated | rollout.truncated).nonzero()[:, 0].tolist()
        if len(rows) != len(ended):  # a team's flags end its agents, not its episodes
            rows = np.linspace(0, len(rollout.valid), len(ended)).tolist()
        own = list(map(list, zip(rows, ended, strict=True)))[-RECENT_EPISODES:]
        parts = self._group.gather([len(ended), own])
        timed = sorted((pair for _, part in parts for pair in part), key=lambda pair: pair[0])
        self._episodes += [Episode(*fields) for _, fields in timed]
        self._tracker.episodes += sum(count for count, _ in parts) - len(timed)
