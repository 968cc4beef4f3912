"""Is each reward credited to the action that earned it, and to no other episode?"""

import numpy as np
from numpy import ndarray

from recurl.auditing import source
from recurl.auditing.counterfactual.credit import STEPS, STRONG, Credit
from recurl.auditing.counterfactual.pairings import Operation
from recurl.auditing.findings import Finding, fault
from recurl.auditing.report import CreditMap
from recurl.auditing.sites import Site
from recurl.auditing.trace import Broadcast

ENOUGH = 3
CROSSING_FIX = (
    "Stop every sum at each episode's end, time limits included, and keep envs apart: "
    "G = r + gamma * (1 - done) * G. recurl.returns does so for returns, GAE and n-step targets."
)
_ALIGN_FIX = (
    "Row t needs the reward that step t's action returned. Store both at the same index, and "
    "flatten, reverse and shuffle predictions and targets in the same way."
)
_BROADCAST_FIX = (
    "Give predictions and targets the same shape, with squeeze(-1) or [:, None], and reduce over "
    "steps only after each has met its own target."
)


def check_credit(credits: list[Credit]) -> Finding | None:
    """The first of three faults, since each makes the later ones appear."""
    judged = [credit for credit in credits if credit.pairs.operation.has_clear_target]
    for credit in judged:
        if _is_broadcast(credit):
            message = "One reward moves the targets of other rows' predictions as much as its own."
            return at("loss-broadcast", credit.pairs.operation, message, _BROADCAST_FIX)
    for credit in judged:
        if evidence := _misalignment(credit):
            return at("reward-misaligned", credit.pairs.operation, evidence, _ALIGN_FIX)
    for credit in judged:
        if len(shares := _shares_abroad(credit)):
            message = (
                f"Rewards from the start of an episode enter {len(shares)} targets of other "
                f"episodes, at up to {shares.max():.0%} of their weight in their own."
            )
            return at("return-crosses-episode", credit.pairs.operation, message, CROSSING_FIX)
    return None


def at(code: str, operation: Operation, message: str, fix: str) -> Finding:
    made = operation.target
    summed = source.recurrence([*made.combined, *operation.stack])
    cause = {
        "return-crosses-episode": summed or made.discounted,
        "terminal-bootstrapped": made.discounted or summed,
        "padding-in-loss": summed or made.discounted,
        "reward-misaligned": made.reordered or summed,
    }.get(code)
    return fault(code, operation.stack[0], message, fix, lines_of(operation), cause)


def lines_of(operation: Operation) -> list[tuple[str, Site]]:
    made = [("target from", site) for site in operation.target.combined]
    return made + [("called from", site) for site in operation.stack[1:2]]


def is_isolated(credit: Credit) -> bool:
    """Whether a reward is seen to reach no later step and no other episode, even by a baseline."""
    beyond = credit.elsewhere()
    return bool(credit.unit(credit.lead)) and len(beyond) > 0 and not beyond.any()


def _is_broadcast(credit: Credit) -> bool:
    if not credit.pairs.operation.stretches_prediction or not (unit := credit.unit(credit.lead)):
        return False
    return bool(np.isclose(credit.elsewhere(), unit, rtol=0.01, atol=0).sum() >= ENOUGH)


