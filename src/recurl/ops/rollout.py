"""A policy as data, for the kernel that collects a rollout. `Collector` is its definition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.ops import backend, cpu
from recurl.ops.network import Compiled, is_holding_weights
from recurl.ops.state import State

DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
"""Of the observations and actions that the kernel takes."""
DTYPE_CODES = {np.dtype(name): code for code, name in enumerate(DTYPES)}  # `dtype.name` is slow

SCALED, STANDARDIZED, ONE_HOT = range(3)
CATEGORICAL, EPSILON_GREEDY, GAUSSIAN, SQUASHED_GAUSSIAN = range(4)


class Feature(NamedTuple):
    """`width` features of an input x: (x - shift) / divisor; or, one-hot, a 1 at each x - shift."""

    kind: int
    width: int
    shift: ndarray | float = 0.0
    divisor: ndarray | float = 1.0


class Sampling(NamedTuple):
    """How actions are drawn from a distribution's noise."""

    kind: int
    spread: ndarray | float = 0.0  # each entry's deviation; epsilon; the bounds of a log deviation


class FrozenNetwork(NamedTuple):
    features: dict[str, Feature]  # by input, in the order of the network's
    network: Compiled
    initial: State
    # The action mask for these inputs, if it is more than the input "action_mask".
    mask: Callable[[dict[str, torch.Tensor]], torch.Tensor | None] | None = None
    selected: str | None = None  # the list that the action is an index into


class FrozenPolicy(NamedTuple):
    frozen: FrozenNetwork
    sampling: Sampling
    noise: Callable[..., ndarray]  # (*shape) -> [*shape, numbers for one draw]


def obstacle(policy: FrozenPolicy, spaces: Spaces) -> str | None:
    """Why the kernel does not take these observations and actions, as a clause."""
    if spaces.mask_leaves:
        return "the kernel does not read masks in the observation"
    for dtype in (*(leaf.dtype for leaf in spaces.leaves), spaces.action.dtype):
        if dtype not in DTYPE_CODES:
            return f"the kernel has no {dtype}"
    size = spaces.action_size * (2 if policy.sampling.kind == SQUASHED_GAUSSIAN else 1)
    size = size if spaces.choices is None else int(spaces.choices.sum())
    fits = policy.frozen.network.layout.outputs.get("action") == size
    fits = fits and (spaces.choices is None) == (policy.sampling.kind >= GAUSSIAN)
    return None if fits else "the action head is not that of its distribution"


def collecting(*arguments: Any) -> Any:
    return cpu.collecting.Collecting(*arguments)


def may_step() -> bool:
    """Whether a kernel may take a single step, for weights that may have changed since the last."""
    return not (torch.is_grad_enabled() or is_holding_weights()) and backend.can_use_kernel()


def stepper(frozen: FrozenNetwork | None, like: Arrays, weights_hold: bool) -> Any:
    """A function that steps `frozen` on inputs `like` these; None if there is no such kernel."""
    if not (frozen and _takes(frozen, like)):
        return None
    return cpu.stepping.Stepper(frozen, like, weights_hold)


def _takes(frozen: FrozenNetwork, inputs: Arrays) -> bool:
    are_known = all(array.dtype in DTYPE_CODES for array in inputs.values())
    return are_known and inputs.keys() >= frozen.features.keys()
