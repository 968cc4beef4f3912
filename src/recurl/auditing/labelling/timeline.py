"""The envs' own account of what happened: each env's steps, in order, cut into episodes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from recurl.auditing.sites import Site
from recurl.auditing.trace import (
    Answer,
    Autoreset,
    Backward,
    Ending,
    EnvReset,
    EnvStep,
    Event,
    Network,
    Row,
    Seat,
)


class Place(NamedTuple):
    """Where in the envs' answers an observation or a reward stands."""

    answer: Answer | None
    seat: Seat | None
    """None if the env is no batch."""
    in_info: bool = False


@dataclass(eq=False)
class Step:
    """One observation of one env."""

    env: int
    episode: int
    t: int
    round: int
    first: bool
    """No state may come into this step."""
    observation: ndarray | None
    last: bool = False
    final: bool = False
    """The observation that ended the episode. Only next-step autoreset shows it to the actor."""
    spare: bool = False
    """Played only because another env had not finished its episode yet."""
    idle: bool = False
    """The env had finished, and was never restarted."""
    action: int | None = None
    born: int = -1
    """For an episode's first step, the position among the events of the `reset` that made it."""
    rows: dict[Network, Row] = field(default_factory=dict)
    """The actor's calls on this observation."""
    index: int = -1
    ending: Ending | None = None
    """For an episode's last step."""
    cut_at: Site | None = None
    """For an episode's first step, the `reset` that cut the one before short."""
    given_at: Site | None = None
    """The call of `reset` or `step` that returned the observation."""
    seen_in: list[Place] = field(default_factory=list)
    reward: float = 0.0
    paid_in: Place | None = None
    """Where the reward for this step's action stands."""

    def __str__(self) -> str:
        return f"step {self.t} of env {self.env}'s episode {self.episode}"


@dataclass(eq=False)
class Lane:
    """One env's steps. The last is the observation that awaits an action."""

    number: int
    steps: list[Step]
    agent: Any = None

    def advance(self, observation: ndarray | None, place: Place) -> None:
        before = self.steps[-1]
        after = Step(self.number, before.episode, before.t + 1, before.round, False, observation)
        after.seen_in.append(place)
        self.steps.append(after)

    def restart(self, observation: ndarray | None, places: list[Place]) -> None:
        before = self.steps[-1]
        if before.t == 0:  # nothing was played since the last reset
            self.steps.pop()
        else:
            before.final = self.steps[-2].last = True
            self.steps[-2].ending = self.steps[-2].ending or "cut"
        episode = before.episode + (before.t > 0)
        self.steps.append(Step(self.number, episode, 0, before.round, True, observation))
        self.steps[-1].seen_in += places

    def wait(self, observation: ndarray | None, place: Place, round: int) -> None:
        """A team's agent was away. Its row is read afresh, and is never acted on."""
        before = self.steps[-1]
        before.final, before.round = True, round
        self.steps.append(Step(self.number, before.episode, 0, round, True, observation))
        self.steps[-1].seen_in.append(place)

    def restart_at_once(self) -> None:
        """What came with the flag was the next episode's first observation."""
        final = self.steps[-1]
        self.restart(final.observation, final.seen_in)
        final.observation = None
        final.seen_in = [place._replace(in_info=True) for place in final.seen_in]


