"""A policy's preprocessing and network as data, and the kernel that takes one step of them."""

import weakref
from typing import Any

import torch
from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.spaces import Arrays
from recurl.networks.network import Network, SideBySide, as_one_program
from recurl.networks.preprocessing import Preprocessor
from recurl.ops import rollout
from recurl.ops.program import Opaque, is_stock
from recurl.ops.watch import Watch

_latest: weakref.WeakKeyDictionary[Any, tuple[Any, Watch, Any]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def freeze(
    preprocessor: Preprocessor, network: Network | SideBySide, batch: int
) -> rollout.FrozenNetwork | None:
    """Valid until the weights or the statistics change; None unless all is stock."""
    if not (whole := as_one_program(network)):
        return None
    try:
        features = preprocessor.as_features(whole[0].vectors)
    except Opaque:
        return None
    return rollout.FrozenNetwork(features, whole[1], network.initial_state(batch))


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
        parts = network.values() if isinstance(network, SideBySide) else [network]
        frozen = freeze(preprocessor, network, len(first))
        if not (frozen and all(is_stock(part.core, "initial_state") for part in parts)):
            return None
        watch, stepper = Watch(preprocessor, network), rollout.stepper(frozen, inputs)
        watch.also_values(but=frozen.network.weights)  # which the kernel reads where they lie
    result = stepper and stepper(inputs, state, first, weights_hold=False)
    _latest[network] = key, watch, stepper
    return result
