"""The table: an entry for each step that a network acted, and each sequence that it learned."""

from dataclasses import dataclass, field

from recurl.auditing.labelling.acting import (
    Acting,
    Style,
    label_acting,
    label_windows,
    settle_starts,
    style_of,
)
from recurl.auditing.labelling.actors import Actors, find_actors, seat_teams
from recurl.auditing.labelling.chains import Chain, Chains, as_if_unmasked
from recurl.auditing.labelling.entries import Entry, Initial, Sources
from recurl.auditing.labelling.learning import Learning, label_learning
from recurl.auditing.labelling.matching import Producers, Steps, as_steps
from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.trace import Backward, Call, Network, Row, Trace

TARGET_CALLS = 50


@dataclass
class Labels:
    """One network's part of the table."""

    calls: list[Call]
    style: Style | None = None
    """None if it never acts."""
    acting: Acting | None = None
    windows: list[Entry] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    learning: Learning | None = None
    behind_masks: list[Entry] = field(default_factory=list)
    """The learner's entries if the rows that are masked before a head counted as read."""
    as_target: list[Entry] = field(default_factory=list)
    computed: int = 0
    needed: int = 0
    """How many steps the learner computed, and how many of them lead up to a loss."""


class StateTable:
    def __init__(self, trace: Trace, trial_episodes: int) -> None:
        events = seat_teams(trace.events)
        self.has_teams = trace.has_teams or any(
            a is not b for a, b in zip(events, trace.events, strict=True)
        )
        self.whole_run = trace.whole_run
        self.timeline = timeline = Timeline(events, trace.whole_run)
        self.backwards = [event for event in events if isinstance(event, Backward)]
        self.networks: dict[Network, Labels] = {}
        self._position = {call: i for i, call in enumerate(events) if isinstance(call, Call)}
        for call in self._position:
            self.networks.setdefault(call.network, Labels([])).calls.append(call)
        self.actors = find_actors(events, timeline) if self.networks else Actors()
        self._producers = {n: Producers(labels.calls) for n, labels in self.networks.items()}
        self._trained = {
            call.network
            for event in self.backwards
            for call, reading in event.readings.items()
            if reading.direct.any()
        }
        actors = [network for network in self.actors.networks() if not network.onlooker]
        for network in actors:
            self.networks[network].style = style_of(network, timeline, self._producers[network])
            if self.networks[network].style == "stateful":
                settle_starts(network, timeline, trial_episodes)
        self.firsts = as_steps(step.index for step in timeline.steps if step.first)
        self.fresh_starts = self.firsts | self._first_actions()
        """Where a state may be initial: also where an actor took over from random actions."""
        self.finals = as_steps(step.index for step in timeline.steps if step.final)
        if timeline.steps and not self.actors.is_sideways:
            for network in actors:
                self._label_actor(network, trial_episodes)
            for network, labels in self.networks.items():
                if labels.style != "other":
                    self._label_learner(network, labels)
            for network, labels in self.networks.items():
                if not labels.style and not labels.chains:
                    self._label_target(network, labels)

    def _first_actions(self) -> Steps:
        firsts = (next((s for s in lane.steps if s.rows), None) for lane in self.timeline.lanes)
        return as_steps(step.index for step in firsts if step is not None)

    def _label_actor(self, network: Network, trial_episodes: int) -> None:
        labels, producers = self.networks[network], self._producers[network]
        if labels.style == "stateful":
            trained: set[Row] = {
                (call, int(column))
                for event in self.backwards
                for call, reading in event.readings.items()
                if len(call.x) == 1
                for column in reading.direct[0].nonzero()[0]
            }
            labels.acting = label_acting(network, self.timeline, producers, trained)
        elif labels.style == "window" and trial_episodes == 1:
            labels.windows = label_windows(network, self.timeline, producers)

    def _label_learner(self, network: Network, labels: Labels) -> None:
        sources = self._sources(network)
        builder = Chains(self._producers[network], sources.is_initial, sources.is_actors)
        masked: list[Chain] = []
        for event in self.backwards:
            calls = [call for call in event.readings if call.network is network]
            readings = {c: event.readings[c] for c in sorted(calls, key=self._position.__getitem__)}
            found = list(builder.of(event, readings))
            if labels.style != "window":  # such an actor's own input is padded, as the learner's is
                masked += builder.of(event, as_if_unmasked(readings))
            if found:
                links = {link for chain in found for link in chain.links if link.call in readings}
                labels.computed += sum(int(call.lengths.sum()) for call in calls)
                labels.needed += len(links)
            labels.chains += found
        context = self.timeline, self.actors, sources
        if labels.chains:
            labels.learning = label_learning(network, labels.chains, *context)
            labels.needed -= sum(e.padding.rows for e in labels.learning.entries if e.padding)
        if labels.chains and masked:
            labels.behind_masks = label_learning(network, masked, *context).entries

    def _label_target(self, network: Network, labels: Labels) -> None:
        """A copy of a critic that reads steps. Only a state that it has from the actor is known."""
        originals = [other for other in self.networks if network.is_copy_of(other)]
        reads_steps = any((of := self.networks[n].learning) and of.compared for n in originals)
        if reads_steps and not any(self.networks[other].style for other in originals):
            sources = self._sources(network)
            for call in labels.calls[:: len(labels.calls) // TARGET_CALLS + 1]:
                if (source := sources.of(call.start[0])).words:
                    labels.as_target.append(Entry(call, source=source))

    def _sources(self, network: Network) -> Sources:
        acting = {n: labels.acting for n, labels in self.networks.items() if labels.acting}
        copies = (actor for actor in acting if actor.is_copy_of(network))
        if (actor := network if network in acting else next(copies, None)) is not None:
            return Sources(self.timeline, acting[actor].initial, actor, acting)
        # An actor that is never trained may be a copy of this network that lags behind.
        usual = self._producers[network].usual_start()
        lenders = self._trained.intersection(acting)
        return Sources(self.timeline, Initial([] if usual is None else [usual]), None, lenders)
