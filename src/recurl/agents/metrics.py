"""What training reports after each update."""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from recurl.experience.source import Episode, Totals, agent_means, means
from recurl.ops.means import masked_means

Metrics = dict[str, float]

RECENT_EPISODES = 20


class Tracker:
    """Averages per-step values over an update, and returns over the recent episodes."""

    def __init__(self) -> None:
        self.episodes = 0
        self.recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._means: defaultdict[str, list[float]] = defaultdict(list)
        self._info: Metrics = {}

    def add(self, valid: Tensor | None = None, /, **values: Tensor | float) -> Metrics:
        """Records numbers, or the means of [T, B] `values` over the `valid` steps; returns them."""
        if valid is None:
            found = [float(value) for value in values.values()]
        else:
            found = masked_means(list(values.values()), valid)  # type: ignore[arg-type]
        named = dict(zip(values, found, strict=True))
        self.add_means(named, valid)
        return named

    def add_means(self, means: Metrics, valid: Tensor | None) -> None:
        """Records what are means over the `valid` steps already."""
        for name, mean in means.items():
            self._means[name].append(mean)

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        episodes = list(episodes)
        self.episodes += len(episodes)
        self.recent += episodes

    def add_info(self, totals: Totals) -> None:
        self._info = {f"info/{key}": mean for key, mean in means(totals).items()}

    def has_reached(self, target: float | None) -> bool:
        """Whether the mean return of the last 20 episodes is at least `target`."""
        if target is None or len(self.recent) < RECENT_EPISODES:
            return False
        return statistics.fmean(episode.reward for episode in self.recent) >= target

    def report(self) -> Metrics:
        """The metrics since the last report. Those of episodes appear once one has ended."""
        metrics: Metrics = {"episodes": self.episodes}
        if self.recent:
            metrics["return"] = statistics.fmean(episode.reward for episode in self.recent)
            metrics["length"] = statistics.fmean(episode.length for episode in self.recent)
        if successes := [e.success for e in self.recent if e.success is not None]:
            metrics["success"] = statistics.fmean(successes)
        if own := [e.env_return for e in self.recent if e.env_return is not None]:
            metrics["env_return"] = statistics.fmean(own)
        metrics |= {f"return/{name}": mean for name, mean in agent_means(self.recent).items()}
        metrics |= self._info | {name: statistics.fmean(xs) for name, xs in self._means.items()}
        self._means.clear()
        self._info = {}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        recent = [list(episode._replace(info=None)) for episode in self.recent]
        return {"episodes": self.episodes, "recent": recent}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.episodes = saved["episodes"]
        self.recent = deque((Episode(*fields) for fields in saved["recent"]), RECENT_EPISODES)
