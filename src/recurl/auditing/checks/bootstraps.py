"""Which values enter a target at an episode's end?"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from recurl.auditing.checks.credit import CROSSING_FIX, at, is_isolated, lines_of
from recurl.auditing.counterfactual.credit import Credit, CreditTable
from recurl.auditing.counterfactual.edits import Edit
from recurl.auditing.counterfactual.pairings import Record
from recurl.auditing.findings import Finding, note
from recurl.auditing.labelling.timeline import Step
from recurl.auditing.sites import Site

_TERMINAL_FIX = (
    "Nothing follows a termination: target = r + gamma * (1 - terminated) * V(next). Check that "
    "the flag is the one that this step returned."
)
_TIME_LIMIT_FIX = (
    "Unless the observation tells the time left, bootstrap from the final observation when an "
    "episode is truncated, and only cut the value off when it is terminated."
)
PAST_END_FIX = "Reset the env after `terminated or truncated`."


class Bootstraps:
    def __init__(self, table: CreditTable, credits: list[Credit]) -> None:
        self._table, self._lab, self._credits = table, table.experiments, credits
        # In `total -= term`, the running sum is no target, though it moves with other steps' heads.
        self._targeted = [c for c in credits if c.pairs.operation.has_clear_target or c.bootstraps]
        self._isolated = [credit for credit in self._targeted if is_isolated(credit)]
        self._shows_finals = any(step.final for step in self._lab.played)

    def fault(self, knows_starts: bool) -> Finding | None:
        lab = self._lab
        # Where the actor is shown final observations, their own rows' statistics move too.
        if self._shows_finals:
            finals = lab.observations(lab.following(lab.last_steps("terminated", marked=True), 1))
            found = self._by_value(finals, self._isolated, lambda credit: credit.pairs.own)
        else:
            finals = lab.observations(lab.following(lab.last_steps("terminated"), 1))
            found = self._by_value(finals, self._targeted, None)
        if found is not None:
            message = "The value of the observation that terminated an episode enters its targets."
            return at("terminal-bootstrapped", found.pairs.operation, message, _TERMINAL_FIX)
        return self._value_of_another_episode() if knows_starts else None

    def _value_of_another_episode(self) -> Finding | None:
        lab, marked = self._lab, self._table.from_step(0)
        reached = [
            credit
            for credit in self._isolated
            if _any(credit.pairs.response(marked, credit.pairs.own)[credit.pairs.foreign])
        ]
        if not reached:
            return None
        starts = set(lab.following(lab.last_steps("terminated"), 2)) & set(lab.marked_steps(0, 1))
        if found := self._by_value(lab.observations(starts), reached, _foreign):
            message = (
                "After a termination, the value of the next episode's start enters the target."
            )
            return at("terminal-bootstrapped", found.pairs.operation, message, _TERMINAL_FIX)
        if found := self._by_value(lab.observations(lab.marked_steps(0)), reached, _foreign):
            message = "The value of one episode's observation enters the targets of another."
            fix = f"At a time limit, bootstrap from the final observation. {CROSSING_FIX}"
            return at("return-crosses-episode", found.pairs.operation, message, fix)
        return None

    def _by_value(
        self, edits: list[Edit], credits: list[Credit], rows: Callable[[Credit], ndarray] | None
    ) -> Credit | None:
        """Where targets move with these observations, and stop moving once the heads are silent.

        A reward that the program computes from the next observation would go on moving.
        """

        def moves(credit: Credit, replay: Record) -> bool:
            if rows is None:
                return _any(credit.pairs.change(replay))
            return _any(credit.pairs.response(replay, credit.pairs.own)[rows(credit)])

        if not edits or not credits:
            return None
        replay = self._lab.run(edits, may_stop=True)
        if not (moved := [credit for credit in credits if moves(credit, replay)]):
            return None
        heads = frozenset().union(*(credit.pairs.operation.heads for credit in self._credits))
        before, after = (self._lab.run(e, may_stop=True, silenced=heads) for e in ((), edits))
        changes = ((credit, credit.pairs.change(after, before)) for credit in moved)
        return next((c for c, change in changes if (change == 0).any() and not _any(change)), None)

    def time_limit(self, has_time_limit: bool, step_site: Site) -> Finding | None:
        """From a time limit that was reached, or else from terminations reported as such."""
        lab, bootstraps = self._lab, any(credit.bootstraps for credit in self._credits)
        if steps := lab.last_steps("truncated"):
            if not bootstraps and not any(credit.at(1, 0).any() for credit in self._credits):
                return None  # each step learns from its own reward alone
            if not any(map(lab.is_given, lab.following(steps, 1)[:8])):
                return None  # the script can only bootstrap in some other way
            replay = lab.run(lab.observations(lab.following(steps, 1)), may_stop=True)
            message = (
                "No target holds the value of the observation at which an episode was truncated."
            )
        elif has_time_limit and (steps := self._declared_terminations()):
            replay, why = lab.run_until_it_stops(lab.truncations(steps))
            if "called step where" in why:
                message = (
                    "When a replay was told `truncated`, it stepped the env again without a reset."
                )
                return note("played-past-end", step_site, message, PAST_END_FIX)
            if not bootstraps:
                return None
            message = (
                "When a replay was told `truncated` in place of `terminated`, no target changed."
            )
        else:
            return None
        if len(replay) < len(lab.control) or any(
            _any(c.pairs.change(replay)) for c in self._credits
        ):
            return None
        paid = lab.run(lab.rewards(steps), may_stop=True)  # did any loss read those steps?
        for credit in sorted(self._credits, key=lambda credit: not credit.bootstraps):
            if _any(credit.pairs.change(paid)):
                site, lines = credit.pairs.operation.stack[0], lines_of(credit.pairs.operation)
                cause = credit.pairs.operation.target.discounted
                return note("time-limit-as-terminal", site, message, _TIME_LIMIT_FIX, lines, cause)
        return None

    def _declared_terminations(self) -> list[Step]:
        return [step for step in self._lab.last_steps("terminated") if step.ending == "terminated"]


def _foreign(credit: Credit) -> ndarray:
    return credit.pairs.foreign


def _any(change: ndarray) -> bool:
    return bool(np.nan_to_num(change).any())
