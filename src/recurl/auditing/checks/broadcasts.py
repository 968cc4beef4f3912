"""Is each prediction paired with its own target? Shapes alone can show that it is not."""

from recurl.auditing.findings import Finding, fault
from recurl.auditing.sites import Site
from recurl.auditing.trace import Broadcast

FIX = (
    "Give predictions and targets the same shape, with squeeze(-1) or [:, None], and reduce over "
    "steps only after each has met its own target."
)


def check_broadcasts(broadcasts: list[Broadcast]) -> list[Finding]:
    by_line: dict[tuple[Site, ...], list[Broadcast]] = {}
    for broadcast in broadcasts:
        by_line.setdefault(broadcast.stack, []).append(broadcast)
    # Sizes can agree by chance, but not every time. A constant that never changes is no target,
    # but something like the support of a distribution.
    return [
        _finding(seen[0])
        for seen in by_line.values()
        if {b.backward for b in seen} == {b.backward for b in seen if b.is_all_pairs}
        and len({b.constant for b in seen if b.is_all_pairs}) > 1
    ][:1]


def _finding(broadcast: Broadcast) -> Finding:
    prediction, constant = map(list, broadcast.shapes)
    message = f"Predictions of shape {prediction} are broadcast against targets of shape {constant}"
    related = [("called from", site) for site in broadcast.stack[1:]]
    if broadcast.summed_at is not None:
        message += f", after they were summed over the batch at {broadcast.summed_at}"
        related.insert(0, ("summed at", broadcast.summed_at))
    message += ", so each is paired with every row's target."
    return fault("loss-broadcast", broadcast.stack[0], message, FIX, related)
