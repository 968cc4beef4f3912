"""The table for rewards: which step each pair of a loss is, and which rewards its target holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from recurl.auditing.counterfactual.experiments import CannotFollow, Experiments
from recurl.auditing.counterfactual.pairings import Record
from recurl.auditing.counterfactual.responses import Paired

STEPS = 3
"""The rewards of this many steps from the start of each marked episode are followed."""


@dataclass
class Credit:
    """One operation that pairs predictions with targets made of rewards."""

    pairs: Paired
    step: ndarray  # [n]: 0 to STEPS in a marked episode, where STEPS is any later one; else -1
    given: ndarray  # [STEPS, n]: the response to each step's reward; NaN if it is unknown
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
        return next((k for k in range(STEPS) if self.unit(k)), 0)

    def elsewhere(self) -> ndarray:
        """The responses to the `lead` reward in other episodes, and late in its own."""
        return np.concatenate([self.abroad(self.lead), self.at(self.lead, STEPS)])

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
        self.from_step = functools.cache(self._from_step)
        self._first_rewards = functools.cache(lambda: lab.run(lab.rewards(lab.first_steps)))
        others = lab.run(lab.observations(lab.other_steps))
        for pairs in self.paired:
            pairs.label(self.from_step(0), others)
        # Next-step autoreset plays a row for each final observation. It belongs to no episode.
        if shown := lab.observations(step for step in lab.played if step.final):
            finals = lab.run(shown)
            for pairs in self.paired:
                real = pairs.stays(finals)
                pairs.live, pairs.own = pairs.live & real, pairs.own & real
                pairs.foreign, pairs.mixed = pairs.foreign & real, pairs.mixed & real

    def credits(self) -> list[Credit]:
        lab, labelled = self.experiments, [pairs for pairs in self.paired if pairs.own.any()]
        if not labelled:
            raise CannotFollow(self._why_unlabelled())
        replays = [lab.run(lab.rewards(lab.marked_steps(k, k + 1))) for k in range(STEPS)]
        paid = [p for p in labelled if any(_known(p.change(replay)).any() for replay in replays)]
        credits = [
            self._credit(pairs, replays) for pairs in paid if not _weighs_errors(pairs, paid)
        ]
        if not credits:
            raise CannotFollow(
                "changing the rewards of episodes' first steps changed no target in a loss. The "
                "program may compute rewards of its own, or have drawn none of those steps"
            )
        return credits

    def _from_step(self, first: int) -> Record:
        """The replay in which marked episodes show other observations from step `first` on."""
        return self.experiments.run(
            self.experiments.observations(self.experiments.marked_steps(first))
        )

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

    def _why_unlabelled(self) -> str:
        again = self.experiments.run(())
        if any(pairs.moves(again).any() for pairs in self.paired):
            return "two runs with the same random numbers and env answers differ"
        if any(pairs.mixed.any() for pairs in self.paired):
            return (
                "predictions depend on other episodes' observations, as with a leak, or with a "
                "running normaliser that is not a wrapper of the env"
            )
        return "no prediction in a loss changed with the observations that the env's step returned"


def _weighs_errors(pairs: Paired, paid: list[Paired]) -> bool:
    """Whether it scales what holds the rewards already, as prioritised replay's weights do."""
    name, after = pairs.operation.name, pairs.operation.after
    return any(word in name for word in ("mul", "div", "dot")) and any(p.key in after for p in paid)


def _known(responses: ndarray) -> ndarray:
    return responses[~np.isnan(responses)]
