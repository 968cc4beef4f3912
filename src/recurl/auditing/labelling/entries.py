"""What the table says about one run of recurrent rows: an acting step, or a learner's sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from numpy import ndarray

from recurl.auditing.labelling.chains import Chain
from recurl.auditing.labelling.matching import Steps
from recurl.auditing.labelling.sources import Source
from recurl.auditing.labelling.timeline import Step
from recurl.auditing.trace import Call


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
