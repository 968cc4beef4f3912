"""Runs every check on a trace, and puts their results together."""

import math

from recurl.auditing.checks.acting import Acting, check_acting
from recurl.auditing.checks.actors import find_actors
from recurl.auditing.checks.chains import Chain, Chains, as_if_unmasked
from recurl.auditing.checks.learning import check_learning
from recurl.auditing.checks.matching import Producers
from recurl.auditing.checks.order import Order
from recurl.auditing.checks.packed import check_packing
from recurl.auditing.checks.picture import best_map
from recurl.auditing.checks.states import States
from recurl.auditing.checks.timeline import Timeline
from recurl.auditing.checks.windows import Style, check_windows, style_of
from recurl.auditing.checks.wording import called_from
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.report import Report
from recurl.auditing.sites import NOWHERE, Site
from recurl.auditing.trace import Backward, Call, Network, Row, Trace

HEAVY_PADDING = 0.4


def check_memory(trace: Trace, report: Report, trial_episodes: int) -> None:
    """Adds to `report` all that the trace says about recurrent modules."""
    if any(isinstance(event, Call) for event in trace.events):
        _Checks(trace, report).run(trial_episodes)


class _Checks:
    def __init__(self, trace: Trace, report: Report) -> None:
        self._trace, self._report = trace, report
        self._timeline = Timeline(trace.events)
        self._actors = find_actors(trace.events, self._timeline)
        self._backwards = [event for event in trace.events if isinstance(event, Backward)]
        self._calls: dict[Network, list[Call]] = {}
        self._position: dict[Call, int] = {}
        for position, event in enumerate(trace.events):
            if isinstance(event, Call):
                self._calls.setdefault(event.network, []).append(event)
                self._position[event] = position
        self._acting: dict[Network, Acting] = {}
        self._orders: dict[Network, Order | None] = {}
        self._computed = self._needed = 0

    def run(self, trial_episodes: int) -> None:
        report = self._report
        producers = {network: Producers(calls) for network, calls in self._calls.items()}
        styles = {
            network: self._check_actor(network, producers[network], trial_episodes)
            for network in self._actors.networks()
            if not network.onlooker
        }
        if len(self._actors.sideways) > max(len(self._actors.steps), 3):
            report.findings.append(_sideways(self._actors.sideways[0]))
            return
        for network in self._calls:
            if styles.get(network) != "other":
                self._check_learner(network, producers[network], styles.get(network))
        findings, unchecked = check_packing(
            self._trace.meetings, self._timeline, self._orders, self._loss_site
        )
        report.findings += findings
        report.unchecked += unchecked
        self._check_coverage(styles)
        samples = [event.sample for event in self._backwards if event.sample]
        report.gradient_map = best_map(samples, self._actors, self._orders)
        report.padding_share = max(1 - self._needed / max(self._computed, 1), 0) * bool(
            self._computed
        )
        if report.padding_share > HEAVY_PADDING and not report.faults:
            message = (
                f"{report.padding_share:.0%} of the steps that the learner computes are padding."
            )
            fix = "Pack the sequences, or unroll across episodes with resets, as recurl.cores do."
            report.findings.append(note("heavy-padding", self._backwards[0].site, message, fix))

    def _check_actor(self, network: Network, producers: Producers, trial_episodes: int) -> Style:
        style = style_of(network, self._timeline, producers)
        if style == "stateful":
            trained: set[Row] = {
                (call, int(column))
                for event in self._backwards
                for call, reading in event.readings.items()
                if len(call.x) == 1
                for column in reading.direct[0].nonzero()[0]
            }
            acting = check_acting(network, self._timeline, producers, trained, trial_episodes)
            self._acting[network] = acting
            self._report.findings += acting.findings
            self._report.unchecked += acting.unchecked
        elif style == "window" and trial_episodes == 1:
            self._report.findings += check_windows(network, self._timeline, producers)
        return style

    def _check_learner(self, network: Network, producers: Producers, style: Style | None) -> None:
        report = self._report
        acting = self._acting.get(network) or self._acting_copy(network)
        states = States(self._timeline, acting, None if acting else producers.usual_start())
        builder = Chains(producers, states.is_initial, states.is_actors)
        chains: list[Chain] = []
        through_masks: list[Chain] = []
        for event in self._backwards:
            calls = sorted(
                (c for c in event.readings if c.network is network), key=self._position.__getitem__
            )
            readings = {call: event.readings[call] for call in calls}
            found = list(builder.of(event, readings))
            if style != "window":  # such an actor's own input is padded, as the learner's is
                through_masks += builder.of(event, as_if_unmasked(readings))
            if found:
                self._computed += sum(int(call.lengths.sum()) for call in calls)
                self._needed += len(
                    {link for chain in found for link in chain.links if link.call in event.readings}
                )
            chains += found
        if not chains or not self._timeline.steps:
            return
        learning = check_learning(
            network, chains, self._timeline, self._actors, states, self._trace.whole_run
        )
        if through_masks and not any(found.severity == "fault" for found in learning.findings):
            # Only for padding: whatever else is wrong with those steps, the mask keeps out.
            again = check_learning(
                network, through_masks, self._timeline, self._actors, states, self._trace.whole_run
            )
            report.findings += [f for f in again.findings if f.code == "padding-in-loss"]
        reach = max(chain.reach() for chain in chains)
        if reach == 1 and self._episodes_are_long() and not (acting and acting.never_carries):
            # Windows of one step that start afresh, or badly, are what no-bptt is about.
            explained = {"zero-start", "stale-state", "wrong-start-state"}
            learning.findings = [f for f in learning.findings if f.code not in explained]
            report.findings.append(_no_bptt(chains))
        self._orders[network] = learning.order
        self._needed -= learning.padded
        report.gradient_reach = max(report.gradient_reach, reach)
        report.steps_compared += learning.compared
        report.findings += learning.findings
        report.unchecked += learning.unchecked

    def _acting_copy(self, network: Network) -> Acting | None:
        copies = (
            acting
            for actor, acting in self._acting.items()
            if math.isclose(actor.fingerprint, network.fingerprint)
            and actor.pieces == network.pieces
        )
        return next(copies, None)

    def _episodes_are_long(self) -> bool:
        return any(step.t > 0 and not step.final for step in self._timeline.steps)

    def _check_coverage(self, styles: dict[Network, Style]) -> None:
        unchecked = self._report.unchecked
        if not self._timeline.steps or self._report.faults:
            return
        if not styles:
            unchecked.append("No call of a recurrent module could be paired with the env's steps.")
        elif set(styles.values()) == {"other"}:
            unchecked.append("The recurrent modules do not take one step for each step of the env.")
        elif self._backwards and not self._orders and not all(n.frozen for n in self._calls):
            unchecked.append("No loss that was measured sends gradient to a recurrent module.")
        elif not any(
            step.rows
            and (step.first or step.t == 1)
            and (step.episode or self._envs_are_replaced())
            for step in self._timeline.steps
        ):
            unchecked.append("The actor never began a second episode, so no reset was seen.")

    def _envs_are_replaced(self) -> bool:
        return sum(lane.steps[-1].final for lane in self._timeline.lanes) > 1

    def _loss_site(self, count: int) -> Site:
        return (
            self._backwards[min(count, len(self._backwards) - 1)].site
            if self._backwards
            else NOWHERE
        )


def _no_bptt(chains: list[Chain]) -> Finding:
    chain = max(chains, key=len)
    call = chain.links[-1].call
    how = (
        "its state is detached after each step"
        if len(chain) > 1
        else "each step starts from a constant"
    )
    message = (
        f"No loss reaches an earlier step through {call.network.name}: {how}, so nothing teaches "
        f"it what to remember.{called_from(call)}"
    )
    fix = (
        "Learn on sequences: recompute the states over each one inside the loss, starting from "
        "the state stored for its first step, and detach only at its edge."
    )
    return fault("no-bptt", call.site, message, fix)


def _sideways(call: Call) -> Finding:
    message = (
        f"While acting, {call.network.name} reads the {len(call.x)} envs as {len(call.x)} steps of "
        f"one sequence, so state runs from env to env.{called_from(call)}"
    )
    fix = "Give it [1, envs, features], or [envs, 1, features] with batch_first=True."
    return fault("scrambled-sequences", call.site, message, fix)
