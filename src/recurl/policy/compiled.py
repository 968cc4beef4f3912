"""A policy's preprocessing and network as data, and the kernel that takes one step of them."""

import weakref
from typing import Any

import torch
from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.leaves import Arrays
from recurl.networks.joining import Joined
from recurl.networks.network import Network, SideBySide, as_one_program
from recurl.networks.preprocessing import Preprocessor
from recurl.ops import rollout
from recurl.ops.fusion import NotFusable, Watch

_latest: weakref.WeakKeyDictionary[Any, tuple[Any, Watch, Any]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def freeze(
    preprocessor: Preprocessor, network: Network | SideBySide, batch: int
) -> rollout.FrozenNetwork:
    """Valid until the weights or the statistics change; or `NotFusable`."""
    joined = Joined(*(part.encoder for part in network.parts.values()))
    compiled, features = as_one_program(network), preprocessor.as_features([*joined.widths])
    derives_mask = preprocessor.mask_names or preprocessor.selected
    mask, initial = preprocessor.action_mask if derives_mask else None, network.initial_state(batch)
    return rollout.FrozenNetwork(features, compiled, initial, mask, preprocessor.selected)


def step(
    preprocessor: Preprocessor,
    network: Network | SideBySide,
    inputs: Arrays,
    state: State,
    first: ndarray,
) -> tuple[Arrays, State] | None:
    """`Policy.forward` with the weights as they are now; None if it must run in PyTorch."""
    key = id(preprocessor), len(first), *inputs
    # Taken out while it is in use, so that another thread makes one of its own.
    known_key, watch, stepper = _latest.pop(network, (None, None, None))
    if not (watch and known_key == key and watch.is_current()):
        try:
            frozen = freeze(preprocessor, network, len(first))
        except NotFusable:
            return None
        watch = Watch(preprocessor, network)
        stepper = rollout.stepper(frozen, inputs, weights_hold=False)
        watch.also_values(but=frozen.network.weights)  # which the kernel reads where they lie
    result = stepper and stepper(inputs, state, first)
    _latest[network] = key, watch, stepper
    return result
