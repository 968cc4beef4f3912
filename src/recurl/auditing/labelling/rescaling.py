"""Undoes a running normaliser, whose statistics moved between acting and learning.

Whatever its statistics, it shifts and scales each feature, which leaves the shape of a few
consecutive observations as it was. Finding that shape among the steps played gives the map back.
"""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

SPAN = 4
TRIES = 8
CELLS = 2_000_000
"""At most this many recorded numbers are searched."""


class Rescaling:
    def __init__(self, played: ndarray) -> None:
        """`played` [N, F] holds the envs' observations, each env's in order."""
        played = played[: max(CELLS // played.shape[1], SPAN)].astype(float)
        self._runs = sliding_window_view(played, min(SPAN, len(played)), axis=0)  # [n, F, SPAN]
        self._shapes = _shape(self._runs).reshape(len(self._runs), -1)
        self._sizes = np.square(self._shapes).sum(1)

    def fit(self, sequences: Iterable[ndarray]) -> tuple[ndarray, ndarray] | None:
        """The scale and shift [F] that turn one loss's `sequences` [n, F] into observations."""
        runs = [
            rows[first : first + SPAN].T.astype(float)
            for rows in sequences
            for first in range(0, len(rows) - SPAN + 1, SPAN)
        ]
        pairs = [
            (run, found)
            for run in runs[:: len(runs) // TRIES + 1]
            if (found := self._find(run)) is not None
        ]
        if not pairs:
            return None
        seen, played = (np.concatenate(side, axis=1) for side in zip(*pairs, strict=True))
        spread = seen.std(1)
        scale = np.divide(played.std(1), spread, out=np.ones_like(spread), where=spread > 0)
        return scale, played.mean(1) - scale * seen.mean(1)

    def _find(self, run: ndarray) -> ndarray | None:
        """The only run of observations that has the shape of `run` [F, SPAN]."""
        if run.shape != self._runs.shape[1:] or not np.isfinite(run).all():
            return None
        shape = _shape(run).ravel()
        distance = self._sizes - 2 * self._shapes @ shape + shape @ shape
        alike = np.flatnonzero(distance < 1e-8 * (shape @ shape))
        return self._runs[alike[0]] if len(alike) == 1 else None


def _shape(runs: ndarray) -> ndarray:
    centred = runs - runs.mean(-1, keepdims=True)
    return centred / (centred.std(-1, keepdims=True) + 1e-12)
