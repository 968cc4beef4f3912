"""Tells the actor's calls from the learner's, and gives each env step its row of them.

The actor's call is a network's last before an env step. Earlier ones, such as a bootstrap value
whose state is dropped, decide nothing. A network that reads each step only once it has been played,
as a critic or a context encoder may, is moved back by one.
"""

import itertools
import operator
from collections import Counter
from dataclasses import dataclass, field, replace

from numpy.lib.stride_tricks import sliding_window_view

from recurl.auditing.labelling.timeline import Step, Timeline
from recurl.auditing.trace import Backward, Call, EnvStep, Event, Network, Row, close

SAMPLE = 200


@dataclass
class Actors:
    steps: dict[Row, Step] = field(default_factory=dict)
    idle: set[Row] = field(default_factory=set)
    """Rows computed for an env that had finished and was not restarted."""
    sideways: list[Call] = field(default_factory=list)
    """Calls that took the envs of a batch for the steps of one sequence."""

    @property
    def is_sideways(self) -> bool:
        return len(self.sideways) > max(len(self.steps), 3)

    def networks(self) -> list[Network]:
        return list(dict.fromkeys(call.network for call, _ in self.steps))


def find_actors(events: list[Event], timeline: Timeline) -> Actors:
    finder = _Finder()
    before: list[Call] = []  # calls since the last env step: before a backward pass, and after
    after: list[Call] = []
    group: dict[int, Step] = {}  # the envs stepped since the last call
    for event in events:
        if isinstance(event, EnvStep):
            for step in timeline.acted.get(event, ()):
                group.setdefault(step.env, step)
        elif isinstance(event, Call | Backward):
            if group:
                finder.assign(list(group.values()), before, after)
                before, after, group = [], [], {}
            if isinstance(event, Call):
                after.append(event)
            else:
                before, after = before + after, []
    if group:
        finder.assign(list(group.values()), before, after)
    _drop_bystanders(timeline)
    _move_latecomers(timeline)
    _return_calls_before_resets(events, timeline)
    for step in timeline.steps:
        for row in step.rows.values():
            finder.actors.steps[row] = step
    return finder.actors


def episodes_acted(events: list[Event]) -> int:
    """In how many finished episodes a recurrent module acted. A random warm-up adds none."""
    events = seat_teams(events)
    timeline = Timeline(events)
    actors = find_actors(events, timeline)
    ended = {(step.env, step.episode) for step in timeline.steps if step.last}
    acted = {(step.env, step.episode) for step in actors.steps.values()}
    return len(ended if actors.is_sideways else acted & ended)


def seat_teams(events: list[Event]) -> list[Event]:
    """Gives each agent a row of its own, where several share an env's one reward and flag."""
    sizes: dict[int, Counter[int]] = {}
    call = None
    for event in events:
        call = event if isinstance(event, Call) else call
        if isinstance(event, EnvStep) and call is not None:
            agents, rest = divmod(call.width, len(event.done))
            acts = call.width in itertools.accumulate(event.action_shape, operator.mul)
            sizes.setdefault(event.env, Counter())[agents if acts and not rest else 1] += 1
            call = None
    teams = {env: size for env, seen in sizes.items() if (size := seen.most_common(1)[0][0]) > 1}
    return [
        _seated(e, teams[e.env]) if isinstance(e, EnvStep) and e.env in teams else e for e in events
    ]


def _seated(step: EnvStep, agents: int) -> EnvStep:
    rows, seen = agents * len(step.done), step.observations
    return replace(
        step,
        done=step.done.repeat(agents),
        endings=[ending for ending in step.endings for _ in range(agents)],
        reward=step.reward.repeat(agents),
        actions=None,
        observations=None if seen is None or seen.size % rows else seen.reshape(rows, -1),
        vector=True,
    )


