"""What the table says about a run of recurrent rows, and where its start state came from."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy import ndarray

from recurl.auditing.labelling.chains import Chain
from recurl.auditing.labelling.matching import Steps, Table, as_steps, earliest
from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.sites import Site
from recurl.auditing.trace import Call, Network, close


@dataclass(frozen=True)
class Source:
    """The producer of the state that goes into a row. With no field set, nobody knows it."""

    initial: bool = False
    """It is the initial state; for the actor, one part of it is enough."""
    enters: Steps = 0
    """The steps that come after the one that made it, in the same episode."""
    words: str = ""
    ended: bool = False
    """It holds what an episode that is over had seen."""
    made_at: Site | None = None


class Initial:
    """The states, zero among them, that a network starts episodes from."""

    def __init__(self, states: Collection[ndarray] = ()) -> None:
        self.states = [state for state in states if state.any()]

    def __call__(self, state: ndarray, piece: slice = slice(None)) -> bool:
        part = state[piece]
        return not part.any() or any(close(part, known[piece]) for known in self.states)


class Sources:
    """`actor` has the weights of the network in question. `others` may have lent it a state."""

    def __init__(
        self,
        timeline: Timeline,
        initial: Initial,
        actor: Network | None = None,
        others: Collection[Network] = (),
    ) -> None:
        self._timeline, self.is_initial = timeline, initial
        self._actor, self._others = actor, others
        self._starts: dict[int, ndarray] = {}
        self._ends: dict[int, ndarray] = {}
        for step in timeline.steps:
            if actor is not None and actor in step.rows:
                call, column = step.rows[actor]
                self._ends[step.index] = call.end[column]
                if len(call.x) == 1 and not (step.spare and step.first):
                    self._starts[step.index] = call.start[column]
        self._entering, self._leaving = Table(self._starts), Table(self._ends)
        self._ending = as_steps(step.index for step in timeline.steps if step.last or step.final)

    def is_actors(self, state: ndarray) -> bool:
        return bool(self._entering.find(state) or self._leaving.find(state))

    def entering(self, state: ndarray) -> Steps:
        """The steps that the actor entered with `state`, or should have entered with it."""
        return self._entering.find(state) or (self._leaving.find(state) & ~self._ending) << 1

    def of(self, state: ndarray, near: int = 0) -> Source:
        """Of several steps that made this state, the words name the one nearest to `near`."""
        if self.is_initial(state):
            return Source(initial=True)
        enters = self.entering(state) or self._in_half_precision.find(state)
        found, part = self._leaving.find(state), ""
        if not found and not enters and self._actor is not None:
            pieces = [state[piece] for piece in self._actor.pieces]
            matches = (
                table.find(piece) for piece in pieces if piece.any() for table in self._pieces
            )
            found, part = next(filter(None, matches), 0), "a part of "
        if not found:
            found = next(filter(None, (table.find(state) for table in self._of_others)), 0)
            part = "another module's state: "
        if not found:
            return Source(enters=enters)
        nearby = found >> max(near - 2, 0) << max(near - 2, 0)
        words = (
            f"{part}the state that came out of {self._timeline.steps[earliest(nearby or found)]}"
        )
        return Source(enters=enters, words=words, ended=bool(found & self._ending))

    @functools.cached_property
    def _in_half_precision(self) -> Table:
        return Table(self._starts, tolerance=1e-2)

    @functools.cached_property
    def _of_others(self) -> list[Table]:
        ends: dict[Network, dict[int, ndarray]] = defaultdict(dict)
        for step in self._timeline.steps:
            for network, (call, column) in step.rows.items():
                if network in self._others:
                    ends[network][step.index] = call.end[column]
        return [Table(rows) for rows in ends.values()]

    @functools.cached_property
    def _pieces(self) -> list[Table]:
        pieces = self._actor.pieces if self._actor else []
        return [Table({i: end[piece] for i, end in self._ends.items()}) for piece in pieces]


class Jump(NamedTuple):
    """A row that takes its state from a row which, on no reading, is the step before it."""

    call: Call
    words: str
    into_next_episode: bool
    between_sequences: bool = False
    """It is where one sequence is handed another's last state, as after a burn-in."""
    certain: bool = True
    """Both rows are one step each, and not a set of steps that look alike."""
    filler: ndarray | None = None
    """If this row turns out to be padding, the jump is only where the padding begins."""


class Padding(NamedTuple):
    """Rows that are no steps, and that a loss reads."""

    rows: int
    words: str
    filler: ndarray | None = None


@dataclass(eq=False)
class Entry:
    call: Call
    """The call that computed the first row."""
    step: Step | None = None
    """The step that the actor took with it. A learner's entry has a `chain` instead."""
    chain: Chain | None = None
    rows: ndarray | None = field(default=None, repr=False)
    """The values by which the chain's steps were told."""
    can_start_at: Callable[[Steps], bool] = lambda steps: False
    """Whether some reading of the rows begins at one of these steps."""
    candidates: Steps = 0
    """The steps that the first row equals."""
    source: Source | None = None
    """Of the first row's state. None where another entry answers for it, or nothing can be told."""
    jump: Jump | None = None
    padding: Padding | None = None
    ends_on_final: bool = False
    """A loss reads an episode's final observation, for which no action was carried out."""
