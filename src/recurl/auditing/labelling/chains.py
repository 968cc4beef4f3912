"""Joins calls into the sequences that a loss learns from, by following the state backwards.

One `nn.GRU` call over 32 steps, 32 calls of a cell, and a burn-in followed by a learning window
all come out as one chain.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.matching import Producers
from recurl.auditing.trace import Backward, Call, Reading, Row

CONTEXT = 128
"""How many steps without a graph, such as burn-in, are followed."""


class Link(NamedTuple):
    call: Call
    column: int
    t: int

    @property
    def row(self) -> Row:
        return self.call, self.column


@dataclass(eq=False)
class Chain:
    """Steps through which one state was carried, up to the last that a loss reads."""

    backward: Backward
    links: list[Link]
    direct: ndarray  # [n]
    flows: ndarray  # [n]
    start: ndarray | None
    """None if the state before the first step is judged elsewhere."""
    gradient_escapes: bool = False
    """It starts from the initial state's value, yet gradient goes on into earlier steps."""
    follows: Link | None = None
    """The step computed just before it in the same column, if the state was reset in between."""

    def __len__(self) -> int:
        return len(self.links)

    def inputs(self) -> ndarray:
        return np.array([call.x[t, column] for call, column, t in self.links])

    def part(self, first: int, end: int | None = None, start: ndarray | None = None) -> "Chain":
        kept = slice(first, end)
        return Chain(self.backward, self.links[kept], self.direct[kept], self.flows[kept], start)

    def reach(self) -> int:
        """The most steps that one loss reaches, its own included."""
        longest = run = 0
        for direct, flows in zip(self.direct.tolist(), self.flows.tolist(), strict=True):
            run += 1
            longest = max(longest, run * direct)
            run *= flows
        return longest


class Chains:
    """The chains of one network."""

    def __init__(
        self,
        producers: Producers,
        is_initial: Callable[[ndarray], bool],
        is_actors: Callable[[ndarray], bool],
    ) -> None:
        self._producers, self._is_initial, self._is_actors = producers, is_initial, is_actors

    def of(self, backward: Backward, readings: dict[Call, Reading]) -> Iterator[Chain]:
        """`readings` holds the network's calls in the order in which they were made."""
        neighbours: dict[Call, Call] = {}
        latest: dict[int, Call] = {}
        for call in readings:
            if call.width in latest:
                neighbours[call] = latest[call.width]
            latest[call.width] = call
        consumed = {start.tobytes() for call in readings for start in call.start}
        visited: set[Row] = set()
        for call, reading in reversed(readings.items()):
            for column in np.flatnonzero(reading.direct.any(0)).tolist():
                if (call, column) not in visited:
                    rows, open_start = self._walk((call, column), readings, neighbours, visited)
                    chain = _chain(backward, rows, readings, open_start)
                    head, before = rows[0], neighbours.get(rows[0][0])
                    if before is not None and chain.start is not None:
                        chain.follows = Link(before, head[1], int(before.lengths[head[1]]) - 1)
                        chain.gradient_escapes = (
                            self._is_initial(chain.start)
                            and not head[0].resets[0, head[1]]
                            and _passes_on((before, head[1]), readings)
                            and before.end[head[1]].tobytes() not in consumed
                        )
                    yield from _split_at_resets(chain)

    def _walk(
        self, row: Row, readings: dict[Call, Reading], neighbours: dict[Call, Call], seen: set[Row]
    ) -> tuple[list[Row], bool]:
        """The rows that lead to `row`, and whether the walk stopped short of their beginning."""
        rows, context = [row], 0
        while row not in seen and context < CONTEXT:
            seen.add(row)
            parent = self._parent(row, readings, neighbours.get(row[0]))
            if parent is None:
                return rows[::-1], False
            rows.append(row := parent)
            context += 0 if row[0] in readings else len(row[0].x)
        return rows[::-1], True

    def _parent(self, row: Row, readings: dict[Call, Reading], before: Call | None) -> Row | None:
        call, column = row
        start = call.start[column]
        if self._is_initial(start):
            return None
        if before is not None and (before.end[column] == start).all():
            return before, column
        source = self._producers.of(call, column)
        if source is not None and source[0] in readings:
            return source
        if before is not None and _passes_on((before, column), readings):
            return before, column  # changed on the way: normalised, or reset only in part
        return None if self._is_actors(start) else source


def as_if_unmasked(readings: dict[Call, Reading]) -> dict[Call, Reading]:
    """`readings` in which a loss also reads the steps masked before its head; empty if none is.

    One such step in a column does not count: a head may read the memory of the step before or
    after its own, cleared at the episode's edge.
    """
    masked = {call: r.masked for call, r in readings.items() if r.masked is not None}
    counts: dict[int, ndarray] = {}
    for call, steps in masked.items():
        counts[call.width] = counts.get(call.width, 0) + steps.sum(0)
    masked = {call: steps & (counts[call.width] > 1) for call, steps in masked.items()}
    if not any(steps.any() for steps in masked.values()):
        return {}
    return {
        call: replace(r, direct=r.direct | masked.get(call, False)) for call, r in readings.items()
    }


def window(rows: list[Row]) -> Chain:
    """The chain of an actor's `rows`, of which only the last step's output is used."""
    chain = _chain(Backward(rows[-1][0].site), rows, {}, open_start=True)
    chain.direct[-1] = True
    return chain


def _passes_on(row: Row, readings: dict[Call, Reading]) -> bool:
    call, column = row
    return bool(readings[call].flows[call.lengths[column] - 1, column])


def _chain(
    backward: Backward, rows: list[Row], readings: dict[Call, Reading], open_start: bool
) -> Chain:
    links = [Link(call, column, t) for call, column in rows for t in range(call.lengths[column])]
    direct, flows = np.zeros((2, len(links)), bool)
    for i, (call, column, t) in enumerate(links):
        if call in readings:
            direct[i], flows[i] = readings[call].direct[t, column], readings[call].flows[t, column]
    start = None if open_start else rows[0][0].start[rows[0][1]]
    return Chain(backward, links, direct, flows, start)


def _split_at_resets(chain: Chain) -> Iterator[Chain]:
    """Cuts where a core reset itself, and drops what follows each part's last loss."""
    cuts = [i for i, (call, column, t) in enumerate(chain.links) if i and call.resets[t, column]]
    for first, end in zip([0, *cuts], [*cuts, len(chain)], strict=True):
        read = np.flatnonzero(chain.direct[first:end])
        if len(read):
            start = np.zeros_like(chain.links[0].call.start[0]) if first else chain.start
            part = chain.part(first, first + int(read[-1]) + 1, start)
            part.gradient_escapes = (
                bool(chain.flows[first - 1]) if first else chain.gradient_escapes
            )
            part.follows = chain.links[first - 1] if first else chain.follows
            yield part
