"""Lengthens sequences until they span an episode, so that gradient reaches its first step."""

import statistics
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from recurl.agents.reach import ENOUGH_EPISODES, is_sparse
from recurl.experience.source import Episode
from recurl.experience.trajectory import Trajectory
from recurl.settings import ActorCriticSettings

_LONGEST_IN_STEP, _LONGEST_OTHERWISE = 1024, 256
MOST_ROWS, _MOST_INPUT_BYTES = 65_536, 2**28  # of a rollout, over all envs


class Span(NamedTuple):
    length: int  # of a sequence; 0 while the settings decide
    lead_in: int = 0  # if not 0, the next rollout has this length, and ends with its episodes


def next_span(
    span: int,
    rollout: Trajectory,
    asked: int,
    recent: Collection[Episode],
    settings: ActorCriticSettings,
) -> Span:
    """After `rollout`, of `asked` env steps, whose sequences had the length `span`.

    Episodes that all start and end together get a sequence to themselves. Others get sequences of
    twice their median length, of which at least half hold an episode whole.
    """
    ends = (rollout.terminated | rollout.truncated).numpy(force=True)
    if not ends.any() or len(recent) < ENOUGH_EPISODES:
        return Span(span)
    reach, lengths = settings.gradient_reach, [episode.length for episode in recent]
    twice = 2 * statistics.median_low(lengths)  # a trial counts as one episode
    if not (span or settings.rollout_growth == "always" or (twice > reach and is_sparse(rollout))):
        return Span(0)
    row_bytes = sum(value[0, 0].nbytes for value in rollout.inputs.values())
    most_rows = min(MOST_ROWS, _MOST_INPUT_BYTES // max(1, row_bytes))
    room = most_rows // (ends.shape[1] * settings.sequences_per_env)
    rows_are_steps = len(ends) == asked + 1  # no final observation was inserted
    if rows_are_steps and len(set(lengths)) == 1 and (ends == ends[:, :1]).all():
        after_end = int(np.flatnonzero(ends[:, 0])[-1]) + 1
        resetting = int(not rollout.first[after_end, 0])  # next-step autoreset takes a step
        if (steps := lengths[0] + resetting) <= min(room, _LONGEST_IN_STEP):
            lead_in = (after_end + resetting - asked) % steps
            return Span(steps * max(1, round(reach / steps)), lead_in)
    return Span(max(reach, min(room, _LONGEST_OTHERWISE, twice // 32 * 32)))
