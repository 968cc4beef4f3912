"""Labels the actor's rows, whether it carries a state or reads a window of recent steps anew."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy import ndarray

from recurl.auditing.labelling.chains import Chain, window
from recurl.auditing.labelling.entries import Entry, Initial, Source, Sources
from recurl.auditing.labelling.matching import Order, Producers, inputs_of
from recurl.auditing.labelling.sequences import Reader
from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.trace import Network, Row, close

READ_THE_FINAL = "a state that had read the final observation of the last one"
_UNKNOWN = Source()
Style = Literal["stateful", "window", "other"]
"""An "other" runs over something that is not time, such as the words of an instruction."""
SAMPLE = 300


@dataclass
class Acting:
    initial: Initial
    entries: list[Entry] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    skipped: int = 0
    """How often observations went by between two of its steps."""


def settle_starts(network: Network, timeline: Timeline, trial_episodes: int) -> None:
    """Corrects `Step.first` by what only the actor can tell, before any row is labelled.

    An env that was never reset began where the actor began from zeros. An episode continues a
    trial if the actor keeps its state, and the trial is not yet over.
    """
    for lane in timeline.lanes:
        if network in lane.steps[0].rows and not _start(lane.steps[0], network).any():
            lane.steps[0].first = True
        in_trial = 1
        for before, step, opened in _turns(lane.steps, network):
            if opened is not None and before is not None and in_trial < trial_episodes:
                opened.first = not close(_start(step, network), _end(before, network))
            if opened is not None:
                in_trial = 1 if opened.first else in_trial + 1


def label_acting(
    network: Network, timeline: Timeline, producers: Producers, trained: set[Row]
) -> Acting:
    labeller = _Labeller(network, timeline, producers)
    acting = Acting(labeller.initial)
    for lane in timeline.lanes:
        for before, step, opened in _turns(lane.steps, network):
            row = step.rows[network]
            if opened is not None:
                is_judged = not step.spare or row in trained
                source = labeller.at_start(before, step) if is_judged else None
            else:
                source = None if before is None or step.final else labeller.inside(before, step)
                same = before is not None and before.episode == step.episode
                acting.skipped += same and before is not None and before.t + 1 != step.t
            if source is not None:
                at = 1 << (opened or step).index
                entry = Entry(row[0], step, candidates=at, source=source)
                entry.can_start_at = lambda steps, at=at: bool(steps & at)  # type: ignore[misc]
                acting.entries.append(entry)
    _resolve_doubts(acting, network, timeline)
    return acting


def _turns(steps: list[Step], network: Network) -> Iterator[tuple[Step | None, Step, Step | None]]:
    """Each step at which `network` acted, the one before, and an episode's start in between."""
    before = opened = None
    for step in steps:
        opened = step if step.first else opened
        if network in step.rows:
            yield before, step, opened
            before, opened = step, None


class _Labeller:
    def __init__(self, network: Network, timeline: Timeline, producers: Producers) -> None:
        self._network, self._producers = network, producers
        self.initial = Initial()
        firsts = [step for step in timeline.steps if step.first and network in step.rows]
        if firsts:
            # The very first state cannot have leaked. A later one is an initial state if most
            # episodes share it and no call made it.
            earliest = min(firsts, key=lambda step: step.rows[network][0].tick)
            starts = np.array([_start(step, network) for step in firsts])
            made = producers.of(*firsts[-1].rows[network]) is not None
            is_usual = close(starts, starts[-1]).mean() > 0.5 and not made
            self.initial = Initial([_start(earliest, network)] + [starts[-1]] * bool(is_usual))

    def at_start(self, before: Step | None, step: Step) -> Source:
        network, row = self._network, step.rows[self._network]
        if self.initial(start := _start(step, network)):
            return Source(initial=True)
        if before is not None and (share := self._share_kept(start, _end(before, network))):
            what = "the state" if share == 1 else f"{share:.0%} of the state"
            early = before.final and self.initial(_start(before, network))
            words = READ_THE_FINAL if early else f"{what} that the last episode ended with"
            return Source(words=words, ended=True)
        if (source := self._producers.of(*row)) is None:
            return _UNKNOWN
        return _made_by(source, ended=not self._reads_twice(source, row))

    def inside(self, before: Step, step: Step) -> Source:
        start, end = _start(step, self._network), _end(before, self._network)
        own = Source(enters=1 << step.index)
        if close(start, end, 1e-2):  # loosely: it may have been stored in half precision
            return own
        pieces = self._network.pieces
        if any(self.initial(start, piece) and not self.initial(end, piece) for piece in pieces):
            return Source(initial=True)
        if (source := self._producers.of(*step.rows[self._network])) is None:
            return _UNKNOWN
        is_own = step.index != before.index + 1 or self._recomputes(source, before)
        if is_own:
            return own
        # Either another caller made the state, or one stepped the env in between.
        ours, between = step.rows[self._network][0].stack, before.rows[self._network][0].stack
        if ours != between:
            site = next((site for site in between[::-1] if site not in ours), between[-1])
            return Source(words=f"its state from before the env was played at {site}", made_at=site)
        return _made_by(source, ended=False)

    def _share_kept(self, start: ndarray, end: ndarray) -> float:
        """How much of `end` survives in `start`, whole or scaled down."""
        kept = np.isclose(start, end, rtol=1e-3, atol=0) & (start != 0)
        for known in self.initial.states:
            kept &= start != known
        if kept.sum() >= min(3, len(start) / 2):
            return 1.0 if close(start, end, 1e-2) else float(kept.mean())
        cosine = start @ end / (np.linalg.norm(start) * np.linalg.norm(end) + 1e-30)
        return 1.0 if cosine > 0.9999 and len(start) > 3 else 0.0

    def _recomputes(self, source: Row, before: Step) -> bool:
        """Whether the state was made afresh from the episode's history, as after an update."""
        call, column = before.rows[self._network]
        same_input = close(source[0].last_input(source[1]), call.last_input(column))
        return bool(same_input) and len(source[0].x) > 1 and source[0].width == call.width

    def _reads_twice(self, source: Row, row: Row) -> bool:
        """Whether the state holds this observation and no other, as a bootstrap's does."""
        (earlier, column), (call, own) = source, row
        fresh = len(earlier.x) == 1 and self.initial(earlier.start[column])
        return fresh and bool(close(earlier.last_input(column), call.last_input(own)))


