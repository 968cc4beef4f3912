"""sb3-contrib's minibatches, with their sequences packed end to end instead of padded.

A minibatch is a run of steps from the flattened rollout, cut into sequences where an episode or
an env begins. sb3-contrib pads each to the longest, which can triple the rows. But a sequence
that begins an episode needs no stored state, so it can follow another in the same column.
"""

import heapq
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from sb3_contrib.common.recurrent.type_aliases import (
    RecurrentDictRolloutBufferSamples,
    RecurrentRolloutBufferSamples,
    RNNStates,
)
from torch import Tensor


def pack(episode_starts: ndarray, env_starts: ndarray) -> ndarray:
    """Two flags for each of N steps -> [columns, T]: the step in each place, or -1 for padding.

    A sequence that goes on from a stored state heads a column. The others, longest first, each go
    to the end of the column that is shortest so far.
    """
    count = len(episode_starts)
    starts = np.flatnonzero(episode_starts | env_starts | (np.arange(count) == 0))
    lengths, is_fresh = np.diff(starts, append=count), episode_starts[starts]
    width = max(np.count_nonzero(~is_fresh), count // lengths.max())
    heights = [(0, column) for column in range(width)]
    columns, times = np.empty_like(starts), np.empty_like(starts)
    for sequence in np.lexsort((-lengths, is_fresh)).tolist():
        height, column = heights[0]
        columns[sequence], times[sequence] = column, height
        heapq.heapreplace(heights, (height + int(lengths[sequence]), column))
    steps, places = np.arange(count), np.full((width, max(heights)[0]), -1)
    places[columns.repeat(lengths), steps + (times - starts).repeat(lengths)] = steps
    return places


def packed_samples(buffer: Any, batch_inds: ndarray, env_change: ndarray) -> Any:
    """The buffer's `_get_samples`: the same steps from the same states, with less padding."""
    places = pack(buffer.episode_starts[batch_inds, 0] != 0, env_change[batch_inds, 0] != 0)
    is_real = places.ravel() >= 0
    rows, heads = batch_inds[places.ravel()], batch_inds[places[:, 0]]  # padding repeats a step

    def take(array: ndarray) -> Tensor:
        return torch.from_numpy(array[rows])

    def states(*arrays: ndarray) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(array[heads].swapaxes(0, 1).copy()) for array in arrays)

    rest: dict[str, Any] = dict(
        actions=take(buffer.actions),
        old_values=take(buffer.values).flatten(),
        old_log_prob=take(buffer.log_probs).flatten(),
        advantages=take(buffer.advantages).flatten(),
        returns=take(buffer.returns).flatten(),
        lstm_states=RNNStates(
            states(buffer.hidden_states_pi, buffer.cell_states_pi),
            states(buffer.hidden_states_vf, buffer.cell_states_vf),
        ),
        episode_starts=take(buffer.episode_starts).flatten(),
        mask=torch.from_numpy(is_real).float(),
    )
    if isinstance(buffer.observations, dict):
        observations = {
            key: take(array).reshape(-1, *buffer.obs_shape[key])
            for key, array in buffer.observations.items()
        }
        return RecurrentDictRolloutBufferSamples(observations, **rest)
    observation = take(buffer.observations).reshape(-1, *buffer.obs_shape)
    return RecurrentRolloutBufferSamples(observation, **rest)
