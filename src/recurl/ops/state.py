"""A core's memory as a value, and the one way in which PyTorch code resets it."""

import torch
from torch import Tensor

State = dict[str, Tensor]
"""A core's memory as a value: a flat dict of tensors, batch first."""


def reset(state: State, initial: State, first: Tensor) -> State:
    """`initial` where `first` [B], else `state`. It selects, so a NaN dies with its episode."""
    return {
        name: torch.where(first.view(-1, *[1] * (value.ndim - 1)), initial[name], value)
        for name, value in state.items()
    }
