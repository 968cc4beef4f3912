"""Could these rows be consecutive steps of one episode?

Observations repeat, so a row stands for a set of steps, and the sets are intersected along the
sequence. A sequence is wrong only if no reading of it is right.
"""

from collections.abc import Callable
from dataclasses import dataclass

from numpy import ndarray

from recurl.auditing.labelling.matching import Steps, Table, as_steps
from recurl.auditing.labelling.timeline import Timeline

DISCRETE = 0.3
"""With this share of repeats among the rows seen, any row may also be one that was not seen."""


@dataclass(frozen=True)
class Progress:
    """How far rows could be followed."""

    in_order: int
    across_episodes: int
    """The same, if an episode's end may be followed by any episode's start."""
    at: Steps
    """Where the last row in order can be."""


class Order:
    def __init__(self, timeline: Timeline, table: Table) -> None:
        steps = timeline.steps
        self.table = table
        self.firsts = as_steps(step.index for step in steps if step.first)
        self.finals = as_steps(step.index for step in steps if step.final)
        self.ends = as_steps(step.index for step in steps if step.last) | self.finals
        everything = (1 << len(steps)) - 1
        self.unseen = everything & ~table.steps
        lane_starts = as_steps(lane.steps[0].index for lane in timeline.lanes)
        self._continuing = everything & ~self.firsts & ~lane_starts
        self._skippable = (self.unseen | self.finals) & self._continuing

    def candidates(self, row: ndarray) -> Steps:
        """The steps known to have this row, and those of which nobody knows the row."""
        found = self.table.find(row)
        if found and not found & (found - 1) and self.table.repeats < DISCRETE:
            return found
        return found | self.unseen

    def is_certain(self, row: ndarray) -> bool:
        return self.table.find(row).bit_count() == 1 and self.table.repeats < DISCRETE

    def follow(
        self, rows: ndarray, start: Steps = -1, rejoin: Callable[[int], Steps] = lambda i: 0
    ) -> Progress:
        """Follows `rows` from the steps in `start`. `rejoin(i)` may vouch for steps at row i."""
        clean, crossed = self.candidates(rows[0]) & start, 0
        in_order, at = int(bool(clean)), clean
        for i in range(1, len(rows) if clean else 0):
            here = self.candidates(rows[i])
            # A row that is only known not to be another step is too little to convict on.
            ended = (clean | crossed) & self.ends & (self.table.steps if i == 1 else -1)
            crossed = (self._next(crossed) | (self.firsts if ended else 0)) & here
            if in_order == i:
                clean = self._next(clean) & here or rejoin(i) & here
                in_order, at = (i + 1, clean) if clean else (in_order, at)
            if not clean and not crossed:
                return Progress(in_order, i, at)
        return Progress(in_order, len(rows) if in_order else 0, at)

    def _next(self, steps: Steps) -> Steps:
        following = (steps << 1) & self._continuing
        # Adding carries a bit to the end of a run of steps that the learner may leave out.
        past_gaps = (self._skippable + (following & self._skippable)) & ~self._skippable
        return following | (past_gaps & self._continuing)
