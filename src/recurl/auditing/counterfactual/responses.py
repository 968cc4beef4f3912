"""Compares replays with the control, pair by pair, at one operation of the loss."""

import numpy as np
from numpy import ndarray

from recurl.auditing.counterfactual.pairings import Key, Operation, Record

ROUNDING = 2e-6
"""Of the largest target. Rescaled targets are allowed ten times as much."""
MIXED = 0.02
LINES = 200


class Paired:
    """Every pair that one operation made, in all of the control replay's passes."""

    def __init__(self, key: Key, control: Record) -> None:
        self.key = key
        self._sizes = {i: len(p.pairs[key].live) for i, p in enumerate(control) if key in p.pairs}
        self.operation: Operation = control[min(self._sizes)].operations[key]
        ends = np.cumsum(list(self._sizes.values())).tolist()
        self._passes = [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]
        self._prediction, self._target = self._values(control, 0), self._values(control, 1)
        self.live = self._values(control, 2) > 0
        self.own = self.foreign = self.mixed = np.zeros_like(self.live)
        """Whether the prediction depends on marked episodes alone, on others alone, or on both."""

    @property
    def has_real_targets(self) -> bool:
        """Whether they are targets that are neither a mask nor one number for all."""
        values = np.unique(self._target[self.live])
        return self.operation.has_clear_target and len(values[values != 0]) > 1

    @property
    def spans_episodes(self) -> bool:
        return any(self.own[part].any() and self.foreign[part].any() for part in self._passes)

    def targets(self, replay: Record) -> ndarray:
        return self._values(replay, 1)

    def moves(self, replay: Record) -> ndarray:
        """Whether each prediction is another in `replay`."""
        prediction = self._values(replay, 0)
        return (prediction != self._prediction) & ~np.isnan(prediction)

    def stays(self, replay: Record) -> ndarray:
        return self._values(replay, 0) == self._prediction

    def label(self, marked: Record, others: Record) -> None:
        """From replays with other observations in the marked episodes, and in all the rest."""
        self.mixed = self.live & self.moves(marked) & self.moves(others)
        for part in self._passes:
            # Rows that mix episodes, or a replay that has drawn others, leave nothing to trust.
            if self.mixed[part].sum() > MIXED * self.live[part].sum():
                self.live = self.live & (np.arange(len(self.live)) < part.start)
                break
        self.own = self.live & self._moves_clearly(marked) & self.stays(others)
        self.foreign = self.live & self._moves_clearly(others) & self.stays(marked)

    def change(self, replay: Record, before: Record | None = None) -> ndarray:
        """How far each target moves from the control's or `before`'s; NaN if predictions do."""
        prediction, target = self._prediction, self._target
        if before is not None:
            prediction, target = self._values(before, 0), self._values(before, 1)
        with np.errstate(invalid="ignore"):
            change = self._values(replay, 1) - target
        change[~self.live | (self._values(replay, 0) != prediction) | np.isinf(change)] = np.nan
        change[np.abs(change) <= ROUNDING * _largest(target)] = 0
        return change

    def response(self, replay: Record, suspects: ndarray) -> ndarray:
        """`change`, without the shift and scale that normalising a batch gives to all of it.

        These are estimated from the pairs that are no `suspects`. NaN where they cannot be.
        """
        change, target = self.change(replay), self._target
        witnesses = ~np.isnan(change) & ~suspects & (target != 0)
        untouched = witnesses & (self._values(replay, 1) == target)
        for part in self._passes:
            # No rescaling leaves so many targets equal to the bit, and moves others by more.
            if untouched[part].sum() < max(witnesses[part].sum() / 4, 3):
                change[part] = _without_rescaling(target[part], change[part], suspects[part])
        return change

    def _moves_clearly(self, replay: Record) -> ndarray:
        """A prediction that moves by no more than rounding can also stay by chance."""
        prediction = self._values(replay, 0)
        return self.moves(replay) & ~np.isclose(prediction, self._prediction, 5 * ROUNDING, 1e-6)

    def _values(self, replay: Record, column: int) -> ndarray:
        parts = []
        for number, size in self._sizes.items():
            pairs = replay[number].pairs.get(self.key) if number < len(replay) else None
            is_alike = pairs is not None and len(pairs.live) == size
            parts.append(pairs[column] if pairs and is_alike else np.full(size, np.nan))
        return np.concatenate(parts).astype(float)


def _without_rescaling(target: ndarray, change: ndarray, suspects: ndarray) -> ndarray:
    known, still = ~np.isnan(change), change == 0
    counted = known & ~(still & (target == 0))  # a mask keeps zeros whatever the scale
    witnesses = counted & ~suspects
    if is_alone := witnesses.sum() < 5:  # the batch is one episode, or nearly
        witnesses = counted
    if len(change) < 2 or still[witnesses].all():  # a pair by itself was not normalised
        return change
    tolerance = 10 * ROUNDING * _largest(target[known])
    if not np.ptp(target) and suspects[known].all():  # one return for the whole episode
        return change
    line = _common_line(target[witnesses], change[witnesses], tolerance)
    if line is None:
        return change if still.any() else np.full_like(change, np.nan)
    rest = change - (line[0] * target + line[1])
    rest[still | (np.abs(rest) <= tolerance)] = 0
    return np.where(suspects | still, rest, np.nan) if is_alone else rest


def _common_line(x: ndarray, y: ndarray, tolerance: float) -> tuple[float, float] | None:
    """The slope and offset that fit the most points exactly, if that is more than chance."""
    x, distinct = np.unique(x, return_index=True)
    step = len(x) // 1000 + 1
    x, y = x[::step], y[distinct][::step]
    if len(x) < 4:
        return None
    a, b = np.random.default_rng(0).integers(len(x), size=(2, LINES))
    a, b = a[a != b], b[a != b]
    slopes = (y[a] - y[b]) / (x[a] - x[b])
    misses = y - y[a, None] - slopes[:, None] * (x - x[a, None])
    fitted = max(np.abs(misses) <= tolerance, key=np.count_nonzero)
    if fitted.sum() < max(4, 0.15 * len(x)) or np.ptp(x[fitted]) < 100 * tolerance:
        return None
    slope, offset = np.polyfit(x[fitted], y[fitted], 1)
    return slope, offset


def _largest(values: ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
