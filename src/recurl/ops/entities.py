"""The two operators on a list, given as rows [..., most, 1 + F] that begin with 1 if present.

Neither reads the numbers of a row that is absent. `cpu/entities.py` has their kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]


def pool(rows: Tensor, encode: Function) -> Tensor:
    """With e = encode(row) >= 0 [W]: mean(e), max(e) and log(1 + count), [..., 2 W + 1].

    An empty list gives zeros.
    """
    present, numbers = _split(rows)
    codes = torch.where(present, encode(numbers), 0.0)  # none is negative, so 0 is no maximum
    count = present.to(rows.dtype).sum(-2)
    return torch.cat([codes.sum(-2) / count.clamp(min=1), codes.amax(-2), (1 + count).log()], -1)


def point(rows: Tensor, query: Tensor, key: Function, score: Function, size: int) -> Tensor:
    """score(key(row) + query) [..., size] for the first `size` rows, and 0 past the last.

    `query` is [..., W]. An absent row is scored as one of zeros.
    """
    _, numbers = _split(rows[..., :size, :])
    scores = score(key(numbers) + query.unsqueeze(-2)).squeeze(-1)
    return nn.functional.pad(scores, (0, size - scores.shape[-1]))


def _split(rows: Tensor) -> tuple[Tensor, Tensor]:
    present = rows[..., :1] > 0.5
    return present, torch.where(present, rows[..., 1:], 0.0)
