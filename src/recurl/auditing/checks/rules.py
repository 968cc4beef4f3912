"""The three rules that every entry of the table must keep, the actor's and the learner's alike.

1. State comes from the step before, or is initial exactly at an episode's start.
2. Losses read only real rows, paired with their own targets (see also `packed` and `broadcasts`).
3. Gradient crosses the links inside an episode, and no others.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from numpy import ndarray

from recurl.auditing.labelling.chains import Chain
from recurl.auditing.labelling.entries import Entry
from recurl.auditing.labelling.matching import earliest
from recurl.auditing.labelling.table import StateTable
from recurl.auditing.trace import Call, close

Kind = Literal[
    "scrambled", "leak", "start-leak", "wrong-start", "dropped", "fresh-window", "stale-state",
    "unknown-start", "padding", "autoreset", "gradient-leak",
]  # fmt: skip
STALE_ROUNDS = 3
MINOR = 0.2
"""A flaw that is this rare beside another kind is not taken for that one's cause."""


@dataclass(frozen=True)
class Flaw:
    kind: Kind
    entry: Entry
    call: Call
    evidence: str = ""
    certain: bool = True
    filler: ndarray | None = None
    """For padding, its row. For another flaw: it is padding, if this row turns out to be."""
    is_mistimed: bool = False
    """The state is the right env's and module's, but of another step."""


def flaws_of(entries: Iterable[Entry], table: StateTable) -> list[Flaw]:
    rules = (continuity, real_rows, no_gradient_across_episodes)
    return [flaw for entry in entries for rule in rules for flaw in rule(entry, table)]


def continuity(entry: Entry, table: StateTable) -> Iterator[Flaw]:
    """Rule 1."""
    if (jump := entry.jump) is not None:
        kind: Kind = "leak" if jump.into_next_episode else "scrambled"
        if jump.between_sequences:
            kind = "start-leak" if jump.into_next_episode else "wrong-start"
        yield Flaw(kind, entry, jump.call, jump.words, jump.certain, jump.filler)
    if (source := entry.source) is None:
        return
    steps, known = table.timeline.steps, entry.candidates
    where = entry.step or (steps[earliest(known)] if known.bit_count() == 1 else "a sequence")
    if source.initial:
        if not entry.can_start_at(table.fresh_starts | table.finals):
            yield Flaw("dropped" if entry.step else "fresh-window", entry, entry.call, str(where))
    elif entry.can_start_at(source.enters):
        stored = steps[(source.enters & known or source.enters).bit_length() - 1].round
        if entry.chain and table.timeline.round_of[entry.chain.backward] - stored >= STALE_ROUNDS:
            yield Flaw("stale-state", entry, entry.call)
    elif not source.words:
        yield Flaw("unknown-start", entry, entry.call)
    else:
        kind = "start-leak" if source.ended and entry.can_start_at(table.firsts) else "wrong-start"
        # If the state fits the first row, the flaw may really lie further on.
        certain = not source.enters & known
        envs = [steps[earliest(some)].env for some in (source.enters, known) if some]
        is_mistimed = source.words.startswith("the state") and len(set(envs)) == 1
        evidence = f"{where} starts from {source.words}"
        yield Flaw(kind, entry, entry.call, evidence, certain, is_mistimed=is_mistimed)


def real_rows(entry: Entry, table: StateTable) -> Iterator[Flaw]:
    """Rule 2."""
    if (padding := entry.padding) is not None:
        yield Flaw("padding", entry, entry.call, padding.words, filler=padding.filler)
    if entry.ends_on_final:
        yield Flaw("autoreset", entry, entry.call)


def no_gradient_across_episodes(entry: Entry, table: StateTable) -> Iterator[Flaw]:
    """Rule 3: no other links."""
    if entry.chain and entry.chain.gradient_escapes and entry.can_start_at(table.firsts):
        yield Flaw("gradient-leak", entry, entry.call)


def lacks_gradient_through_time(chains: list[Chain], table: StateTable) -> bool:
    """Rule 3: the links inside an episode. Truncation is allowed, down to two steps."""
    has_links = any(step.t > 0 and not step.final for step in table.timeline.steps)
    return has_links and bool(chains) and max(chain.reach() for chain in chains) == 1


def causes(flaws: list[Flaw]) -> dict[Kind, list[Flaw]]:
    fillers = [f.filler for f in flaws if f.kind == "padding" and f.filler is not None][:8]
    kinds: dict[Kind, list[Flaw]] = defaultdict(list)
    for flaw in flaws:
        is_padding = flaw.filler is not None and any(close(flaw.filler, row) for row in fillers)
        if flaw.kind == "padding" or not is_padding:
            kinds[flaw.kind].append(flaw)
    others = kinds["leak"] or kinds["padding"] or kinds["scrambled"]
    if others and not any(flaw.certain for flaw in kinds["wrong-start"]):
        kinds["wrong-start"] = []
    _explain(kinds, "scrambled", ("padding", "leak", "start-leak", "wrong-start"))
    if not any(flaw.entry.step for flaw in flaws):  # the actor's steps are never mistaken
        _explain(kinds, "wrong-start", ("start-leak",))
    kinds["dropped"] = _apart_from_leaks(kinds["dropped"], kinds["start-leak"])
    return kinds


def _explain(kinds: dict[Kind, list[Flaw]], cause: Kind, consequences: tuple[Kind, ...]) -> None:
    """Keeps `cause` alone if it is common. If it is rare, keeps only its certain cases."""
    if len(kinds[cause]) >= MINOR * max(len(kinds[kind]) for kind in consequences):
        for kind in consequences if kinds[cause] else ():
            kinds[kind] = []
    else:
        kinds[cause] = [flaw for flaw in kinds[cause] if flaw.certain]


def _apart_from_leaks(drops: list[Flaw], leaks: list[Flaw]) -> list[Flaw]:
    """A reset one step off, or of the wrong env, is one fault, and the leak names it."""
    moments = {leak.call.tick for leak in leaks}
    return [
        drop
        for drop in drops
        if not (leaks and (step := drop.entry.step) and (step.t == 1 or step.last))
        and drop.call.tick not in moments
    ]
