"""Are the constants that meet `PackedSequence.data` in its order, time step by time step?"""

import itertools
from typing import Literal

import numpy as np
from numpy import ndarray

from recurl.auditing.findings import Finding, fault
from recurl.auditing.labelling.matching import Order, earliest
from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.sites import Site
from recurl.auditing.trace import Backward, Meeting, Network

Judgement = Literal["right", "wrong", "unknown"]
_FIX = (
    "Pack the targets with the same lengths, or restore the outputs' order first: "
    "pad_packed_sequence, or recurl.sequences' Split.unpack."
)


def check_packing(
    meetings: list[Meeting],
    timeline: Timeline,
    orders: dict[Network, Order | None],
    backwards: list[Backward],
) -> tuple[list[Finding], list[str]]:
    # With one sequence, or one step each, every order is the packed order.
    meetings = [meeting for meeting in meetings if 1 < meeting.batch_sizes[0] < len(meeting.values)]
    by_site: dict[tuple[Site, int], list[Meeting]] = {}
    nth: dict[tuple[Site, object], int] = {}
    for meeting in meetings:  # one line may pair the rows with several constants
        count = nth[meeting.site, meeting.call] = nth.get((meeting.site, meeting.call), 0) + 1
        by_site.setdefault((meeting.site, count), []).append(meeting)

    undecided, confirmed = [], False
    for (site, _), group in by_site.items():
        judgement, evidence = _judge(group[:20], timeline, orders.get(group[0].call.network))
        if judgement == "wrong":
            message = (
                f"Here the rows of a PackedSequence from {group[0].call.site}, which are ordered "
                f"by time step, meet {evidence}."
            )
            related = [("packed rows from", group[0].call.site)]
            related += [("backward at", b.site) for b in backwards[group[0].backward :][:1]]
            return [fault("packed-order", site, message, _FIX, related, group[0].joined_at)], []
        if not all(meeting.packed for meeting in group):
            confirmed |= judgement == "right"
            undecided += [site] * (judgement == "unknown")
    if undecided and not confirmed:
        return [], [f"At {undecided[0]}, packed rows meet values whose order could not be told."]
    return [], []


def _judge(group: list[Meeting], timeline: Timeline, order: Order | None) -> tuple[Judgement, str]:
    if order is not None:
        pairs = [(_actions(meeting, timeline, order), meeting.values) for meeting in group]
        known = [(actions, values) for actions, values in pairs if actions is not None]
        if known and all(np.array_equal(np.sort(a), np.sort(values)) for a, values in known):
            wrong = np.concatenate([actions != values for actions, values in known])
            if not wrong.any():
                return "right", ""
            if len(known) > 2 or len(np.unique(known[0][1])) > 2:
                return (
                    "wrong",
                    f"the actions in another order: {wrong.mean():.0%} are not the row's",
                )
    if all(meeting.packed for meeting in group):
        return "right", ""
    joined = [m for m in group if sorted(m.joined_from) == sorted(m.call.lengths.tolist())]
    if any(meeting.joined_from != tuple(meeting.batch_sizes) for meeting in joined):
        return "wrong", "values that were gathered in another order, such as sequence by sequence"
    return _by_smoothness(group)


def _actions(meeting: Meeting, timeline: Timeline, order: Order) -> ndarray | None:
    """The actions that the packed rows' steps took, if their inputs tell the steps."""
    call = meeting.call
    actions = np.full(call.x.shape[:2], np.nan)
    for column, length in enumerate(call.lengths.tolist()):
        progress = order.follow(call.x[:length, column])
        if progress.in_order < length or (progress.at & order.table.steps).bit_count() != 1:
            return None
        last = earliest(progress.at & order.table.steps)
        actions[:length, column] = [
            step.action for step in timeline.steps[last - length + 1 : last + 1]
        ]
    sizes = enumerate(meeting.batch_sizes)
    return np.concatenate([actions[t, meeting.order[:size]] for t, size in sizes])


def _by_smoothness(group: list[Meeting]) -> tuple[Judgement, str]:
    """Returns, advantages and values change little from one step of an episode to the next."""
    in_time, adjacent, at_seams = [], [], []
    for meeting in group:
        values, sizes = meeting.values / meeting.values.std(), meeting.batch_sizes
        steps = np.split(values, np.cumsum(sizes)[:-1])
        in_time += [after - before[: len(after)] for before, after in itertools.pairwise(steps)]
        differences = np.diff(values)
        adjacent.append(differences)
        at_seams.append(differences[np.cumsum(sizes)[:-1] - 1])
    packed, flat, seams = (
        float(np.abs(np.concatenate(d)).mean()) for d in (in_time, adjacent, at_seams)
    )
    if sum(map(len, adjacent)) < 100:
        return "unknown", ""
    if packed < 0.7 * flat or seams > 2 * flat:  # the second: they depend on the time step alone
        return "right", ""
    if flat < 0.7 * packed:
        return "wrong", "values that run smoothly episode by episode, and jump in the packed order"
    return "unknown", ""
