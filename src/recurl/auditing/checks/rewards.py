"""Runs the checks that need replays, and says what they could not judge."""

import numpy as np
from numpy import ndarray

from recurl.auditing.checks.bootstraps import PAST_END_FIX, Bootstraps
from recurl.auditing.checks.credit import at, check_credit, credit_map
from recurl.auditing.counterfactual.credit import Credit, CreditTable
from recurl.auditing.counterfactual.experiments import CannotFollow, Experiments
from recurl.auditing.counterfactual.pairings import Key, Record
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.report import Report
from recurl.auditing.sites import NOWHERE, Site
from recurl.auditing.trace import Trace
from recurl.wording import counted

_OWN_REWARDS = (
    "the env's rewards reach no loss, and the program's own could not be shown to stay in their "
    "episodes. Compute them in a wrapper of the env"
)
_SCRAMBLING = {"scrambled-sequences", "packed-order", "loss-broadcast"}
"""Faults that pair rows with wrong targets by themselves."""
_STATISTICS_FIX = (
    "Take the mean and the standard deviation over the real steps alone: x[mask].mean(), or "
    "recurl.sequences.masked_mean."
)


def follow(lab: Experiments) -> CreditTable:
    """Tries again with batch statistics held still, if they mix the rows."""
    table = CreditTable(lab)
    is_mixed = any(pairs.mixed.any() for pairs in table.paired) and not table.credits
    is_blurred = table.credits and not any(credit.can_show_crossing for credit in table.credits)
    if is_mixed or (is_blurred and not check_credit(table.credits)):
        return CreditTable(lab) if lab.hold_statistics() else table
    return table


def check_rewards(table: CreditTable, trace: Trace, timeline: Timeline, report: Report) -> None:
    lab, known = table.experiments, {found.code for found in report.faults}
    credits = table.credits
    report.credit_map = credit_map(credits)
    if known & _SCRAMBLING:
        raise CannotFollow("rows are paired with the wrong targets already")
    if stale := check_observations(table):
        report.findings.append(stale[0])
        if stale[1]:
            raise CannotFollow("every step is paired with an older observation already")
    if finding := check_credit(credits):
        report.findings.append(finding)
        return
    if not credits:
        credits = _own_rewards(table, report)
    elif not any(credit.can_show_crossing for credit in credits):
        report.rewards_unchecked.append(
            "no target could show whether returns cross episodes. Running statistics that scale "
            "the rewards have that effect, and so have few or very small batches. Turn the "
            "scaling off for the audit, or raise --updates and --episodes"
        )
    knows_starts = not any(timeline.maybe_next_step.values())
    if not knows_starts and any(credit.bootstraps for credit in credits):
        report.rewards_unchecked.append(
            "the env does not say when it restarts, so values after an episode's end were not "
            "judged. Give it metadata['autoreset_mode']"
        )
    bootstraps, step_site = Bootstraps(table, credits), next(iter(timeline.acted)).site
    finding = bootstraps.fault(knows_starts)
    finding = finding or bootstraps.time_limit(trace.has_time_limit, step_site)
    report.findings += [finding] if finding else []
    if "padding-in-loss" not in known:
        finding = check_statistics(lab, credits) or _check_padded_values(lab, credits)
        report.findings += [finding] if finding else []


def _own_rewards(table: CreditTable, report: Report) -> list[Credit]:
    """For a program whose losses the env's rewards do not reach."""
    lab = table.experiments
    paid, why = lab.run_until_it_stops(lab.rewards(lab.played), holds=False)
    if why:  # a reward may be how the program learns that an episode is over
        paid = lab.run(lab.rewards(step for step in lab.played if step.last), holds=False)
    if [found.losses for found in paid] != [found.losses for found in lab.control]:
        raise CannotFollow(table.why_not())
    credits = table.without_rewards()
    if not credits and any(pairs.has_real_targets for pairs in table.paired):
        raise CannotFollow(_OWN_REWARDS)
    if not all(_keeps_episodes_apart(lab, credit, credits) for credit in credits):
        report.rewards_unchecked.append(_OWN_REWARDS)
    report.uses_rewards = False
    return credits


