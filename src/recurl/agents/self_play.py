"""What keeps self-play from cycling.

In a game, each policy's gradient points at the best response to the last, so plain policy gradient
circles the equilibrium. A pull towards a trailing copy of the policy, the magnet, damps the circle
(magnetic mirror descent, Sokota et al. 2023). As the magnet follows, the pull leaves no bias.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import nn

from recurl.envs.maker import EnvMaker
from recurl.settings import PPOSettings, Settings

S = TypeVar("S", bound=Settings)

_DEFAULTS = dict(
    self_play_kl=1.0,
    exploration_bonus=0.0,  # it would make a zero-sum game a cooperative one
    entropy_coef=0.1,
    entropy_coef_schedule="linear",
    learning_rate_schedule="linear",  # "auto" goes by the return, which stays 0
)
_GIVEN_WITH = {"entropy_coef": "entropy_coef_schedule", "learning_rate": "learning_rate_schedule"}


def with_defaults(settings: S, maker: EnvMaker, given: Collection[str]) -> S:
    """PPO's settings for self-play, apart from those that were `given`."""
    ids = maker.spaces.agent_ids
    if not (isinstance(settings, PPOSettings) and ids and ids.take_turns and not maker.opponent):
        return settings
    kept = {*given, *(_GIVEN_WITH.get(name) for name in given)}
    changes: Any = {name: value for name, value in _DEFAULTS.items() if name not in kept}
    return dataclasses.replace(settings, **changes)


class Magnet:
    """A moving average of a network's weights, from the first `follow` on. It is `Stateful`."""

    def __init__(self) -> None:
        self._network: Any = None
        self._saved: dict[str, Any] = {}  # until there is a network to put them into

    def follow(self, network: nn.Module, rate: float) -> Any:
        """Polyak averaging with coefficient `rate`. Returns the average as a network."""
        if self._network is None:
            self._network = copy.deepcopy(network).requires_grad_(False).eval()
            self._network.load_state_dict(self._saved or network.state_dict())
        with torch.no_grad():
            torch._foreach_lerp_([*self._network.parameters()], [*network.parameters()], rate)
        return self._network

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self._network is None else dict(self._network.state_dict())

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._network, self._saved = None, {name: value.clone() for name, value in saved.items()}
