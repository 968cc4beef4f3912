"""Chooses what to change in the envs' answers, and runs a replay for each change.

Every third episode is *marked*, and one experiment changes the same thing in all marked episodes.
"""

import functools
import pickle
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from recurl.auditing.counterfactual.edits import Edit, has_final
from recurl.auditing.counterfactual.fork_server import ForkServer
from recurl.auditing.counterfactual.interventions import Statistics
from recurl.auditing.counterfactual.pairings import Record, Setup
from recurl.auditing.counterfactual.replay import Job, Playback
from recurl.auditing.labelling.table import StateTable
from recurl.auditing.labelling.timeline import Place, Step
from recurl.auditing.trace import Answer, Ending

ENOUGH_EPISODES = 9
USUAL_REPLAYS = 20
OUT_OF_TIME = "too little time was left. Raise --seconds (seconds=), or make the rollouts shorter"
_TAPE_ENDS = "the recorded steps ran out"
Episode = list[Step]


class CannotFollow(Exception):
    """Its message completes "Rewards could not be followed: ..."."""


class Experiments:
    def __init__(
        self, server: ForkServer, answers: list[Answer], table: StateTable, seconds: float
    ) -> None:
        timeline = table.timeline
        self._server, self._deadline = server, time.monotonic() + seconds
        self._numbers = {answer: number for number, answer in enumerate(answers)}
        self._steps, self._has_teams = timeline.steps, table.has_teams
        self._paid = [step for step in timeline.steps if self.number(step.paid_in) is not None]
        self._results: dict[Job, tuple[Record, str]] = {}
        if not self._paid:
            raise CannotFollow("the envs' answers are of a kind that the audit cannot change")
        # Equal rewards give returns so regular that a change in them can pass for a rescaling.
        noise = np.random.default_rng(0).uniform(0.7, 1, len(self._paid))
        uneven = [self._pay(s, s.reward * n) for s, n in zip(self._paid, noise, strict=True)]
        server.load(Playback(answers, uneven))

        early = frozenset(self._pay(step, 0).answer for step in self._paid if step.t < 2)
        setup = Setup(watched=early, blank_width=_blank_width(timeline.steps))
        ends = sorted(self._pay(step, 0).answer for step in self._paid if step.last)
        enough = ends[:ENOUGH_EPISODES][-1] + 1 if ends else len(answers)
        job = Job(setup, enough_answers=enough, enough_seconds=seconds / USUAL_REPLAYS)
        started = time.monotonic()
        self._run_all([job], seconds / 4)
        self.control, why = self._results[job]
        if not self.control:
            raise CannotFollow(f"a replay of the program made no update: {why or _TAPE_ENDS}")
        self._job = Job(setup, passes=tuple(found.number for found in self.control))
        self._used = self.control[-1].answers_used
        self._episodes = [_episodes(lane.steps) for lane in timeline.lanes]
        self._longest = max(step.t for step in timeline.steps if not step.final)
        self.marked = max(map(self._every_third, range(3)), key=self._variety)
        if not self.marked and time.monotonic() - started > job.enough_seconds:
            raise CannotFollow(OUT_OF_TIME)
        if not self.marked:
            raise CannotFollow("no episode began between the first step and an update")

    def run(self, edits: Iterable[Edit], may_stop: bool = False, **changes: Any) -> Record:
        """What a replay pairs when the answers are edited. `changes` are fields of `Setup`."""
        return self.run_until_it_stops(edits, may_stop, **changes)[0]

    def run_until_it_stops(
        self, edits: Iterable[Edit], may_stop: bool = True, **changes: Any
    ) -> tuple[Record, str]:
        """The same, and why the replay ended early, if it did."""
        job = replace(self._job, edits=tuple(edits), setup=replace(self._job.setup, **changes))
        self._run_all([job], self._deadline - time.monotonic())
        record, why = self._results[job]
        if not record and not may_stop:
            raise CannotFollow(f"a replay of the program made no update: {why or _TAPE_ENDS}")
        return record, why

    def run_ahead(self, experiments: Iterable[Iterable[Edit]]) -> None:
        """Runs these side by side, so that `run` finds them done."""
        jobs = [replace(self._job, edits=edits) for edits in map(tuple, experiments) if edits]
        self._run_all(jobs, self._deadline - time.monotonic())

    def hold_statistics(self) -> bool:
        """From now on replays use the control's batch statistics. Returns whether there are any."""
        held: Statistics = {}
        for found in self.control:
            for place, values in found.held.items():
                held.setdefault(place, []).extend(values)
        if held:
            self._job = replace(self._job, setup=replace(self._job.setup, holds=True, held=held))
        return bool(held)

    def observations(self, steps: Iterable[Step]) -> list[Edit]:
        """Replaces these steps' observations with others."""
        return [
            Edit(
                number,
                place.seat,
                "final observation" if place.in_info else "observation",
                step.index,
            )
            for step in steps
            for place in step.seen_in
            if (number := self.number(place)) is not None
        ]

    def rewards(self, steps: Iterable[Step]) -> list[Edit]:
        """Moves these steps' rewards all one way, and across zero, so that no clipping hides it."""
        way = -1 if sum(step.reward for step in self._paid) > 0 else 1
        return [
            self._pay(s, way * (max(way * s.reward, 0) + max(abs(s.reward), 1)))
            for s in steps
            if self.number(s.paid_in) is not None
        ]

    def truncations(self, steps: Iterable[Step]) -> list[Edit]:
        """Reports these steps' terminations as time limits."""
        return [self._pay(step, 0)._replace(kind="truncate") for step in steps]

    def is_given(self, final: Step) -> bool:
        """Whether the env gave the program this final observation."""
        return any(
            not place.in_info or has_final(pickle.loads(place.answer.pickled)[0])
            for place in final.seen_in
            if place.answer is not None
        )

    def marked_steps(self, first: int, end: int | None = None) -> list[Step]:
        return [s for episode in self.marked for s in episode[first:end] if not s.final]

    @functools.cached_property
    def other_steps(self) -> list[Step]:
        marked = set(self.marked_steps(0))
        return [step for step in self._steps if not step.final and step not in marked]

    @property
    def first_steps(self) -> list[Step]:
        """Each env's earliest step whose reward can be changed."""
        return list({step.env: step for step in reversed(self._paid)}.values())

    def last_steps(self, ending: Ending, marked: bool = False) -> list[Step]:
        """The steps that ended an episode so, in time to be learned from."""
        episodes = self.marked if marked else [e for lane in self._episodes for e in lane]
        return [e[-2] for e in episodes if len(e) > 1 and self._ending(e) == ending]

    def following(self, steps: Iterable[Step], distance: int) -> list[Step]:
        """One after a last step is the final observation, and two is the next episode's first."""
        later = ((step, self._steps[step.index + distance :][:1]) for step in steps)
        return [found[0] for step, found in later if found and found[0].env == step.env]

    @property
    def played(self) -> list[Step]:
        return self._paid

    def _ending(self, episode: Episode) -> Ending | None:
        """A bare `done` is a termination only if other episodes have lasted longer."""
        if len(episode) < 2 or not self._is_in_time(episode[-2].paid_in):
            return None
        last = episode[-2]
        return "terminated" if last.ending == "done" and last.t < self._longest else last.ending

    def _every_third(self, phase: int) -> list[Episode]:
        """Agents of one world may share rewards and observations, so they are marked together."""
        return [
            episode
            for lane, episodes in enumerate(self._episodes)
            for episode in episodes[(phase + lane * (not self._has_teams)) % 3 :: 3]
            if episode[0].first and not episode[0].spare and self._is_in_time(episode[0].paid_in)
            if any(map(self._is_in_time, episode[0].seen_in))
        ]

    def _variety(self, episodes: list[Episode]) -> tuple[int, int, int]:
        """Best are starts inside a rollout, where a return can cross, then many kinds of end."""
        joints = [(self._steps[e[0].index - 2], e[0]) for e in episodes if e[0].episode]
        inside = [last for last, first in joints if last.round == first.round]
        ends = {("own", self._ending(episode)) for episode in episodes}
        ends |= {("before", last.ending) for last in inside or [last for last, _ in joints]}
        return bool(inside), sum(ending is not None for _, ending in ends), len(episodes)

    def _is_in_time(self, place: Place | None) -> bool:
        return (number := self.number(place)) is not None and number < self._used

    def number(self, place: Place | None) -> int | None:
        return None if place is None or place.answer is None else self._numbers.get(place.answer)

    def _pay(self, step: Step, reward: float) -> Edit:
        assert step.paid_in is not None
        assert step.paid_in.answer is not None
        return Edit(self._numbers[step.paid_in.answer], step.paid_in.seat, "reward", float(reward))

    def _run_all(self, jobs: list[Job], seconds: float) -> None:
        if not (jobs := [job for job in dict.fromkeys(jobs) if job not in self._results]):
            return
        if seconds <= 0:
            raise CannotFollow(OUT_OF_TIME)
        started = time.monotonic()
        for job, sent in zip(jobs, self._server.run(jobs, seconds), strict=True):
            why = sent.pop() if sent and isinstance(sent[-1], str) else None
            if why is None and time.monotonic() - started >= seconds and (job.passes or not sent):
                raise CannotFollow(OUT_OF_TIME)
            self._results[job] = sent, "it crashed" if why is None else why


def _blank_width(steps: list[Step]) -> int:
    seen = [step.observation for step in steps if step.observation is not None]
    widths = {len(observation) for observation in seen}
    return widths.pop() if len(widths) == 1 and all(map(np.any, seen)) else 0


def _episodes(steps: list[Step]) -> list[Episode]:
    """Cut where state must not pass, so a trial of several episodes counts as one."""
    starts = [i for i, step in enumerate(steps) if step.first or i == 0]
    return [steps[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