def _resolve_doubts(acting: Acting, network: Network, timeline: Timeline) -> None:
    """Decides what states that no call returned are, and removes the labels that prove nothing."""
    labels = [(e.step, e.source) for e in acting.entries if e.step and e.source]
    unknown = [step for step, source in labels if source is _UNKNOWN]
    starts = [step for step in unknown if step.first]
    inside, carried = len(unknown) - len(starts), sum(bool(s.enters) for _, s in labels)
    doubts = []
    if starts and carried and inside <= carried / 2:  # initial states drawn at random
        acting.initial.states += [_start(step, network) for step in starts[:64]]
    elif starts:
        doubts.append("changes its state between calls, so resets cannot be told")
    if 0 < inside < carried:
        doubts.append("is sometimes given a state that no call returned")
    acting.entries = [entry for entry in acting.entries if entry.source is not _UNKNOWN]

    # Right for an env that restarts on the next step, and wrong for one that does at once.
    old = [(a, b, then) for (a, now), (b, then) in itertools.pairwise(labels) if now.ended]
    late = [
        then.initial and timeline.maybe_next_step.get(a.env) for a, b, then in old if a.env == b.env
    ]
    if late and all(late):
        doubts.append(
            "resets one step after the env reports an end, and the env does not say when it "
            "restarts (give it metadata['autoreset_mode'])"
        )
        acting.entries = []
    site = next(step.rows[network][0].site for step in timeline.steps if network in step.rows)
    acting.doubts = [f"{network.name} at {site} {doubt}." for doubt in doubts]


def _made_by(source: Row, ended: bool) -> Source:
    site = source[0].stack[-1]
    return Source(words=f"a state made earlier at {site}", ended=ended, made_at=site)


def _start(step: Step, network: Network) -> ndarray:
    call, column = step.rows[network]
    return call.start[column]


def _end(step: Step, network: Network) -> ndarray:
    call, column = step.rows[network]
    return call.end[column]


def style_of(network: Network, timeline: Timeline, producers: Producers) -> Style:
    steps = timeline.steps
    pairs = [
        (a, b)
        for a, b in itertools.pairwise(steps)
        if b.t and network in a.rows and network in b.rows
    ]
    pairs = pairs[:: len(pairs) // SAMPLE + 1]
    windows = [_window(step, network, producers) for _, step in pairs]
    if sum(len(chain) > 1 for chain in windows) <= len(pairs) / 2:
        return "stateful"
    repeated = [
        close(chain.inputs()[-2], before.rows[network][0].last_input(before.rows[network][1]))
        for (before, _), chain in zip(pairs, windows, strict=True)
        if len(chain) > 1
    ]
    if np.mean(repeated) > 0.9:
        return "window"
    # A bootstrap whose state is kept doubles every step but an episode's first.
    firsts = [step for step in steps if step.first and network in step.rows][:SAMPLE]
    single = [len(_window(step, network, producers)) == 1 for step in firsts]
    return "stateful" if single and np.mean(single) > 0.9 else "other"


def label_windows(network: Network, timeline: Timeline, producers: Producers) -> list[Entry]:
    order = Order(timeline, inputs_of(network, timeline))
    reader = Reader(timeline, order, Sources(timeline, Initial()))
    acted = [step for step in timeline.steps if network in step.rows][: 10 * SAMPLE]
    for step in acted[:: len(acted) // SAMPLE + 1]:
        chain = _window(step, network, producers)
        reader.read(chain, chain.inputs())
    return reader.entries


def _window(step: Step, network: Network, producers: Producers) -> Chain:
    """The steps computed since the last env step that lead to this one."""
    rows = [step.rows[network]]
    while rows[0][0].start[rows[0][1]].any():
        source = producers.of(*rows[0])
        if source is None or source[0].tick != rows[0][0].tick:
            break
        rows.insert(0, source)
    return window(rows)
