"""What keeps self-play from cycling.

In a game, each policy's gradient points at the best response to the last, so plain policy gradient
circles the equilibrium. A pull towards a trailing copy of the policy, the magnet, damps the circle
(magnetic mirror descent, Sokota et al. 2023). As the magnet follows, the pull leaves no bias.

The pull is split at the policy that acted, pi_old. Each advantage loses log(pi_old / magnet), and
PPO's loss adds the KL from pi_old. Without that second part the pull would not ease off within an
update, and a high learning rate would overshoot.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recurl.envs.maker import EnvMaker
from recurl.experience.trajectory import Trajectory
from recurl.settings import PPOSettings, Settings

S = TypeVar("S", bound=Settings)

_DEFAULTS = dict(
    self_play_kl=0.5,
    exploration_bonus=0.0,  # it would make a zero-sum game a cooperative one
    adaptive_credit=False,  # what a move causes changes as the opponent learns
    entropy_coef=0.1,
    entropy_coef_schedule="harmonic",  # at 0 it would stop mixing its moves, and be exploited
    learning_rate=6e-3,  # the pull keeps the policy's steps small, while its features learn
    learning_rate_schedule="linear",  # "auto" goes by the return, which stays 0
)


def with_defaults(settings: S, maker: EnvMaker, given: Collection[str]) -> S:
    """PPO's settings for self-play, in place of those that are still at PPO's own defaults."""
    ids = maker.spaces.agent_ids
    if not (isinstance(settings, PPOSettings) and ids and ids.take_turns and not maker.opponent):
        return settings
    kept = {*given, *(f"{name}_schedule" for name in given)}
    kept |= {name for name in _DEFAULTS if getattr(settings, name) != getattr(PPOSettings, name)}
    changes: Any = {name: value for name, value in _DEFAULTS.items() if name not in kept}
    return dataclasses.replace(settings, **changes)


def kl_from_actor(log_prob: Tensor, batch: Trajectory) -> Tensor:
    """r log r - r + 1 [T, B], with r = pi / pi_old. Its expectation is KL(pi || pi_old)."""
    log_ratio = torch.where(batch.valid, log_prob - batch.extras["log_prob"], 0)
    return log_ratio.exp() * (log_ratio - 1) + 1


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
