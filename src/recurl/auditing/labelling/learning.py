"""Labels a learner's chains, by whichever of their values tell the steps that were played."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from recurl.auditing.labelling.actors import Actors
from recurl.auditing.labelling.chains import Chain
from recurl.auditing.labelling.entries import Entry, Padding, Sources
from recurl.auditing.labelling.matching import Order, Table, inputs_of
from recurl.auditing.labelling.sequences import Reader, label_shifted_resets
from recurl.auditing.labelling.timeline import Timeline
from recurl.auditing.trace import Backward, Network
from recurl.wording import counted

ROWS = 40_000
"""At most about this many of a network's rows are labelled."""
MOSTLY = 0.5
ENOUGH_ROWS = 200
SPAN = 4
TRIES = 8
CELLS = 2_000_000
"""At most this many recorded numbers are searched."""


@dataclass
class Learning:
    entries: list[Entry] = field(default_factory=list)
    unknown: str = ""
    """Why the rows could not be told, if they could not."""
    order: Order | None = None
    """Set if the network's inputs themselves identify steps."""
    compared: int = 0


def label_learning(
    network: Network, chains: list[Chain], timeline: Timeline, actors: Actors, sources: Sources
) -> Learning:
    own, entries, acted = _beyond_the_actor(chains, actors)
    own = _sampled(own)

    def read(table: Table, rows: Callable[[Chain], ndarray | None]) -> Reader:
        reader = Reader(timeline, Order(timeline, table), sources)
        for chain in own:
            if (found := rows(chain)) is not None and len(found):
                whole = len(found) == len(chain)
                reader.read(chain if whole else chain.part(len(chain) - len(found)), found)
        return reader

    result, reader = Learning(), read(Table({}), lambda chain: None)
    if (table := _best_inputs(network, own, timeline, actors)) is not None:
        reader = read(table, Chain.inputs)
        result.order = reader.order
    if own and reader.share < MOSTLY:
        readers = [
            read(table, lambda chain, c=columns: _observed(chain, c))  # type: ignore[misc]
            for table, columns in _observation_tables(own, timeline)
        ]
        reader = min(readers, key=_oddities, default=reader)
    if own and reader.share < MOSTLY:
        readers = [read(table, rows.get) for table, rows in _before_normalising(own, timeline)]
        reader = max([reader, *readers], key=lambda reader: reader.share)

    # Random warm-up episodes are unknown for a good reason; the rest must make up for them.
    warm_up = result.order is not None and result.order.unseen.bit_count() > len(timeline.steps) / 2
    if not own or acted or reader.share >= MOSTLY or (warm_up and reader.recognised >= ENOUGH_ROWS):
        label_shifted_resets(reader.entries, reader.order)
        result.entries, result.compared = reader.entries, reader.recognised + acted
    else:
        result.unknown = (
            f"Only {reader.share:.0%} of the steps that {network.name} learns from, at "
            f"{own[0].links[-1].call.site}, equal steps that were played."
        )
    result.entries += [*entries, *_unpacked_padding(chains)]
    return result


def _sampled(chains: list[Chain]) -> list[Chain]:
    """Whole losses if there are enough, so that a sequence keeps its neighbours."""
    stride = sum(map(len, chains)) // ROWS + 1
    stride += stride > 1 and stride % 2 == 0  # odd, to miss no alternating kind
    losses = list(dict.fromkeys(chain.backward for chain in chains))
    kept = set(losses[::stride])
    return [c for c in chains if c.backward in kept] if len(kept) > 2 else chains[::stride]


def _oddities(reader: Reader) -> int:
    return sum(bool(entry.jump or entry.padding) for entry in reader.entries)


def _beyond_the_actor(chains: list[Chain], actors: Actors) -> tuple[list[Chain], list[Entry], int]:
    """Sets aside the rows that are the actor's own calls, whose steps and states are known."""
    own, entries, acted = [], [], 0
    for chain in chains:
        steps = [
            actors.steps.get(link.row) if len(link.call.x) == 1 else None for link in chain.links
        ]
        idle = sum(link.row in actors.idle for link in chain.links)
        known = [i for i, step in enumerate(steps) if step is not None]
        acted += int(chain.direct[known].sum())
        if known or idle > 1:
            entries.append(entry := Entry(chain.links[0].call, chain=chain))
            at = 0 if steps[0] is None else 1 << steps[0].index
            entry.can_start_at = lambda among, at=at: bool(among & at)  # type: ignore[misc]
        if idle > 1:  # one may be a bootstrap from the final observation
            words = f"the last {idle} rows of a sequence come after its episode's end"
            entry.padding = Padding(0, words)
        elif not known:
            own.append(chain)
        elif known[-1] < len(chain) - 1:
            own.append(chain.part(known[-1]))
    return own, entries, acted


def _unpacked_padding(chains: list[Chain]) -> Iterator[Entry]:
    for chain in chains:
        call, column, _ = chain.links[-1]
        reading = chain.backward.readings.get(call)
        if reading and reading.unpacked_padding and call.lengths[column] < len(call.x):
            words = f"{counted(reading.unpacked_padding, 'step')} that pad_packed_sequence added"
            yield Entry(call, chain=chain, padding=Padding(0, words))


