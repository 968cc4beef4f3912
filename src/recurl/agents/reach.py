"""Notices rewards that come later than the gradient can reach."""

import logging
import statistics
from collections.abc import Collection
from typing import Any

import numpy as np

from recurl.experience.source import Episode
from recurl.experience.trajectory import Trajectory
from recurl.settings import ActorCriticSettings, BCSettings, Settings

logger = logging.getLogger("recurl")

ENOUGH_EPISODES = 4
_RARELY = 8  # steps for each piece of news


class LateRewards:
    """Warns once if episodes outlast the gradient's reach, and little is paid before their end.

    That is so if the last steps' rewards outweigh all others, or if news is rarer than once in a
    reach. News is a positive reward, or a changed one: a steady cost of living tells nothing.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._totals = np.zeros(5)

    def look(
        self,
        rollout: Trajectory,
        recent: Collection[Episode],
        settings: Settings,
        reach: int | None,
    ) -> None:
        if self._has_warned or reach is None or settings.core == "none":
            return
        if isinstance(settings, BCSettings):  # it has a label at every step
            return
        self._totals += _count(rollout)
        episodes, steps, news, paid_last, paid = self._totals
        if episodes < ENOUGH_EPISODES or not recent:
            return
        self._totals[:] = 0
        length = statistics.median_low(episode.length for episode in recent)
        if length > reach and (news * reach < steps or 2 * paid_last > paid):
            self._has_warned = True
            logger.warning(
                "Episodes last about %d steps and their reward comes late, but gradient flows back "
                "through only %d. If the reward depends on something seen earlier than that, "
                "raise %s above the episodes' length.",
                length,
                reach,
                _limits(settings, length),
            )


def is_sparse(rollout: Trajectory) -> bool:
    """Whether the rewards at episodes' ends outweigh all others, or gains come, but rarely."""
    _, steps, news, paid_last, paid = _count(rollout)
    return 2 * paid_last > paid or (news * _RARELY < steps and bool((rollout.reward > 0).any()))


def _count(rollout: Trajectory) -> list[Any]:
    reward, valid = rollout.reward.numpy(force=True), rollout.valid.numpy(force=True)
    is_last = (rollout.terminated | rollout.truncated).numpy(force=True)
    is_inner, size = valid & ~is_last, np.abs(reward)
    is_news = is_inner & (reward > 0)
    is_news[1:] |= is_inner[1:] & is_inner[:-1] & (reward[1:] != reward[:-1])
    return [*map(np.count_nonzero, (is_last, valid, is_news)), size[is_last].sum(), size.sum()]


def _limits(settings: Settings, length: int) -> str:
    names = ["rollout_length"] * isinstance(settings, ActorCriticSettings) + ["bptt_length"]
    return " and ".join(name for name in names if (getattr(settings, name) or length) < length)
