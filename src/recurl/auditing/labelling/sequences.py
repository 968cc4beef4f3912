"""Reads a learner's chain as steps that were played: where it starts, jumps, or is padded."""

import functools
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.chains import Chain
from recurl.auditing.labelling.entries import Entry, Jump, Padding, Sources
from recurl.auditing.labelling.matching import Order, Progress, Steps, Table, earliest
from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.trace import close

ENOUGH_MISFITS = 6
"""Resets that fit no episode's start. One shift must explain these, and all the others too."""


class Reader:
    def __init__(self, timeline: Timeline, order: Order, sources: Sources) -> None:
        self._timeline, self.order, self._sources = timeline, order, sources
        self.entries: list[Entry] = []
        self._rows = self.recognised = 0
        """Rows that a loss reads and that equal a recorded step's. Repeats count in neither."""

    @property
    def share(self) -> float:
        return self.recognised / max(self._rows, 1)

    def read(self, chain: Chain, rows: ndarray) -> None:
        """`rows` [n, K] tell the chain's steps: its inputs, or the observations behind them."""
        order, entry = self.order, Entry(chain.links[0].call, chain=chain, rows=rows)
        self.entries.append(entry)
        counted = chain.direct & ~np.r_[False, close(rows[1:], rows[:-1])]
        self._rows += int(counted.sum())
        self.recognised += sum(bool(order.table.find(row)) for row in rows[counted])

        progress = order.follow(rows, rejoin=self._rejoin(chain))
        if progress.in_order == 1 < len(rows) and (
            final := self._final_before_a_start(chain, rows)
        ):
            words = f"the final observation, {final}, is followed by an episode's start"
            entry.jump = Jump(chain.links[1].call, words, into_next_episode=True)
            return
        if progress.in_order < len(rows) and (skip := self._left_padding(chain, rows, progress)):
            if chain.direct[:skip].any() and skip > 1:
                entry.padding = _padding(rows, 0, skip)
            chain, rows = chain.part(skip), rows[skip:]
            progress = order.follow(rows, rejoin=self._rejoin(chain))

        tail = _run_length(rows[::-1])
        never_seen = tail > 1 and not order.table.find(rows[-1]) and self._saw_most_values()
        if progress.in_order == len(rows) and not never_seen:
            self._read_start(entry, chain, rows, progress)
        elif progress.across_episodes == len(rows) and not never_seen:
            entry.jump = self._jump(chain, rows, progress, into_next_episode=True)
        elif tail > 1 and max(progress.in_order, progress.across_episodes) >= len(rows) - tail - 1:
            entry.padding = _padding(rows, len(rows) - tail, tail)
        else:
            entry.jump = self._jump(chain, rows, progress, into_next_episode=False)

    def _read_start(self, entry: Entry, chain: Chain, rows: ndarray, progress: Progress) -> None:
        order = self.order

        def can_start_at(steps: Steps) -> bool:
            if not order.candidates(rows[0]) & ~steps:
                return True
            return order.follow(rows, steps, self._rejoin(chain)).in_order == len(rows)

        entry.can_start_at, entry.candidates = can_start_at, order.table.find(rows[0])
        entry.ends_on_final = not progress.at & ~(order.finals & order.table.steps)
        if chain.start is not None and entry.candidates & ~order.finals:
            entry.source = self._sources.of(chain.start, near=earliest(entry.candidates))

    def _final_before_a_start(self, chain: Chain, rows: ndarray) -> Step | None:
        """The actor never read a final observation, so only the env's own record tells it."""
        call, column, t = chain.links[0]
        seen = (call.x if call.observations is None else call.observations)[t, column]
        found = self._finals.find(seen) if seen.any() else 0
        if found.bit_count() != 1 or self.order.table.find(rows[0]):
            return None
        starts = self.order.follow(rows[1:], self.order.firsts).in_order == len(rows) - 1
        return self._timeline.steps[earliest(found)] if starts else None

    @functools.cached_property
    def _finals(self) -> Table:
        finals = (step for step in self._timeline.steps if step.final)
        rows = {step.index: step.observation for step in finals if step.observation is not None}
        return Table(rows if len({len(row) for row in rows.values()}) == 1 else {})

    def _rejoin(self, chain: Chain) -> Callable[[int], Steps]:
        """Whatever came before, a call that starts from the actor's own state starts well."""

        def steps(i: int) -> Steps:
            call, column, t = chain.links[i]
            return 0 if t else self._sources.entering(call.start[column])

        return steps

    def _saw_most_values(self) -> bool:
        order = self.order
        return (
            order.table.repeats < 0.01 or order.table.steps.bit_count() > order.unseen.bit_count()
        )

    def _left_padding(self, chain: Chain, rows: ndarray, progress: Progress) -> int:
        """How many copies of one row stand before an episode's first step."""
        order, run = self.order, _run_length(rows)
        unknown = not order.table.find(rows[0])
        unread = not chain.direct[0] and (run > 1 or not order.is_certain(rows[0]))
        if unknown or unread or (run > 1 and progress.across_episodes < len(rows)):
            for skip in range(min(run, len(rows) - 1), max(run - 4, 0), -1):
                if order.follow(rows[skip:], order.firsts).in_order == len(rows) - skip:
                    return skip
        return 0

    def _jump(
        self, chain: Chain, rows: ndarray, progress: Progress, into_next_episode: bool
    ) -> Jump | None:
        order, steps = self.order, self._timeline.steps
        at = progress.in_order if into_next_episode else progress.across_episodes
        before, after = (order.table.find(row) for row in rows[max(at - 1, 0) : at + 1][[0, -1]])
        if at > 1 and not before and after and (leak := self._past_a_final(chain, rows, at)):
            return leak
        if not at or not after or not (into_next_episode or before):
            # Rows that nobody knows prove nothing; the others may.
            rest = max(at, 1) + _run_length(rows[max(at, 1) :]) * (not after)
            return self._jump_in_rest(chain.part(rest), rows[rest:])
        before = (progress.at if at == progress.in_order else 0) or before
        after = (after & order.firsts if into_next_episode else 0) or after
        words = f"{steps[earliest(before)]} is followed by {steps[earliest(after)]}"
        if cut_at := steps[earliest(after)].cut_at if into_next_episode else None:
            words += f", which the reset() at {cut_at} began before any flag was set"
        if is_junction := _is_junction(chain, at):
            words += f", in the state made at {chain.links[at - 1].call.stack[-1]}"
        filler = None
        if _run_length(rows[at:]) == len(rows) - at:
            filler = rows[at]
        elif _run_length(rows) >= at:
            filler = rows[0]
        certain = all(map(order.is_certain, rows[at - 1 : at + 1]))
        certain |= is_junction and not into_next_episode
        return Jump(chain.links[at].call, words, into_next_episode, is_junction, certain, filler)

    def _past_a_final(self, chain: Chain, rows: ndarray, at: int) -> Jump | None:
        """An episode's last step, a row that the actor never read, and another episode's step."""
        order, steps = self.order, self._timeline.steps
        if not (order.is_certain(rows[at - 2]) and order.is_certain(rows[at])):
            return None
        last, later = (steps[earliest(order.table.find(rows[i]))] for i in (at - 2, at))
        if not last.last or later.t > 1:
            return None
        words = f"{last} and its final observation are followed by {later}"
        return Jump(chain.links[at].call, words, into_next_episode=True)

    def _jump_in_rest(self, chain: Chain, rows: ndarray) -> Jump | None:
        known = [i for i, row in enumerate(rows) if self.order.table.find(row)]
        if len(known) < 2:
            return None
        chain, rows = chain.part(known[0]), rows[known[0] :]
        progress = self.order.follow(rows, rejoin=self._rejoin(chain))
        at = progress.across_episodes
        if at < len(rows) and all(self.order.table.find(row) for row in rows[at - 1 : at + 1]):
            return self._jump(chain, rows, progress, into_next_episode=False)
        return None


