"""Standardising observations."""

import torch
from torch import Tensor

from recurl.ops import backend, cpu

# Past the knee a standardised value grows ten times slower, up to the limit. A plain clip would
# make rare cues, which lie many deviations out, all look alike.
KNEE, SLOPE, LIMIT = 5.0, 0.1, 200.0


def standardize(x: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """(x - mean) / deviation as float32, for x [N, ...]; it is computed in the dtype of `mean`."""
    is_plain = mean.shape == deviation.shape == x.shape[1:] and not x.requires_grad
    if is_plain and backend.can_use_kernel(mean, deviation):
        z, kernel = cpu.network.floats(*x.shape), cpu.rowwise.standardize_bytes
        if x.dtype is torch.uint8 and type(x) is Tensor:
            kernel(x.contiguous().view(torch.int8), len(x), mean.numel(), mean, deviation, z)
            return z
        if backend.accepts(x := x.to(mean.dtype)):
            cpu.rowwise.standardize(x.contiguous(), len(x), mean.numel(), mean, deviation, z)
            return z
    x = x.to(mean.dtype)
    z = (x - mean).div_(deviation).clamp_(-LIMIT, LIMIT).to(torch.float32)
    return z.clamp(-KNEE, KNEE).lerp_(z, SLOPE)
