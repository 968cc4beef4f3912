"""The backward recursion behind returns and advantages."""

import torch
from torch import Tensor

from recurl.ops import backend, cpu


def discounted_sum(terms: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = terms[t] + discounts[t] * y[t + 1], all [T, B]; a zero discount stops even a NaN."""
    dtype = torch.result_type(terms, discounts)
    sums = terms.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if sums.shape == discounts.shape and backend.accepts(sums, discounts):
        cpu.rowwise.discounted_sum(sums, discounts.contiguous(), *sums.shape)
        return sums
    for t in reversed(range(len(sums) - 1)):
        sums[t] += torch.where(discounts[t] == 0, 0, discounts[t] * sums[t + 1])
    return sums