class Timeline:
    def __init__(self, events: list[Event], whole_run: bool = False) -> None:
        """In a `whole_run`, an env that is stepped without a reset is at an episode's start."""
        self.lanes: list[Lane] = []
        self.acted: dict[EnvStep, list[Step]] = {}
        """The steps whose actions each call of `env.step` carried out."""
        self.round_of: dict[Backward, int] = {}
        self.maybe_next_step: dict[int, bool] = {}
        """By lane: its vector env does not say when it restarts, and no reward has told."""
        self.played_past_end: list[tuple[Step, Site]] = []
        self.lost: list[EnvStep] = []
        """Calls that stepped some of a batch's envs, and did not say which."""
        self._whole_run = whole_run
        self._lanes: dict[int, list[Lane]] = {}
        self._modes, self._restarting = _modes(events), _restarting(events)
        self._batch_start: dict[Lane, int] = {}
        self._round, learning = 0, False
        self._widest = _widest(events)
        for position, event in enumerate(events):
            if isinstance(event, Backward):
                self.round_of[event], learning = self._round, True
            elif isinstance(event, EnvStep):
                self._round, learning = self._round + learning, False
                self._step(event, self._lanes_of(event.env))
            elif isinstance(event, EnvReset) and event.env in self._widest:
                self._reset(event, self._lanes_of(event.env), position)
        for lanes in self._lanes.values():
            if any(step.spare for lane in lanes for step in lane.steps):
                self._mark_spare(lanes, unfinished=True)
        self.steps = [step for lane in self.lanes for step in lane.steps]
        for index, step in enumerate(self.steps):
            step.index = index

    def _lanes_of(self, env: int) -> list[Lane]:
        if env not in self._lanes:
            numbers = range(len(self.lanes), len(self.lanes) + _width(self._widest[env]))
            self._lanes[env] = [Lane(n, [Step(n, 0, 0, 0, self._whole_run, None)]) for n in numbers]
            self.lanes += self._lanes[env]
        return self._lanes[env]

    def _step(self, event: EnvStep, lanes: list[Lane]) -> None:
        mode = self._modes[event.env]
        if event.which is not None:
            lanes = [lanes[number] for number in event.which]
        elif len(event.done) != len(lanes):
            self.lost.append(event)
            return
        self.acted[event] = []
        for i, lane in enumerate(lanes):
            observation = None if event.observations is None else event.observations[i]
            lane.agent = event.agents[i] if event.agents else None
            seat = Seat(i, len(lanes), lane.agent) if event.vector else None
            step, place = lane.steps[-1], Place(event.answer, seat)
            if event.pending is not None and event.pending[i]:  # it waits for its next turn
                self.acted[event].append(step)
                continue
            if event.absent is not None and event.absent[i] and not step.final:
                self.acted[event].append(step)
                lane.wait(observation, place, self._round)
                continue
            if step.final and (mode != "next-step" or event.done[i]):
                step = self._after_the_end(lane, event, i)
            step.round, step.reward, step.paid_in = self._round, float(event.reward[i]), place
            self.acted[event].append(step)
            if step.final and mode == "next-step" and not step.idle:
                lane.restart(observation, [place])
                continue
            step.action = None if event.actions is None else int(event.actions[i])
            lane.advance(observation, place)
            lane.steps[-1].given_at = event.site
            if event.done[i]:
                step.last = lane.steps[-1].final = True
                step.ending = event.endings[i]
                if mode == "same-step":
                    lane.restart_at_once()

    def _after_the_end(self, lane: Lane, event: EnvStep, i: int) -> Step:
        """A finished env is stepped again, with no reset in sight."""
        step = lane.steps[-1]
        if not event.done[i] or event.env in self._restarting:
            lane.restart_at_once()  # or one step late, which only a reward can rule out
            possible = self.maybe_next_step.get(lane.number, event.vector)
            self.maybe_next_step[lane.number] = possible and not event.reward[i]
        elif event.vector:
            step.idle = True
        else:  # the script plays on, as past a time limit that it ignores
            self.played_past_end.append((lane.steps[-2], event.site))
            step.final = lane.steps[-2].last = False
        return lane.steps[-1]

    def _reset(self, event: EnvReset, lanes: list[Lane], position: int) -> None:
        chosen, like, given = _chosen(event, lanes), self._widest[event.env], event.observations
        given = None if like.agents else given
        # A reset of some envs returns the observations of all, or of those alone.
        rows = dict(enumerate(range(len(lanes))))
        if given is not None and like.observations is not None:
            of_all = given.size == len(lanes) * like.observations.shape[1]
        else:
            of_all = event.which is None or len(event.which) == len(lanes)
        if not of_all and len(chosen) < len(lanes):
            rows = {i: row for row, i in enumerate(chosen)}
        fits = given is not None and rows and given.size % len(rows) == 0
        observations = given.reshape(len(rows), -1) if given is not None and fits else None
        if len(chosen) == len(lanes) > 1:
            self._mark_spare(lanes)
        for i, row in rows.items():
            lane = lanes[i]
            place = Place(event.answer, Seat(row, len(rows), lane.agent) if like.vector else None)
            before = lane.steps[-1]
            if i not in chosen:
                before.seen_in.append(place)
                continue
            is_cut = before.t > 0 and not before.final
            lane.restart(None if observations is None else observations[row], [place])
            lane.steps[-1].born, lane.steps[-1].cut_at = position, event.site if is_cut else None
            lane.steps[-1].given_at = event.site
            if len(chosen) == len(lanes):
                self._batch_start[lane] = len(lane.steps) - 1

    def _mark_spare(self, lanes: list[Lane], unfinished: bool = False) -> None:
        """If all are reset just as one finishes, the others may have been playing only to wait."""
        batches = [lane.steps[self._batch_start.get(lane, 0) :] for lane in lanes]
        finishing = [steps for steps in batches if steps[-1].final or steps[-1].first]
        if unfinished or (finishing and all(any(s.last for s in steps) for steps in batches)):
            for steps in batches:
                awaited = not unfinished and finishing == [steps]
                for step in steps:
                    step.spare = step.episode > steps[0].episode and not awaited


def _width(step: EnvStep) -> int:
    return len(step.done) if step.which is None else int(step.which.max()) + 1


def _widest(events: list[Event]) -> dict[int, EnvStep]:
    """For each env, the call of `step` that shows how many it has in its batch."""
    steps = (event for event in events if isinstance(event, EnvStep))
    return {step.env: step for step in sorted(steps, key=_width)}


def _restarting(events: list[Event]) -> set[int]:
    """The envs that go on after an end, though nobody ever resets them then."""
    ended: dict[int, ndarray] = {}
    went_on, were_reset = set(), set()
    for event in events:
        if isinstance(event, EnvReset) and np.any(ended.pop(event.env, False)):
            were_reset.add(event.env)
        elif isinstance(event, EnvStep) and event.which is None:
            before, ended[event.env] = ended.get(event.env, event.done[:0]), event.done
            if before.shape == event.done.shape and (before & ~event.done).any():
                went_on.add(event.env)
    return went_on - were_reset


def _chosen(event: EnvReset, lanes: list[Lane]) -> list[int]:
    everyone, which = list(range(len(lanes))), event.which
    if which is None or (len(lanes) == 1 and which.dtype != bool):
        return everyone
    is_mask = which.dtype == bool or (np.isin(which, (0, 1)).all() and which.tolist() != everyone)
    if len(which) == len(lanes) and is_mask:
        return np.flatnonzero(which).tolist()
    return [int(i) for i in which] if np.isin(which, everyone).all() else everyone


def _modes(events: list[Event]) -> dict[int, Autoreset]:
    steps: dict[int, list[EnvStep]] = {}
    for event in events:
        if isinstance(event, EnvStep):
            steps.setdefault(event.env, []).append(event)
    modes: dict[int, Autoreset] = {}
    for env, seen in steps.items():
        said = {step.autoreset for step in seen}
        if all(step.done.all() for step in seen):  # every episode is one step long
            said.add("same-step")
        ranked: tuple[Autoreset, ...] = ("next-step", "same-step", "none", "unknown")
        modes[env] = next(mode for mode in ranked if mode in said)
    return modes
