"""Does one network's learner see what the actor saw, and does its gradient go back in time?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from recurl.auditing.checks.actors import Actors
from recurl.auditing.checks.chains import Chain
from recurl.auditing.checks.flaws import summarise
from recurl.auditing.checks.matching import Table, inputs_of
from recurl.auditing.checks.order import Order
from recurl.auditing.checks.rescaling import Rescaling
from recurl.auditing.checks.sequences import Flaw, Sequences, Tally
from recurl.auditing.checks.states import States
from recurl.auditing.checks.timeline import Timeline
from recurl.auditing.findings import Finding
from recurl.auditing.trace import Backward, Network
from recurl.wording import counted

ROWS = 40_000
"""At most about this many of a network's rows are judged."""
MOSTLY = 0.5
ENOUGH_ROWS = 200


@dataclass
class Learning:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    order: Order | None = None
    """Set if the network's inputs themselves identify steps."""
    compared: int = 0
    padded: int = 0


def check_learning(
    network: Network,
    chains: list[Chain],
    timeline: Timeline,
    actors: Actors,
    states: States,
    whole_run: bool,
) -> Learning:
    own, flaws, acted = _beyond_the_actor(chains, actors)
    stride = sum(map(len, own)) // ROWS + 1
    own = own[:: stride + (stride > 1 and stride % 2 == 0)]  # odd, to miss no alternating kind

    def judge(order: Order, states: States, rows: Callable[[Chain], ndarray | None]) -> Tally:
        sequences = Sequences(timeline, order, states)
        for chain in own:
            if (found := rows(chain)) is not None and len(found):
                sequences.judge(
                    chain.part(len(chain) - len(found)) if len(found) < len(chain) else chain, found
                )
        return sequences.tally

    result, tally = Learning(), Tally()
    if (table := _best_inputs(network, own, timeline, actors)) is not None:
        result.order = Order(timeline, table)
        tally = judge(result.order, states, Chain.inputs)
    if own and tally.share < MOSTLY:
        tallies = [
            judge(Order(timeline, table), states, lambda chain, c=columns: _observed(chain, c))  # type: ignore[misc]
            for table, columns in _observation_tables(own, timeline)
        ]
        tally = min(tallies, key=lambda tally: len(tally.flaws), default=tally)
    if own and tally.share < MOSTLY:
        tallies = [
            judge(Order(timeline, table), states, rows.get)
            for table, rows in _before_normalising(own, timeline)
        ]
        tally = max([tally, *tallies], key=lambda tally: tally.share)

    # Random warm-up episodes are unknown for a good reason; the rest must make up for them.
    warm_up = result.order is not None and result.order.unseen.bit_count() > len(timeline.steps) / 2
    if (
        own
        and not acted
        and tally.share < MOSTLY
        and not (warm_up and tally.recognised >= ENOUGH_ROWS)
    ):
        result.unchecked.append(
            f"Only {tally.share:.0%} of the steps that {network.name} learns from, at "
            f"{own[0].links[-1].call.site}, equal steps that were played. Noise between "
            "the env and the module has that effect, and so has a normaliser inside the encoder."
        )
        tally = Tally()
    tally.flaws += [*flaws, *_unpacked_padding(chains)]
    tally.chains = max(tally.chains, len(chains) if acted else 0)
    findings, unchecked = summarise(tally, network.name, whole_run)
    result.findings, result.unchecked = findings, result.unchecked + unchecked
    result.compared, result.padded = tally.recognised + acted, tally.padded
    return result


def _beyond_the_actor(chains: list[Chain], actors: Actors) -> tuple[list[Chain], list[Flaw], int]:
    """Sets aside the rows that are the actor's own calls: `check_acting` has judged those."""
    own, flaws, acted = [], [], 0
    for chain in chains:
        steps = [
            actors.steps.get(link.row) if len(link.call.x) == 1 else None for link in chain.links
        ]
        idle = [i for i, link in enumerate(chain.links) if link.row in actors.idle]
        known = [i for i, step in enumerate(steps) if step is not None]
        acted += int(chain.direct[known].sum())
        if len(idle) > 1:  # one may be a bootstrap from the final observation
            evidence = f"the last {len(idle)} rows of a sequence come after its episode's end"
            flaws.append(Flaw("padding", chain, idle[0], evidence))
        elif not known:
            own.append(chain)
        elif known[-1] < len(chain) - 1:
            own.append(chain.part(known[-1]))
        if chain.gradient_escapes and steps[0] is not None and steps[0].first:
            flaws.append(Flaw("gradient-leak", chain, 0))
    return own, flaws, acted


def _unpacked_padding(chains: list[Chain]) -> Iterator[Flaw]:
    for chain in chains:
        call, column, _ = chain.links[-1]
        reading = chain.backward.readings.get(call)
        if reading and reading.unpacked_padding and call.lengths[column] < len(call.x):
            evidence = f"{counted(reading.unpacked_padding, 'step')} that pad_packed_sequence added"
            yield Flaw("padding", chain, len(chain) - 1, evidence)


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
