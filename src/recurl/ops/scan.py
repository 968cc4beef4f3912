"""The linear recurrence that minGRU and LRU share: h[t] = decay[t] h[t - 1] + drive[t].

The last two axes of every tensor are [parts, H]: one part for real numbers, two for complex ones
(re, im). Complex dtypes would not do, as ONNX and half precision lack them.
"""

import torch
from torch import Tensor

from recurl.ops.backend import Operator


@Operator
def linear_scan(
    decay: Tensor, drive: Tensor, state: Tensor, initial: Tensor, first: Tensor
) -> Tensor:
    """Every h [T, B, parts, H], from `state` [B, parts, H]. `decay` is [T or 1, B, parts, H].

    Where `first[t]` ([T, B]) is set, `initial` takes the place of h[t - 1].
    """
    first = first[..., None, None]
    cut = torch.cat([torch.ones_like(first[:1]), first[1:]])
    start = torch.cat([torch.where(first[0], initial, state)[None], initial.expand_as(drive[1:])])
    drive = torch.where(cut, multiply(decay, start) + drive, drive)
    return _by_halves(decay.expand_as(drive), drive, cut)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The product of real or complex numbers [..., parts, H]."""
    if a.shape[-2] == 1:
        return a * b
    (a_re, a_im), (b_re, b_im) = a.unbind(-2), b.unbind(-2)
    return torch.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], -2)


def _by_halves(decay: Tensor, drive: Tensor, cut: Tensor) -> Tensor:
    """The scan in logarithmic depth and linear work; where `cut`, h[t] is drive[t] alone.

    Two steps in a row act as one, so a scan of half the length gives h at the odd steps, and one
    more step from those gives the even ones.
    """
    T = len(drive)
    if T == 1:
        return drive

    def advance(h: Tensor, steps: slice) -> Tensor:
        return multiply(decay[steps], torch.where(cut[steps], 0, h)) + drive[steps]

    early, late = slice(0, T - 1, 2), slice(1, T, 2)
    pairs = multiply(decay[late], torch.where(cut[late], 0, decay[early]))
    odd = _by_halves(pairs, advance(drive[early], late), cut[early] | cut[late])
    even = torch.cat([drive[:1], advance(odd[: (T - 1) // 2], slice(2, T, 2))])
    return torch.cat([torch.stack([even[: T // 2], odd], 1).flatten(0, 1), even[T // 2 :]])
