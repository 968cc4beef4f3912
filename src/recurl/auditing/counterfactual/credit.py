"""The table for rewards: which step each pair of a loss is, and which rewards its target holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from recurl.auditing.counterfactual.edits import Edit
from recurl.auditing.counterfactual.experiments import Experiments
from recurl.auditing.counterfactual.pairings import Record
from recurl.auditing.counterfactual.responses import Paired

STRONG = 0.2
"""Of a reward's credit at its own step. Running statistics move other targets by less."""
STEPS = 3
"""The rewards of this many steps from the start of each marked episode are followed singly."""


@dataclass
class Credit:
    """One operation that pairs predictions with targets made of rewards."""

    pairs: Paired
    step: ndarray  # [n]: 0 to STEPS in a marked episode, where STEPS is any later one; else -1
    given: ndarray  # [STEPS + 1, n]: the response to each step's reward; NaN if it is unknown
    bootstraps: bool
    """A target depends on the observations after its prediction's."""
    first_rewards: Callable[[], Record]
    """Runs the replay in which each env's very first reward is another."""

    def at(self, reward_step: int, loss_step: int) -> ndarray:
        """The known responses to one step's reward, at another step of the same episode."""
        return _known(self.given[reward_step, self.step == loss_step])

    def abroad(self, reward_step: int) -> ndarray:
        """The same in other episodes."""
        return _known(self.given[reward_step, self.pairs.foreign])

    @property
    def lead(self) -> int:
        """The first step whose reward is seen at its own target. A burn-in hides earlier ones."""
        return next((k for k in range(STEPS + 1) if self.unit(k)), 0)

    def elsewhere(self) -> ndarray:
        """The responses to the `lead` reward in other episodes, and late in its own."""
        late = [self.at(self.lead, STEPS)] * (self.lead < STEPS)
        return np.concatenate([self.abroad(self.lead), *late])

    @property
    def can_show_crossing(self) -> bool:
        """Not if rewards pass through running statistics, which move all later targets a little."""
        lead, unit = self.lead, abs(self.unit(self.lead))
        later = _known(self.given[lead, self.step > lead])
        is_known = self.pairs.operation.has_clear_target and len(self.abroad(lead)) > 0
        return is_known and bool(unit) and not ((later != 0) & (abs(later) < STRONG * unit)).any()

    def ignores_the_past(self) -> bool:
        """Whether rewards are seen to reach no later step, as running statistics would let them."""
        later = _known(self.pairs.response(self.first_rewards(), self.step == 0)[self.step > 0])
        return len(later) > 0 and not later.any()

    def unit(self, reward_step: int) -> float:
        """A middle one of the responses to a reward at its own step; 0 if there is none."""
        own = self.at(reward_step, reward_step)
        return float(np.quantile(own[own != 0], 0.5, method="lower")) if own.any() else 0.0


class CreditTable:
    def __init__(self, experiments: Experiments) -> None:
        self.experiments = lab = experiments
        keys = dict.fromkeys(key for found in lab.control for key in found.pairs)
        self.paired = [Paired(key, lab.control) for key in keys]
        others = lab.observations(lab.other_steps)
        # Next-step autoreset plays a row for each final observation. It belongs to no episode.
        shown = lab.observations(step for step in lab.played if step.final)
        lab.run_ahead([others, shown, self._observations(0), self._observations(1)])
        for pairs in self.paired:
            pairs.label(self.from_step(0), lab.run(others))
            if shown:
                real = pairs.stays(lab.run(shown))
                pairs.live, pairs.own = pairs.live & real, pairs.own & real
                pairs.foreign, pairs.mixed = pairs.foreign & real, pairs.mixed & real
        self.labelled = [pairs for pairs in self.paired if pairs.own.any()]

    @functools.cached_property
    def credits(self) -> list[Credit]:
        """Later rewards are tried all at once, if the first ones show too little."""
        if not self.labelled:
            return []
        lab = self.experiments
        rewards = [lab.rewards(lab.marked_steps(k, k + 1)) for k in range(STEPS)]
        lab.run_ahead([*rewards, *map(self._observations, range(STEPS + 1))])
        replays = [lab.run(edits, may_stop=True) if edits else lab.control for edits in rewards]
        found = self._paid_in([*replays, []])
        late = lab.rewards(lab.marked_steps(STEPS))
        if late and not any(credit.unit(credit.lead) for credit in found):
            found = self._paid_in([*replays, lab.run(late, may_stop=True)])
        return found

    def without_rewards(self) -> list[Credit]:
        """Every operation whose targets are more than a mask, for a program's own rewards."""
        return [self._credit(p, [[]] * (STEPS + 1)) for p in self.labelled if p.has_real_targets]

    def from_step(self, first: int) -> Record:
        """The replay in which marked episodes show other observations from step `first` on."""
        edits = self._observations(first)
        return self.experiments.run(edits) if edits else self.experiments.control

    def _observations(self, first: int) -> list[Edit]:
        return self.experiments.observations(self.experiments.marked_steps(first))

    def _paid_in(self, replays: list[Record]) -> list[Credit]:
        paid = [p for p in self.labelled if any(_known(p.change(r)).any() for r in replays)]
        return [self._credit(pairs, replays) for pairs in paid if not _weighs_errors(pairs, paid)]

    def _first_rewards(self) -> Record:
        return self.experiments.run(self.experiments.rewards(self.experiments.first_steps))

    def _credit(self, pairs: Paired, replays: list[Record]) -> Credit:
        # A prediction belongs to the latest step whose observation it depends on.
        step, bootstraps = np.where(pairs.own, STEPS, -1), False
        for k in reversed(range(STEPS)):
            earlier = pairs.own & pairs.stays(self.from_step(k + 1))
            step[earlier] = k
            bootstraps |= bool(
                _known(pairs.response(self.from_step(k + 1), pairs.own)[earlier]).any()
            )
        given = np.array([pairs.response(replay, pairs.own) for replay in replays])
        return Credit(pairs, step, given, bootstraps, self._first_rewards)

    def why_not(self) -> str:
        """Why there are no credits."""
        if self.labelled:
            return (
                "rewards change the loss, but no target that it subtracts from a prediction or "
                "multiplies with one was seen to hold them"
            )
        again = self.experiments.run(())
        if any(pairs.moves(again).any() for pairs in self.paired):
            return "two runs with the same random numbers and env answers differ. Seed them all"
        if any(pairs.mixed.any() for pairs in self.paired):
            return (
                "predictions depend on other episodes' observations, as with a leak or a running "
                "normaliser. Turn such a normaliser off for the audit"
            )
        return "no prediction in a loss changed with the observations that the env's step returned"


def _weighs_errors(pairs: Paired, paid: list[Paired]) -> bool:
    """Whether it scales what holds the rewards already, as prioritised replay's weights do."""
    name, after = pairs.operation.name, pairs.operation.after
    return any(word in name for word in ("mul", "div", "dot")) and any(p.key in after for p in paid)


def _known(responses: ndarray) -> ndarray:
    return responses[~np.isnan(responses)]