def _misalignment(credit: Credit) -> str | None:
    name = credit.pairs.operation.name
    if "add" in name:  # r + gamma V(s') with a graph: that prediction is the next step's by right
        return None
    credited = [np.nan_to_num(given) for given in credit.given[:STEPS]]
    chances = sum(
        min(len(credit.at(k, k)), int(np.count_nonzero(credited[k]))) for k in range(STEPS)
    )
    hits = sum(np.count_nonzero(credit.at(k, k)) for k in range(STEPS))
    total = np.concatenate(credited)
    abroad = sum(np.count_nonzero(credit.abroad(k)) for k in range(STEPS))
    # A model may predict the reward that came with an observation. Returns and policies may not.
    weighs_actions = name in ("mul", "rmul", "dot") and abs(total.sum()) > np.abs(total).sum() / 2
    spans_steps = np.count_nonzero(credited[-1]) > 1.5 * np.count_nonzero(credited[0]) > 0
    if not (weighs_actions or credit.bootstraps or spans_steps or abroad >= ENOUGH):
        return None
    if chances >= ENOUGH and hits <= chances / 4:
        where = "another env or episode" if abroad > np.count_nonzero(total) / 2 else "other steps"
        return f"A step's reward does not reach that step's target, and is credited to {where}."
    if not (unit := credit.unit(1)) or not _all_hold(credit.at(1, 2), unit):
        return None
    # A whole episode's return reaches both earlier and later steps, and is right.
    if _none_hold(credit.at(1, STEPS)):
        return "Each reward is credited one step late: to the action after the one that earned it."
    if _none_hold(credit.at(1, 0)):
        return "Each reward is credited to later actions, and not to earlier ones."
    return None


def _all_hold(responses: ndarray, unit: float) -> bool:
    shares = responses / unit
    return len(shares) > 0 and bool(shares.min() > 0 and np.median(shares) > 0.7)


def _none_hold(responses: ndarray) -> bool:
    return len(responses) > 0 and not responses.any()


def _shares_abroad(credit: Credit) -> ndarray:
    """A baseline takes from other episodes' targets what a reward adds. A return adds to them."""
    if not (unit := credit.unit(credit.lead)):
        return np.zeros(0)
    shares = credit.abroad(credit.lead) / unit
    taken, given = -shares[shares < 0].sum(), shares[shares > 0].sum()
    if taken >= given / 10 or not (shares > STRONG).any():
        return np.zeros(0)
    # A return that runs on into the next marked episode looks like running statistics.
    is_sure = credit.can_show_crossing or credit.ignores_the_past()
    return shares[shares > STRONG] if is_sure else np.zeros(0)


def credit_map(credits: list[Credit]) -> CreditMap | None:
    """Of the operation in which credit is best known, a leak first."""

    def row(credit: Credit, k: int) -> list[float | None]:
        cells = [credit.abroad(k), *(credit.at(k, step) for step in range(STEPS + 1))]
        sizes = [float(np.abs(cell).max()) if len(cell) else None for cell in cells]
        unit = max(filter(None, sizes), default=1.0)
        return [size and size / unit for size in sizes]

    def interest(found: CreditMap) -> tuple[bool, int, int]:
        cells = [cell for row in found.size for cell in row]
        crosses = any((row[0] or 0) > STRONG for row in found.size)
        return crosses, sum(cell is not None for cell in cells), sum(map(bool, cells))

    maps = [CreditMap([row(credit, k) for k in range(STEPS)]) for credit in credits]
    return max((found for found in maps if interest(found)[2]), key=interest, default=None)


def check_broadcasts(broadcasts: list[Broadcast]) -> list[Finding]:
    by_line: dict[tuple[Site, ...], list[Broadcast]] = {}
    for broadcast in broadcasts:
        by_line.setdefault(broadcast.stack, []).append(broadcast)
    # Sizes can agree by chance, but not every time. A constant that never changes is no target,
    # but something like the support of a distribution.
    return [
        _broadcast(seen[0])
        for seen in by_line.values()
        if {b.backward for b in seen} == {b.backward for b in seen if b.is_all_pairs}
        and len({b.constant for b in seen if b.is_all_pairs}) > 1
    ][:1]


def _broadcast(broadcast: Broadcast) -> Finding:
    prediction, constant = map(list, broadcast.shapes)
    message = f"Predictions of shape {prediction} are broadcast against targets of shape {constant}"
    related = [("called from", site) for site in broadcast.stack[1:]]
    if broadcast.summed_at is not None:
        message += f", after they were summed over the batch at {broadcast.summed_at}"
        related.insert(0, ("summed at", broadcast.summed_at))
    message += ", so each is paired with every row's target."
    return fault(
        "loss-broadcast", broadcast.stack[0], message, _BROADCAST_FIX, related, broadcast.summed_at
    )
