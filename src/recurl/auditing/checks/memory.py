"""Applies the rules to the table, says what could not be judged, and picks the gradient map."""

import numpy as np

from recurl.auditing.checks import wording
from recurl.auditing.checks.packed import check_packing
from recurl.auditing.checks.rules import Kind, causes, flaws_of, lacks_gradient_through_time
from recurl.auditing.findings import Finding, note
from recurl.auditing.labelling.actors import Actors
from recurl.auditing.labelling.matching import Order
from recurl.auditing.labelling.table import Labels, StateTable
from recurl.auditing.report import GradientMap, Report
from recurl.auditing.trace import Network, Sample, Trace
from recurl.wording import counted

HEAVY_PADDING = 0.4
UNSURE = 0.25
"""The share of a learner's sequences that may be unexplained."""
_NOISE = (
    "Noise between the env and the module has that effect, and so has a normaliser inside the "
    "encoder. Turn it off for the audit."
)
WIDEST_DIAGONAL = 32


def check_memory(trace: Trace, table: StateTable, report: Report) -> None:
    """Adds to `report` all that the table says about recurrent modules."""
    if table.actors.is_sideways:
        report.findings.append(wording.sideways(table.actors.sideways[0]))
        return
    for network, labels in table.networks.items():
        report.findings += _check_actor(labels, table, report)
        report.findings += _check_learner(network, labels, table, report)
    orders = {n: labels.learning.order for n, labels in table.networks.items() if labels.learning}
    findings, unchecked = check_packing(trace.meetings, table.timeline, orders, table.backwards)
    report.findings += findings
    report.unchecked += unchecked
    if table.timeline.steps and not report.faults and (gap := _gap_in_coverage(table)):
        report.unchecked.append(gap)
    samples = [event.sample for event in table.backwards if event.sample]
    report.gradient_map = best_map(samples, table.actors, orders)
    if computed := sum(labels.computed for labels in table.networks.values()):
        needed = sum(labels.needed for labels in table.networks.values())
        report.padding_share = max(1 - needed / computed, 0)
    if report.padding_share > HEAVY_PADDING and not report.faults:
        message = f"{report.padding_share:.0%} of the steps that the learner computes are padding."
        fix = "Pack the sequences, or unroll across episodes with resets, as recurl.cores do."
        report.findings.append(note("heavy-padding", table.backwards[0].site, message, fix))


def _check_actor(labels: Labels, table: StateTable, report: Report) -> list[Finding]:
    findings = []
    if leaks := causes(flaws_of(labels.windows, table))["leak"]:
        findings.append(wording.of_learner(leaks, len(labels.windows)))
    if (acting := labels.acting) is not None:
        kinds = causes(flaws_of(acting.entries, table))
        found = (kinds[kind] for kind in wording.WHILE_ACTING if kinds[kind])
        findings += [wording.of_actor(flaws, len(acting.entries)) for flaws in found]
        report.unchecked += [] if kinds["start-leak"] else acting.doubts
        if acting.skipped:
            message = (
                f"The actor did not run on every observation: {counted(acting.skipped, 'gap')}."
            )
            fix = "Unless frames are skipped on purpose, run the network on random actions too."
            findings.append(note("steps-skipped", labels.calls[0].site, message, fix))
    return findings