def _best_inputs(
    network: Network, chains: list[Chain], timeline: Timeline, actors: Actors
) -> Table | None:
    """The inputs of the network when it acted, or those of the actor that it is a copy of."""
    acting = actors.networks()
    tables = [inputs_of(actor, timeline) for actor in ([network] if network in acting else acting)]
    sample = [row for chain in chains[:: len(chains) // 16 + 1] for row in chain.inputs()[:8]]
    return max(tables, key=lambda table: _share(table, sample), default=None)


def _observation_tables(chains: list[Chain], timeline: Timeline) -> Iterator[tuple[Table, slice]]:
    """Tables that know the observations behind the chains, and the columns to look up in each."""
    observed = (_observed(chain, slice(None)) for chain in chains[:: len(chains) // 32 + 1])
    sample = [rows[0] for rows in observed if rows is not None and len(rows)]
    from_envs = {s.index: s.observation for s in timeline.steps if s.observation is not None}
    from_actor = {
        step.index: call.observations[0, column]
        for step in timeline.steps
        for call, column in reversed(step.rows.values())
        if call.observations is not None and len(call.x) == 1
    }
    for rows in (from_envs, from_actor):
        if len({len(row) for row in rows.values()}) == 1:
            table = Table(rows)
            # The observation may stand anywhere among actions, rewards and features.
            for first in range(max(map(len, sample), default=0) - table.width + 1):
                columns = slice(first, first + table.width)
                if _share(table, [row[columns] for row in sample]) > 0.9:
                    yield table, columns


def _before_normalising(
    chains: list[Chain], timeline: Timeline
) -> Iterator[tuple[Table, dict[Chain, ndarray]]]:
    """The envs' observations, and the chains' rows with each loss's normalisation undone."""
    played = {s.index: s.observation for s in timeline.steps if s.observation is not None}
    if len({len(row) for row in played.values()}) != 1:
        return
    table, rescaling = Table(played), Rescaling(np.array(list(played.values())))
    for columns in (slice(table.width), slice(-table.width, None)):
        by_loss: dict[Backward, dict[Chain, ndarray]] = {}
        for chain in chains:
            if (rows := _observed(chain, columns)) is not None and rows.shape[1] == table.width:
                by_loss.setdefault(chain.backward, {})[chain] = rows
        restored: dict[Chain, ndarray] = {}
        for seen in by_loss.values():
            if (fitted := rescaling.fit(seen.values())) is not None:
                restored |= {chain: rows * fitted[0] + fitted[1] for chain, rows in seen.items()}
        if len(restored) > MOSTLY * len(chains):
            yield table, restored
            return


def _observed(chain: Chain, columns: slice) -> ndarray | None:
    """The observations behind the chain's last steps, as far back as they are known."""
    rows = []
    for call, column, t in reversed(chain.links):
        if call not in chain.backward.readings:
            break
        rows.append(
            (call.x if call.observations is None else call.observations)[t, column, columns]
        )
    return np.array(rows[::-1]) if len({len(row) for row in rows}) == 1 else None


def _share(table: Table, rows: list[ndarray]) -> float:
    return sum(bool(table.find(row)) for row in rows) / max(len(rows), 1)


class Rescaling:
    """Undoes a running normaliser, whose statistics moved between acting and learning.

    Whatever its statistics, it shifts and scales each feature, which leaves the shape of a few
    consecutive observations as it was. Finding that shape among the steps played gives the map.
    """

    def __init__(self, played: ndarray) -> None:
        """`played` [N, F] holds the envs' observations, each env's in order."""
        played = played[: max(CELLS // played.shape[1], SPAN)].astype(float)
        self._runs = sliding_window_view(played, min(SPAN, len(played)), axis=0)  # [n, F, SPAN]
        self._shapes = _shape(self._runs).reshape(len(self._runs), -1)
        self._sizes = np.square(self._shapes).sum(1)

    def fit(self, sequences: Iterable[ndarray]) -> tuple[ndarray, ndarray] | None:
        """The scale and shift [F] that turn one loss's `sequences` [n, F] into observations."""
        runs = [
            rows[first : first + SPAN].T.astype(float)
            for rows in sequences
            for first in range(0, len(rows) - SPAN + 1, SPAN)
        ]
        pairs = [
            (run, found)
            for run in runs[:: len(runs) // TRIES + 1]
            if (found := self._find(run)) is not None
        ]
        if not pairs:
            return None
        seen, played = (np.concatenate(side, axis=1) for side in zip(*pairs, strict=True))
        spread = seen.std(1)
        scale = np.divide(played.std(1), spread, out=np.ones_like(spread), where=spread > 0)
        return scale, played.mean(1) - scale * seen.mean(1)

    def _find(self, run: ndarray) -> ndarray | None:
        """The only run of observations that has the shape of `run` [F, SPAN]."""
        if run.shape != self._runs.shape[1:] or not np.isfinite(run).all():
            return None
        shape = _shape(run).ravel()
        distance = self._sizes - 2 * self._shapes @ shape + shape @ shape
        alike = np.flatnonzero(distance < 1e-8 * (shape @ shape))
        return self._runs[alike[0]] if len(alike) == 1 else None


def _shape(runs: ndarray) -> ndarray:
    centred = runs - runs.mean(-1, keepdims=True)
    return centred / (centred.std(-1, keepdims=True) + 1e-12)
