"""Adds up the figures that envs report of themselves."""

import logging
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.vector.base import Step
from recurl.experience.source import Totals

logger = logging.getLogger("recurl")


class Figures:
    """The keys of `log_info`, over each env's episode and over all steps since the last `take`."""

    def __init__(self, keys: tuple[str, ...], envs: int) -> None:
        self.keys, self._unseen, self._has_ended = keys, set(keys), False
        self._episodes, self._all = np.zeros((envs, 2, len(keys))), np.zeros((2, len(keys)))

    def restart(self) -> None:
        self._episodes[:] = 0

    def add(self, step: Step, valid: ndarray) -> dict[int, dict[str, Any]]:
        """Counts the `valid` envs' step. Returns further fields for the `Episode`s that it ends."""
        if step.info is not None:
            is_there = valid[:, None] & ~np.isnan(step.info)
            added = np.stack([np.where(is_there, step.info, 0), is_there], 1)
            self._episodes += added
            self._all += added.sum(0)
        ended = ((step.terminated | step.truncated) & valid).nonzero()[0].tolist()
        fields = {
            env: {
                "env_return": (step.env_returns or {}).get(env),
                "info": self._taken(self._episodes[env]) or None,
            }
            for env in ended
        }
        self._has_ended |= bool(ended)
        return fields

    def take(self) -> Totals:
        totals = self._taken(self._all)
        self._unseen -= {key for key, (_, steps) in totals.items() if steps}
        while self._unseen and self._has_ended:  # some keys come only with an episode's last step
            logger.warning("log_info has %r, but no step's info has had it.", self._unseen.pop())
        return totals

    def _taken(self, sums: ndarray) -> Totals:
        columns = zip(self.keys, *sums.tolist(), strict=True)
        sums[:] = 0
        return {key: (total, int(steps)) for key, total, steps in columns}