class _Finder:
    def __init__(self) -> None:
        self.actors = Actors()
        self._columns: dict[int, tuple[int, int]] = {}  # env -> batch size, and its column there
        self._latest: dict[tuple[int, Network], Row] = {}

    def assign(self, steps: list[Step], before: list[Call], after: list[Call]) -> None:
        calls: dict[Network, list[Call]] = {}
        for call in after or [call for call in before if self._continues(call, steps)]:
            calls.setdefault(call.network, []).append(call)
        for network, own in calls.items():
            for step, row in zip(steps, self._rows(steps, own), strict=False):
                if step.idle:
                    self.actors.idle.add(row)
                else:
                    step.rows[network] = self._latest[step.env, network] = row

    def _rows(self, steps: list[Step], calls: list[Call]) -> list[Row]:
        count, last = len(steps), calls[-1]
        if last.width == count:
            self._columns |= {step.env: (count, i) for i, step in enumerate(steps) if count > 1}
            return [(last, i) for i in range(count)]
        if len(calls) >= count and all(call.width == 1 for call in calls[-count:]):
            return [(call, 0) for call in calls[-count:]]  # a call for each env, then all step
        seats = [self._columns.get(step.env, (0, 0)) for step in steps]
        if all(width == last.width for width, _ in seats):  # some envs have finished
            rows = [(last, column) for _, column in seats]
            self.actors.idle |= {(last, column) for column in range(last.width)} - set(rows)
            return rows
        if last.width == 1 and len(last.x) == count:
            self.actors.sideways.append(last)
        return []

    def _continues(self, call: Call, steps: list[Step]) -> bool:
        """For scripts that choose an action, then learn, then step."""
        if len(call.x) > 1 or call.width != len(steps):
            return False
        opens = all(step.first and _reads((call, i), step) for i, step in enumerate(steps))
        if opens and not call.start.any():  # an episode's first step has nothing to continue
            return True
        latest = (self._latest.get((step.env, call.network)) for step in steps)
        return any(
            row is not None and close(call.start[i], row[0].end[row[1]])
            for i, row in enumerate(latest)
        )


def _drop_bystanders(timeline: Timeline) -> None:
    """A critic that happens to run last in each update is no actor."""
    for lane in timeline.lanes:
        counts = Counter(network for step in lane.steps for network in step.rows)
        rare = [network for network, count in counts.items() if count < max(counts.values()) / 2]
        for step in lane.steps if rare else ():
            for network in rare:
                step.rows.pop(network, None)


def _move_latecomers(timeline: Timeline) -> None:
    """Gives a row to the step before, if its network keeps reading that step's observation."""
    played = {step for steps in timeline.acted.values() for step in steps}
    pairs = [
        pair
        for lane in timeline.lanes
        for pair in itertools.pairwise(step for step in lane.steps if step in played)
    ]
    for network in {network for step in played for network in step.rows}:
        rows = [(a, b, b.rows[network]) for a, b in pairs if network in b.rows]
        sample = rows[:: len(rows) // SAMPLE + 1]
        late = sum(_reads(row, before) for before, _, row in sample)
        on_time = sum(_reads(row, step) for _, step, row in sample)
        if late > 0.9 * len(sample) > on_time:
            for step in played:
                step.rows.pop(network, None)
            for before, _, row in rows:
                before.rows[network] = row


def _return_calls_before_resets(events: list[Event], timeline: Timeline) -> None:
    """A call made before `reset` has read the last episode's end, and not the new one's start."""
    position = {event: i for i, event in enumerate(events)}
    for lane in timeline.lanes:
        for before, step in itertools.pairwise(lane.steps):
            for network in [n for n, (call, _) in step.rows.items() if position[call] < step.born]:
                before.rows.setdefault(network, step.rows.pop(network))


def _reads(row: Row, step: Step) -> bool:
    """Whether the step's observation stands anywhere in what the row was made from."""
    (call, column), wanted = row, step.observation
    if wanted is None or call.observations is None:
        return False
    given = call.observations[call.lengths[column] - 1, column]
    return len(given) >= len(wanted) > 0 and bool(
        close(sliding_window_view(given, len(wanted)), wanted).any()
    )
