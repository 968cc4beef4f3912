"""Actors that keep no state, and read their recent observations again at every step."""

import itertools
from typing import Literal

import numpy as np

from recurl.auditing.labelling.chains import Chain, window
from recurl.auditing.labelling.entries import Entry
from recurl.auditing.labelling.matching import Producers, inputs_of
from recurl.auditing.labelling.order import Order
from recurl.auditing.labelling.sequences import Reader
from recurl.auditing.labelling.sources import Initial, Sources
from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.trace import Network, close

Style = Literal["stateful", "window", "other"]
"""An "other" runs over something that is not time, such as the words of an instruction."""
SAMPLE = 300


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
