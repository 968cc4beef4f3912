"""The gated delta rule (Yang et al. 2024): a matrix that maps keys to values, for each head."""

import torch
from torch import Tensor

from recurl.ops.backend import Operator

EPSILON = 1e-6  # keeps a key or query of zeros from being divided by 0


def delta_step(
    matrix: Tensor, query: Tensor, key: Tensor, value: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """One write and one read: what is read [B, H], and the next `matrix` [B, heads, D, D].

    `query`, `key` and `value` are [B, H], with H = heads D. `gates` [B, 2 heads] holds each head's
    decay a, and then each head's writing strength b. With q and k scaled to length 1:

        S' = a S + b k (v - a S.T k).T;   read = S'.T q
    """
    heads = matrix.shape[1]
    q, k, v = (x.unflatten(1, (heads, 1, -1)) for x in (query, key, value))
    q, k = (x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for x in (q, k))
    decay, strength = gates[:, :heads, None, None], gates[:, heads:, None, None]
    kept = decay * matrix
    matrix = kept + k.transpose(2, 3) * (strength * (v - k @ kept))
    return (q @ matrix).flatten(1), matrix


@Operator
def delta_scan(
    matrix: Tensor, initial: Tensor, first: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """`delta_step` over `inputs` [T, B, ...]. Where `first[t]`, `initial` replaces the matrix."""
    reads = []
    for starts, *step in zip(first[..., None, None, None], *inputs, strict=True):
        read, matrix = delta_step(torch.where(starts, initial, matrix), *step)
        reads.append(read)
    return torch.stack(reads), matrix
