"""Metrics that are the same on all ranks."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from recurl.agents.metrics import Metrics, Tracker


class SharedTracker(Tracker):
    """Means over all ranks' steps. They are exchanged only when someone asks for them."""

    def __init__(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._sum = sum_over_ranks
        self._steps: defaultdict[str, list[int]] = defaultdict(list)

    def add_means(self, means: Metrics, valid: Tensor | None) -> None:
        steps = 1 if valid is None else int(valid.sum())
        for name in means:
            self._steps[name].append(steps)
        super().add_means(means, valid)

    def report(self) -> Metrics:
        means, steps = ([x for xs in d.values() for x in xs] for d in (self._means, self._steps))
        agreed = iter(self._agree(means, steps))
        for values in self._means.values():
            values[:] = [next(agreed) for _ in values]
        self._steps.clear()
        return super().report()

    def _agree(self, means: list[float], steps: list[float] | list[int]) -> list[float]:
        table = torch.tensor([means, steps], dtype=torch.float64)
        table[0] *= table[1]
        sums, counts = self._sum(table)
        return (sums / counts.clamp(min=1)).tolist()
