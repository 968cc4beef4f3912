"""Runs the checks that need replays, and says what they could not judge."""

import numpy as np
from numpy import ndarray

from recurl.auditing.checks.bootstraps import PAST_END_FIX, Bootstraps
from recurl.auditing.checks.credit import can_show_crossing, check_credit, credit_map
from recurl.auditing.counterfactual.credit import Credit, CreditTable
from recurl.auditing.counterfactual.experiments import Experiments
from recurl.auditing.counterfactual.pairings import Key
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.report import Report
from recurl.auditing.sites import Site
from recurl.auditing.trace import Trace
from recurl.wording import counted

_SCRAMBLING = {"scrambled-sequences", "packed-order", "loss-broadcast"}
"""Faults that pair rows with wrong targets by themselves."""
_STATISTICS_FIX = (
    "Take the mean and the standard deviation over the real steps alone: x[mask].mean(), or "
    "recurl.sequences.masked_mean."
)


def check_rewards(table: CreditTable, trace: Trace, timeline: Timeline, report: Report) -> None:
    credits, known = table.credits(), {found.code for found in report.faults}
    report.credit_map = credit_map(credits)
    if known & _SCRAMBLING:
        report.rewards_unchecked.append("rows are paired with the wrong targets already")
        return
    if finding := check_credit(credits, shares_rewards=trace.has_teams):
        report.findings.append(finding)
        return
    if trace.has_teams:
        report.rewards_unchecked.append("agents may share rewards, so episodes were not told apart")
        return
    if not any(c.pairs.operation.has_constant_target and can_show_crossing(c) for c in credits):
        report.rewards_unchecked.append(
            "no target could show whether returns cross episodes. Running statistics that scale "
            "the rewards have that effect, and so have few or very small batches"
        )
    if not (knows_starts := not any(timeline.maybe_next_step.values())):
        report.rewards_unchecked.append(
            "the env does not say when it restarts (give it metadata['autoreset_mode']), so "
            "values after an episode's end were not judged"
        )
    bootstraps = Bootstraps(table, credits)
    finding = bootstraps.fault(knows_starts) or bootstraps.time_limit(
        trace.has_time_limit, next(iter(timeline.acted)).site
    )
    report.findings += [finding] if finding else []
    if "padding-in-loss" not in known and (finding := check_statistics(table.experiments, credits)):
        report.findings.append(finding)


def check_cache(table: CreditTable, site: Site) -> Finding | bool:
    """For memory that is no recurrent module: a leak, or whether it is seen to have none."""
    paired = [pairs for pairs in table.paired if pairs.operation.has_constant_target]
    if not any(pairs.mixed.any() for pairs in paired):
        return any(pairs.own.any() for pairs in paired)
    # A leak reaches every episode's first step, and fades. A normaliser reaches all steps.
    marked, later = table.from_step(0), table.from_step(1)
    for pairs in paired:
        firsts = pairs.mixed & pairs.stays(later)
        alone = pairs.moves(marked) & ~pairs.mixed
        if firsts.any() and np.any(alone & pairs.moves(later)) and not np.any(pairs.own):
            message = "Predictions at the start of an episode depend on another's observations."
            fix = "Empty the cache, or mask it, before the first observation of each episode."
            return fault(
                "episode-leak", site, message, fix, [("loss at", pairs.operation.stack[0])]
            )
    return False


def check_ends(timeline: Timeline) -> list[Finding]:
    if not timeline.played_past_end:
        return []
    step, site = timeline.played_past_end[0]
    steps = counted(len(timeline.played_past_end), "step")
    message = f"The env was played for {steps} after it had reported an end, first after {step}."
    return [note("played-past-end", site, message, PAST_END_FIX)]


def check_statistics(lab: Experiments, credits: list[Credit]) -> Finding | None:
    """When every reward changes, every real step's return does. What stays is padding."""
    taken = [statistic for found in lab.control for statistic in found.statistics]
    # The mean of a mask beside it turns a mean over all rows into one over the real rows.
    masks = {values.shape for *_, values in taken if np.array_equal(np.unique(values), (0, 1))}
    if all(values.shape in masks for *_, values in taken):
        return None
    replay = lab.run(lab.rewards(lab.played), may_stop=True)
    again = [statistic for found in replay for statistic in found.statistics]
    padded: dict[tuple[Key, Site], list[int]] = {}
    for (key, site, values), (other, _, new) in zip(taken, again, strict=False):
        if key == other and values.shape == new.shape and values.shape not in masks:
            still = (values == new).squeeze()
            if still.any() and not still.all():
                padded.setdefault((key, site), []).append(max(map(_vote, (still, still.T))))
    for (key, site), votes in padded.items():
        if sum(votes) > 0:
            shifted = lab.run((), may_stop=True, shifted=key)  # or is it only logged?
            for credit in credits:
                if np.nan_to_num(credit.pairs.change(shifted)).any():
                    message = (
                        f"This `{key[-1]}` includes padded steps, and real steps' targets use it."
                    )
                    used = [("used at", credit.pairs.operation.stack[0])]
                    return fault("padding-in-loss", site, message, _STATISTICS_FIX, used)
    return None


def _vote(still: ndarray) -> int:
    """1 if [T, B] flags look like padding: at the ends of columns alone, in runs of unequal length.

    -1 if some lie elsewhere. 0 if the runs differ by one row at most, as a last row that holds no
    reward would make them.
    """
    if not (still[1:] >= still[:-1]).all():
        return -1
    runs = still.sum(0)
    partial = runs[runs < len(still)]
    return int(len(partial) > 0 and np.ptp(partial) > 1)
