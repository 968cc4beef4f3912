"""Does the actor carry its state through each episode, and no further?"""

import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from recurl.auditing.checks.matching import Producers
from recurl.auditing.checks.timeline import Step, Timeline
from recurl.auditing.checks.wording import called_from, times
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.trace import Call, Network, Row, close
from recurl.wording import counted

_RESET = (
    "Replace every part of that env's state with the initial state before the first observation "
    "of each episode, after `terminated` and after `truncated`. If memory is meant to last N "
    "episodes, pass --trial-episodes N."
)
_AUTORESET = (
    "This vector env restarts one step after it reports the end, so the state was cleared one "
    "step early. Clear it one step later, or make the env with autoreset_mode=SAME_STEP."
)


@dataclass
class Acting:
    """What one network did while acting."""

    network: Network
    initial: list[ndarray] = field(default_factory=list)
    """States, other than zero, that episodes start from."""
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    never_carries: bool = False

    def is_initial(self, state: ndarray, piece: slice = slice(None)) -> bool:
        part = state[piece]
        return not part.any() or any(close(part, known[piece]) for known in self.initial)


def check_acting(
    network: Network,
    timeline: Timeline,
    producers: Producers,
    trained: set[Row],
    trial_episodes: int,
) -> Acting:
    """Compares the state that goes into each step with the state that came out of the last."""
    judge = _Judge(network, timeline, producers, trained)
    for lane in timeline.lanes:
        before, opened, in_trial = None, None, 1
        for step in lane.steps:
            opened = step if step.first else opened
            if network not in step.rows:
                continue
            if opened is not None and before is not None and in_trial < trial_episodes:
                kept = judge.is_carried(before, step)
                opened.first, in_trial = not kept, in_trial + 1 if kept else 1
            elif opened is not None:
                in_trial = 1
                judge.at_start(before, step)
            elif before is not None and not step.final:
                judge.inside(before, step)
            before, opened = step, None
    return judge.conclude()


