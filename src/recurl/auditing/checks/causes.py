"""Sorts flaws by kind, and keeps the causes without their consequences."""

from collections import defaultdict

from recurl.auditing.checks.rules import Flaw, Kind
from recurl.auditing.trace import close

MINOR = 0.2
"""A flaw that is this rare beside another kind is not taken for that one's cause."""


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