def _check_learner(
    network: Network, labels: Labels, table: StateTable, report: Report
) -> list[Finding]:
    if (learning := labels.learning) is None:
        flaws = flaws_of(labels.as_target, table)
        return [wording.of_learner(flaws, len(flaws))] if flaws else []
    report.gradient_reach = max(report.gradient_reach, *(c.reach() for c in labels.chains))
    report.steps_compared += learning.compared
    kinds, total = causes(flaws_of(learning.entries, table)), len(learning.entries)
    if network.fed_back and (learning.unknown or any(kinds[kind] for kind in wording.FAULTS)):
        report.unchecked.append(
            f"The input of {network.name} at {labels.calls[0].site} is made from its own output, "
            "as a sampled latent is. The learner's rows then differ from the actor's, and cannot "
            "be judged by them."
        )
        return []
    if learning.unknown:
        why = _NOISE if table.actors.steps else "No recurrent module had acted yet."
        report.unchecked.append(f"{learning.unknown} {why}")
    doubtful: tuple[Kind, ...] = () if table.whole_run else ("scrambled", "leak")
    for kind in doubtful:
        # With repeating observations, data from before the audit began can look out of order.
        if not any(f.certain for f in kinds[kind]) and 0 < len(kinds[kind]) < UNSURE * total:
            report.unchecked.append(f"Some sequences of {network.name} are older than the audit.")
            kinds[kind] = []
    if len(unknown := kinds["unknown-start"]) > UNSURE * total:
        place = f"{network.name} at {unknown[0].call.site}"
        report.unchecked.append(f"{place} learns from start states that the actor never had.")

    findings = []
    carries = labels.acting is None or any(
        e.source and e.source.enters for e in labels.acting.entries
    )
    if carries and lacks_gradient_through_time(labels.chains, table):
        # Windows of one step that start afresh, or badly, are what no-bptt is about.
        kinds["fresh-window"] = kinds["stale-state"] = kinds["wrong-start"] = []
        findings.append(wording.no_bptt(labels.chains))
    if not any(kinds[kind] for kind in wording.FAULTS):
        # Only for padding: whatever else is wrong with masked steps, the mask keeps out.
        kinds["padding"] = causes(flaws_of(labels.behind_masks, table))["padding"]
    found = [kind for kind in wording.FAULTS if kinds[kind]] or list(wording.NOTES)
    return findings + [wording.of_learner(kinds[kind], total) for kind in found if kinds[kind]]


def _gap_in_coverage(table: StateTable) -> str | None:
    timeline, styles = table.timeline, {labels.style for labels in table.networks.values()} - {None}
    if timeline.lost:
        return (
            f"The step at {timeline.lost[0].site} stepped some of a batch's envs, and no argument "
            "says which. Pass their indices to `step`."
        )
    if not styles:
        return (
            "No recurrent module was called with one row for each env just before the envs were "
            "stepped, so its rows could not be paired with their steps."
        )
    if styles == {"other"}:
        return "The recurrent modules do not take one step for each step of the env."
    is_trained = any(labels.learning for labels in table.networks.values())
    if table.backwards and not is_trained and not all(n.frozen for n in table.networks):
        return "No loss that was measured sends gradient to a recurrent module."
    are_replaced = sum(lane.steps[-1].final for lane in timeline.lanes) > 1
    starts = (step for step in timeline.steps if step.rows and (step.first or step.t == 1))
    if not any(step.episode or are_replaced for step in starts):
        return "The actor never began a second episode, so no reset was seen."
    return None


def best_map(
    samples: list[Sample], actors: Actors, orders: dict[Network, Order | None]
) -> GradientMap | None:
    maps = [
        found
        for sample in samples
        for found in _maps(sample, actors, orders.get(sample.steps[0][0].network))
    ]
    return max(maps, key=_interest, default=None)


def _maps(sample: Sample, actors: Actors, order: Order | None) -> list[GradientMap]:
    def starts_episode(position: int, column: int) -> bool:
        call, t = sample.steps[position]
        if len(call.x) == 1 and (call, column) in actors.steps:
            return actors.steps[call, column].first
        found = order.table.find(call.x[t, column]) if order else 0
        if order is None or not found & order.firsts:
            return bool(call.resets[t, column])
        fresh = call.resets[t, column] or (t == 0 and not call.start[column].any())
        return not found & ~order.firsts or bool(fresh)

    width = min(sample.size.shape[2], WIDEST_DIAGONAL)
    if len(sample.steps) == 1:  # a batch of single steps: each loss reaches its own input only
        starts = [column for column in range(width) if starts_episode(0, column)]
        return [
            GradientMap(np.diag(sample.size[0, 0, :width]).tolist(), list(range(width)), starts)
        ]
    positions = range(len(sample.steps))
    return [
        GradientMap(
            sample.size[:, :, column].tolist(),
            sample.loss_steps,
            [position for position in positions if starts_episode(position, column)],
        )
        for column in range(width)
    ]


def _interest(found: GradientMap) -> tuple[bool, bool, int]:
    """A leak first, then an episode start among the loss steps, then the most gradient shown."""
    rows, inputs = np.array(found.size).nonzero()
    steps = np.array(found.loss_steps)[rows]
    episode = np.searchsorted(found.episode_starts, [inputs, steps], side="right")
    shown = len(rows) and any(steps.min() < start <= steps.max() for start in found.episode_starts)
    return bool((episode[0] < episode[1]).any()), bool(shown), len(rows)