def _keeps_episodes_apart(lab: Experiments, credit: Credit, credits: list[Credit]) -> bool:
    """With the heads silent, a target holds only what the program takes for rewards.

    Those that it computes from observations must reach no other episode. If they are constants,
    every episode must end on the same target.
    """
    if not (pairs := credit.pairs).spans_episodes:
        return True
    heads = frozenset().union(*(other.pairs.operation.heads for other in credits))
    silent = lab.run((), silenced=heads)
    change = pairs.change(lab.run(lab.observations(lab.marked_steps(0)), silenced=heads), silent)
    if np.nan_to_num(change[pairs.own]).any():
        return bool((change[pairs.foreign] == 0).all())
    ends = [step for step in lab.played if step.last]
    at_ends = pairs.targets(silent)[pairs.live & pairs.moves(lab.run(lab.observations(ends)))]
    return len(at_ends) > 1 and bool(np.allclose(at_ends, at_ends[0], atol=1e-5))


def _check_padded_values(lab: Experiments, credits: list[Credit]) -> Finding | None:
    """Shows the networks something else in place of each observation of zeros."""
    if not credits or not any(found.has_blank_rows for found in lab.control):
        return None
    filled = lab.run((), may_stop=True, fills_blanks=True)
    for pairs in (credit.pairs for credit in credits):
        if np.nan_to_num(pairs.change(filled)[pairs.own | pairs.foreign]).any():
            message = "Values that were computed on padding enter the targets of real steps."
            fix = "Multiply each step's TD error by the mask before it is summed back in time."
            return at("padding-in-loss", pairs.operation, message, fix)
    return None


def check_observations(table: CreditTable) -> tuple[Finding, bool] | None:
    """Does the actor read the env's latest observation? Also says whether it never does."""
    lab = table.experiments

    def reads(replay: Record, step: Step) -> list[float]:
        number, seat = lab.number(step.paid_in), step.paid_in and step.paid_in.seat
        layers = next((found.reads[number] for found in replay if number in found.reads), [])
        row, rows = seat[:2] if seat else (0, 1)
        return [float(sums[row]) for sums in layers if len(sums) == rows]

    def ignores(first: int, t: int) -> list[bool]:
        """At step `t` of each episode, whether observations from `first` on changed no layer."""
        pairs = ((reads(lab.control, s), reads(table.from_step(first), s)) for s in steps[t])
        return [before == after for before, after in pairs if before and after]

    def mostly(flags: list[bool], value: bool) -> bool:
        return len(flags) > 1 and flags.count(value) >= 0.8 * len(flags)

    steps = [[s for s in lab.marked_steps(t, t + 1) if s.t == t] for t in (0, 1)]
    # A first input that is always the same, such as a difference of frames, is no observation.
    varies = len({tuple(reads(lab.control, step)) for step in steps[0]} - {()}) > 1
    if always := mostly(ignores(1, 1), True) and mostly(ignores(0, 1), False):
        message = (
            "The actor's input at an episode's second step is made from the first observation."
        )
        fix = "Carry the observation that `step` returns into the next step: obs = next_obs."
    elif varies and mostly(ignores(0, 0), True) and mostly(ignores(1, 1), False):
        message = "An episode's first action is not chosen from that episode's first observation."
        fix = "Act on the observation that the latest `reset` returned."
    else:
        return None
    return fault("stale-observation", steps[always][0].given_at or NOWHERE, message, fix), always


def check_cache(table: CreditTable, site: Site) -> Finding | bool:
    """For memory that is no recurrent module: a leak, or whether it is seen to have none."""
    paired = [pairs for pairs in table.paired if pairs.operation.has_clear_target]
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
