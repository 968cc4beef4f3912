"""Attention over a sliding window, for a whole sequence at once."""

import torch
from torch import Tensor

from recurl.ops.backend import Operator

_CHUNK = 256  # steps that PyTorch attends over at once; their scores take quadratic memory


@Operator
def attend(
    heads: int,
    first: Tensor,
    seen: Tensor,
    x: Tensor,
    positions: Tensor,
    cache: Tensor,
    initial: Tensor,
) -> tuple[Tensor, Tensor]:
    """Queries, keys and values x [T, B, 3 H] -> what each step reads [T, B, H], the last cache.

    `cache` and `initial` are [B, 2 H, W - 1] and `positions` [H, W], oldest first. Step t sees
    itself and `seen[t]` earlier steps; where `first[t]`, those come from `initial`.
    """
    reads = []
    for chunk in zip(first.split(_CHUNK), seen.split(_CHUNK), x.split(_CHUNK), strict=True):
        read, cache = _attend_densely(heads, *chunk, positions, cache, initial)
        reads.append(read)
    return torch.cat(reads), cache


def steps_since_start(first: Tensor) -> Tensor:
    """[T, B]: how long ago `first` was last set; more than t if it has not been by step t."""
    t = torch.arange(len(first), device=first.device)[:, None]
    return t - torch.where(first, t, -1).cummax(0).values


def _attend_densely(
    heads: int,
    first: Tensor,
    seen: Tensor,
    x: Tensor,
    positions: Tensor,
    cache: Tensor,
    initial: Tensor,
) -> tuple[Tensor, Tensor]:
    """Scores each query against all slots (initial, cache, new), then picks out its window."""
    (T, B), (H, W) = first.shape, positions.shape
    cache = torch.where(first[0, :, None, None], initial, cache)
    slots = torch.cat([initial, cache, x[..., H:].permute(1, 2, 0)], -1)
    t, distance = torch.arange(T, device=x.device), torch.arange(W - 1, -1, -1, device=x.device)
    age = steps_since_start(first).T[..., None]
    before_start = (age <= t[:, None]) & (distance > age)
    window = torch.where(before_start, W - 1 + age, 2 * (W - 1) + t[:, None]) - distance
    index = window[:, None].expand(B, heads, T, W)

    query = x[..., :H].unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)
    # A weight of 0 would not keep another episode's NaN out of a product; its own gets it below.
    keys, values = slots.nan_to_num(0, 0, 0).unflatten(1, (2, heads, -1)).unbind(1)
    spoilt = ~slots.isfinite().all(1)[:, None, None].expand(B, heads, T, -1).gather(-1, index)
    scores = (query @ keys).gather(-1, index) + query @ positions.unflatten(0, (heads, -1))
    scores = scores.masked_fill(spoilt, torch.nan)
    weights = scores.masked_fill(distance > seen.T[:, None, :, None], -torch.inf).softmax(-1)
    weights = weights.new_zeros(B, heads, T, slots.shape[-1]).scatter(-1, index, weights)
    read = (weights @ values.mT).permute(2, 0, 1, 3).flatten(2)
    return read, slots.gather(-1, window[:, -1:, 1:].expand_as(cache))