class _Judge:
    def __init__(
        self, network: Network, timeline: Timeline, producers: Producers, trained: set[Row]
    ) -> None:
        self._network, self._timeline = network, timeline
        self._producers, self._trained = producers, trained
        self._acting = Acting(network)
        self._leaks: list[tuple[Step, str]] = []
        self._foreign: list[tuple[Step, Row]] = []
        self._dropped: list[Step] = []
        self._carried = self._unknown = self._inside = 0
        self._unrelated: list[Step] = []
        firsts = [step for step in timeline.steps if step.first and network in step.rows]
        if firsts:
            # The very first state cannot have leaked. A later one is an initial state if most
            # episodes share it and no call made it.
            earliest = min(firsts, key=lambda step: step.rows[network][0].tick)
            shared = np.mean(
                close(np.array(list(map(self._start, firsts))), self._start(firsts[-1]))
            )
            made = producers.of(*firsts[-1].rows[network]) is not None
            known = [earliest] + [firsts[-1]] * bool(shared > 0.5 and not made)
            self._acting.initial += [start for start in map(self._start, known) if start.any()]

    def is_carried(self, before: Step, step: Step) -> bool:
        return bool(close(self._start(step), self._end(before)))

    def at_start(self, before: Step | None, step: Step) -> None:
        start, row = self._start(step), step.rows[self._network]
        if self._acting.is_initial(start) or (step.spare and row not in self._trained):
            return
        share = 0.0 if before is None else self._share_kept(start, self._end(before))
        if before is not None and share:
            early = before.final and self._acting.is_initial(self._start(before))
            what = "the state" if share == 1 else f"{share:.0%} of the state"
            self._leaks.append((step, "" if early else f"{what} that the last episode ended with"))
        elif (source := self._producers.of(*row)) is None:
            self._unrelated.append(step)
        elif self._reads_twice(source, row):
            self._foreign.append((step, source))
        else:
            self._leaks.append((step, f"a state made earlier at {source[0].site}"))

    def inside(self, before: Step, step: Step) -> None:
        start, end = self._start(step), self._end(before)
        self._inside += 1
        if close(start, end, 1e-2):  # loosely: it may have been stored in half precision
            self._carried += 1
        elif any(
            self._acting.is_initial(start, piece) and not self._acting.is_initial(end, piece)
            for piece in self._network.pieces
        ):
            self._dropped.append(step)
        elif (source := self._producers.of(*step.rows[self._network])) is None:
            self._unknown += 1
        elif step.index == before.index + 1 and not self._recomputes(source, before):
            self._foreign.append((step, source))

    def conclude(self) -> Acting:
        acting = self._acting
        if self._unrelated and self._carried and self._unknown <= self._carried / 2:
            acting.initial += [self._start(step) for step in self._unrelated[:64]]  # random starts
        elif self._unrelated:
            self._cannot_tell("changes its state between calls, so resets cannot be told")
        if self._unknown and self._carried > self._unknown and not self._leaks:
            self._cannot_tell("is sometimes given a state that no call returned")
        if self._one_step_late():
            self._cannot_tell(
                "resets one step after the env reports an end, and the env does not say when it "
                "restarts (give it metadata['autoreset_mode'])"
            )
            return acting
        if self._leaks:
            acting.findings.append(self._leak())
        drops = [step for step in self._dropped if not (self._leaks and self._beside_an_end(step))]
        if drops and not (
            self._leaks and len(drops) <= len(self._leaks) * 1.2 and self._several_envs()
        ):
            acting.findings.append(self._drop(drops))
        if self._foreign:
            acting.findings.append(self._wrong_state())
        skipped = sum(a.t + 1 != b.t for a, b in self._neighbours())
        if skipped:
            message = f"The actor did not run on every observation: {times(skipped)}, some went by."
            fix = "Unless frames are skipped on purpose, run the network on random actions too."
            acting.findings.append(note("steps-skipped", self._any_call().site, message, fix))
        return acting

    def _leak(self) -> Finding:
        step, what = self._leaks[0]
        call = step.rows[self._network][0]
        episodes = counted(len(self._leaks), "episode")
        message = (
            f"While acting, {self._network.name} began {episodes} with old state: "
            f"{step} got {what or 'a state that had read the final observation of the last one'}."
        )
        return fault(
            "episode-leak", call.site, message + called_from(call), _RESET if what else _AUTORESET
        )

    def _drop(self, drops: list[Step]) -> Finding:
        call = drops[0].rows[self._network][0]
        self._acting.never_carries = not self._carried and len(drops) == self._inside
        extent = f"{len(drops)} of {self._inside}" if self._carried else f"all {len(drops)}"
        message = (
            f"While acting, {self._network.name}'s state, or a part of it, was cleared inside an "
            f"episode at {extent} steps, first at {drops[0]}."
        )
        fix = (
            "Pass each step the state that the last one returned, across rollouts, updates and "
            "evaluations. Keep it in a variable of the actor's, and clear only finished envs."
        )
        return fault("state-dropped", call.site, message + called_from(call), fix)

    def _wrong_state(self) -> Finding:
        step, (source, _) = self._foreign[0]
        call = step.rows[self._network][0]
        message = (
            f"While acting, {self._network.name} got a state that was not its own last one "
            f"{times(len(self._foreign))}, first at {step}. It was made at {source.stack[-1]}."
        )
        fix = (
            "Drop the state that a bootstrap, a learner or an evaluation returns; keep the actor's."
        )
        return fault("wrong-start-state", call.site, message + called_from(call), fix)

    def _share_kept(self, start: ndarray, end: ndarray) -> float:
        """How much of `end` survives in `start`, whole or scaled down."""
        kept = np.isclose(start, end, rtol=1e-3, atol=0) & (start != 0)
        for known in self._acting.initial:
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
        fresh = len(earlier.x) == 1 and self._acting.is_initial(earlier.start[column])
        return fresh and bool(close(earlier.last_input(column), call.last_input(own)))

    def _one_step_late(self) -> bool:
        """Right for an env that restarts on the next step, and wrong for one that does at once."""
        leaks = [step for step, _ in self._leaks]
        late = {step.index - 1 for step in self._dropped}
        unsure = all(self._timeline.maybe_next_step.get(step.env) for step in leaks)
        return unsure and sum(step.index in late for step in leaks) > 0.8 * len(leaks)

    def _beside_an_end(self, step: Step) -> bool:
        """A reset one step early or late is one fault, and the leak names it."""
        return step.t == 1 or step.last

    def _several_envs(self) -> bool:
        """Then about as many drops as leaks mean that the wrong env was reset."""
        return len({step.env for step, _ in self._leaks}) > 1

    def _neighbours(self) -> list[tuple[Step, Step]]:
        seen = [step for step in self._timeline.steps if self._network in step.rows]
        pairs = itertools.pairwise(seen)
        return [(a, b) for a, b in pairs if (a.env, a.episode) == (b.env, b.episode)]

    def _cannot_tell(self, why: str) -> None:
        self._acting.unchecked.append(f"{self._network.name} at {self._any_call().site} {why}.")

    def _any_call(self) -> Call:
        return next(
            s.rows[self._network][0] for s in self._timeline.steps if self._network in s.rows
        )

    def _start(self, step: Step) -> ndarray:
        call, column = step.rows[self._network]
        return call.start[column]

    def _end(self, step: Step) -> ndarray:
        call, column = step.rows[self._network]
        return call.end[column]