def _padding(rows: ndarray, first: int, count: int) -> Padding:
    words = f"rows {first} to {first + count - 1} of a sequence of {len(rows)}"
    return Padding(count, words, rows[first])


def _is_junction(chain: Chain, at: int) -> bool:
    """Whether a new sequence begins here, rather than the next turn of a step loop."""
    before, after = chain.links[at - 1].call, chain.links[at].call
    readings = chain.backward.readings
    long = len(before.x) > 1 and len(after.x) > 1
    return before is not after and (long or (before in readings) != (after in readings))


def _run_length(rows: ndarray) -> int:
    """How many rows, from the first on, equal the first."""
    if not len(rows):
        return 0
    same = close(rows, rows[0], 1e-6)
    return len(rows) if same.all() else max(int(same.argmin()), 1)


def label_shifted_resets(entries: list[Entry], order: Order) -> None:
    """Finds a learner's resets that stand one step off, where each sequence alone looks right.

    Where observations repeat, a sequence that runs one step into the next episode can be read as
    the middle of some other. The two on either side of a reset cannot both be explained so.
    """
    ending: dict[object, Entry] = {
        (e.chain.backward, e.chain.links[-1]): e for e in entries if e.chain
    }
    pairs = [
        (before, after)
        for after in entries
        if after.chain and (before := ending.get((after.chain.backward, after.chain.follows)))
    ]
    misfits = [pair for pair in pairs if not _fits(*pair, 0, order)]
    for shift, words in ((1, "one step after"), (-1, "one step before")):
        if len(misfits) >= ENOUGH_MISFITS and all(_fits(*pair, shift, order) for pair in pairs):
            for before, after in misfits:
                crossing = before if shift > 0 else after
                evidence = f"the learner resets the state {words} each episode's start"
                crossing.jump = Jump(crossing.call, evidence, into_next_episode=True)
            return


def _fits(before: Entry, after: Entry, shift: int, order: Order) -> bool:
    """Whether an episode can end `shift` steps before the reset between the two."""
    assert before.rows is not None
    assert after.rows is not None
    rows = np.concatenate([before.rows, after.rows])
    start = before.source.enters if before.source and before.source.enters and not shift else -1
    edge = len(before.rows) - shift
    # Shifted, the outermost rows may belong to yet other episodes.
    old, new = rows[abs(shift) : edge], rows[edge : len(rows) - abs(shift)]
    return bool(_ends_at(old, start, order) & order.ends and _ends_at(new, order.firsts, order))


def _ends_at(rows: ndarray, start: Steps, order: Order) -> Steps:
    if not len(rows):
        return -1
    progress = order.follow(rows, start)
    return progress.at if progress.in_order == len(rows) else 0
