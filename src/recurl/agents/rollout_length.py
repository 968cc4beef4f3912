"""How long rollouts and their sequences are, and whether gradient reaches as far as rewards do."""

import logging
import statistics
from collections.abc import Collection
from typing import Any

import numpy as np

from recurl.agents.ranks import Ranks
from recurl.experience.source import Episode
from recurl.experience.trajectory import Trajectory
from recurl.settings import ActorCriticSettings, BCSettings, Settings

logger = logging.getLogger("recurl")

_ENOUGH_EPISODES = 4
_RARELY = 8  # steps for each piece of news
_LONGEST_IN_STEP, _LONGEST_OTHERWISE = 1024, 256
_MOST_ROWS, _MOST_INPUT_BYTES = 65_536, 2**28  # of a rollout, over all envs


class RolloutLength:
    """With `rollout_growth`, sequences grow until they span an episode. It is `Stateful`."""

    checkpoint_only = True  # a saved agent keeps the `span` alone, as its episodes begin anew

    def __init__(self) -> None:
        self.span = 0  # of a sequence; 0 while the settings decide
        self._lead_in = 0  # if not 0, the next rollout has this length, and ends with its episodes
        self._has_warned, self._totals = False, np.zeros(5)

    def steps(self, settings: ActorCriticSettings) -> int:
        """Of the next rollout."""
        if not self._grown(settings):
            return settings.rollout_length
        return self._lead_in or self.span * settings.sequences_per_env

    def stride(self, settings: ActorCriticSettings) -> int | None:
        """The rows between stored states; None if the rollout is one sequence."""
        length = self._grown(settings) or settings.bptt_length
        return length if length and length < self.steps(settings) else None

    def reach(self, settings: Settings) -> int | None:
        """The steps through which gradient flows back."""
        return self._grown(settings) or settings.gradient_reach

    def minibatches(self, count: int, columns: int, settings: ActorCriticSettings) -> int:
        """Longer sequences make more minibatches, so that a step is learned from as often."""
        if count == 1 or not (span := self._grown(settings)):
            return count
        pairs = columns * settings.sequences_per_env // 2
        return max(count, min(pairs, round(count * span / settings.gradient_reach)))

    def grow(
        self,
        rollout: Trajectory,
        recent: Collection[Episode],
        settings: ActorCriticSettings,
        ranks: Ranks,
    ) -> None:
        """Chooses the next rollout's lengths, alike on all ranks."""
        self.span, self._lead_in = ranks.all_reduce_max(*self._next(rollout, recent, settings))

    def set_span(self, span: int) -> None:
        self.span, self._lead_in = min(max(0, span), _MOST_ROWS), 0

    def warn_of_late_rewards(
        self,
        rollout: Trajectory,
        recent: Collection[Episode],
        settings: Settings,
        reach: int | None = None,
    ) -> None:
        """Once, if episodes outlast the gradient's `reach`, and little is paid before their end.

        That is so if the last steps' rewards outweigh all others, or if news is rarer than once in
        a reach. News is a positive reward, or a changed one: a steady cost of living tells nothing.
        """
        reach = reach or self.reach(settings)
        if self._has_warned or reach is None or settings.core == "none":
            return
        if isinstance(settings, BCSettings):  # it has a label at every step
            return
        if _grows(settings) and not self.span:  # it will, once the rewards call for that
            return
        self._totals += _count(rollout)
        episodes, steps, news, paid_last, paid = self._totals
        if episodes < _ENOUGH_EPISODES or not recent:
            return
        self._totals[:] = 0
        length = statistics.median_low(episode.length for episode in recent)
        if length > reach and (news * reach < steps or 2 * paid_last > paid):
            self._has_warned = True
            logger.warning(
                "Episodes last about %d steps and their reward comes late, but gradient flows back "
                "through only %d. If the reward depends on something seen earlier than that, "
                "raise %s above the episodes' length.",
                length,
                reach,
                _limits(settings, length),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"span": self.span, "lead_in": self._lead_in}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.set_span(saved["span"])
        self._lead_in = saved["lead_in"]

    def _grown(self, settings: Settings) -> int:
        """A checkpoint brings the span back also where `resume` has turned the growth off."""
        return self.span if _grows(settings) else 0

    def _next(
        self, rollout: Trajectory, recent: Collection[Episode], settings: ActorCriticSettings
    ) -> tuple[int, int]:
        """The span and the lead-in.

        Episodes that all start and end together get a sequence to themselves. Others get sequences
        of twice their median length, of which at least half hold an episode whole.
        """
        ends = (rollout.terminated | rollout.truncated).numpy(force=True)
        if not ends.any() or len(recent) < _ENOUGH_EPISODES:
            return self.span, 0
        reach, lengths = settings.gradient_reach, [episode.length for episode in recent]
        twice = 2 * statistics.median_low(lengths)  # a trial counts as one episode
        are_in_step = len(set(lengths)) == 1 and (ends == ends[:, :1]).all()
        # Shorter rollouts would each show one phase of the episode, and pull the policy to and fro.
        has_phases = are_in_step and reach < lengths[0] <= _LONGEST_OTHERWISE and _varies(rollout)
        is_wanted = self.span or settings.rollout_growth == "always" or has_phases
        if not (is_wanted or (twice > reach and _is_sparse(rollout))):
            return 0, 0
        row_bytes = sum(value[0, 0].nbytes for value in rollout.inputs.values())
        most_rows = min(_MOST_ROWS, _MOST_INPUT_BYTES // max(1, row_bytes))
        room = most_rows // (ends.shape[1] * settings.sequences_per_env)
        asked = self.steps(settings)
        rows_are_steps = len(ends) == asked + 1  # no final observation was inserted
        if rows_are_steps and are_in_step:
            after_end = int(np.flatnonzero(ends[:, 0])[-1]) + 1
            resetting = int(not rollout.first[after_end, 0])  # the final observation takes a row
            if (steps := lengths[0] + resetting) <= min(room, _LONGEST_IN_STEP):
                lead_in = (after_end + resetting - asked) % steps
                return steps * max(1, round(reach / steps)), lead_in
        return max(reach, min(room, _LONGEST_OTHERWISE, twice // 32 * 32)), 0


def _grows(settings: Settings) -> bool:
    return isinstance(settings, ActorCriticSettings) and settings.rollout_growth != "none"


def _varies(rollout: Trajectory) -> bool:
    reward = rollout.reward[rollout.valid]
    return bool(reward.min() < reward.max())


def _is_sparse(rollout: Trajectory) -> bool:
    """Whether the rewards at episodes' ends outweigh all others, or gains come, but rarely."""
    _, steps, news, paid_last, paid = _count(rollout)
    return 2 * paid_last > paid or (news * _RARELY < steps and bool((rollout.reward > 0).any()))


def _count(rollout: Trajectory) -> list[Any]:
    reward, valid = rollout.reward.numpy(force=True), rollout.valid.numpy(force=True)
    is_last = (rollout.terminated | rollout.truncated).numpy(force=True)
    is_inner, size = valid & ~is_last, np.abs(reward)
    is_news = is_inner & (reward > 0)
    is_news[1:] |= is_inner[1:] & is_inner[:-1] & (reward[1:] != reward[:-1])
    return [*map(np.count_nonzero, (is_last, valid, is_news)), size[is_last].sum(), size.sum()]


def _limits(settings: Settings, length: int) -> str:
    names = ["rollout_length"] * isinstance(settings, ActorCriticSettings) + ["bptt_length"]
    return " and ".join(name for name in names if (getattr(settings, name) or length) < length)
