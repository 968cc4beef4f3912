"""Finds a learner's resets that stand one step off, where each sequence alone looks right.

Where observations repeat, a sequence that runs one step into the next episode can be read as the
middle of some other. The two sequences on either side of a reset cannot both be explained so.
"""

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.entries import Entry, Jump
from recurl.auditing.labelling.matching import Steps
from recurl.auditing.labelling.order import Order

ENOUGH = 6
"""Resets that fit no episode's start. One shift must explain these, and all the others too."""


def label_shifted_resets(entries: list[Entry], order: Order) -> None:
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
        if len(misfits) >= ENOUGH and all(_fits(*pair, shift, order) for pair in pairs):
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
