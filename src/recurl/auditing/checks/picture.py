"""Chooses the column of a measured batch that makes the most telling gradient map."""

import numpy as np

from recurl.auditing.labelling.actors import Actors
from recurl.auditing.labelling.order import Order
from recurl.auditing.maps import GradientMap
from recurl.auditing.trace import Network, Sample

WIDEST_DIAGONAL = 32


def best_map(
    samples: list[Sample], actors: Actors, orders: dict[Network, Order | None]
) -> GradientMap | None:
    maps = [
        found
        for sample in samples
        for found in _maps(sample, actors, orders.get(sample.steps[0][0].network))
    ]
    return max(maps, key=_interest, default=None)


def _maps(sample: Sample, actors: Actors, order: Order | None) -> list[GradientMap]:
    def starts_episode(position: int, column: int) -> bool:
        call, t = sample.steps[position]
        if len(call.x) == 1 and (call, column) in actors.steps:
            return actors.steps[call, column].first
        found = order.table.find(call.x[t, column]) if order else 0
        if order is None or not found & order.firsts:
            return bool(call.resets[t, column])
        fresh = call.resets[t, column] or (t == 0 and not call.start[column].any())
        return not found & ~order.firsts or bool(fresh)

    width = min(sample.size.shape[2], WIDEST_DIAGONAL)
    if len(sample.steps) == 1:  # a batch of single steps: each loss reaches its own input only
        starts = [column for column in range(width) if starts_episode(0, column)]
        return [
            GradientMap(np.diag(sample.size[0, 0, :width]).tolist(), list(range(width)), starts)
        ]
    positions = range(len(sample.steps))
    return [
        GradientMap(
            sample.size[:, :, column].tolist(),
            sample.loss_steps,
            [position for position in positions if starts_episode(position, column)],
        )
        for column in range(width)
    ]


def _interest(found: GradientMap) -> tuple[bool, bool, int]:
    """A leak first, then an episode start among the loss steps, then the most gradient shown."""
    rows, inputs = np.array(found.size).nonzero()
    steps = np.array(found.loss_steps)[rows]
    episode = np.searchsorted(found.episode_starts, [inputs, steps], side="right")
    shown = len(rows) and any(steps.min() < start <= steps.max() for start in found.episode_starts)
    return bool((episode[0] < episode[1]).any()), bool(shown), len(rows)
