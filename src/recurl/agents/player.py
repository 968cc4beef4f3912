"""The half of an agent that acts: in training, in evaluation and for the user."""

import functools
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import nn

from recurl import kernels
from recurl.agents.acting import Actor, Predictor
from recurl.cores.base import State
from recurl.envs.spaces import Arrays, Spaces
from recurl.experience.collector import Policy
from recurl.networks.distributions import Distribution
from recurl.networks.network import Network, SideBySide
from recurl.networks.preprocessing import Preprocessor


class Player(nn.Module):
    """Turns a network into actions. `Agent` sets the attributes, and adds learning."""

    settings: Any
    spaces: Spaces
    device: torch.device
    steps: int
    rng: np.random.Generator
    preprocessor: Preprocessor
    network: Network | SideBySide  # what the collector runs; it has a head named "action"
    distribution: Distribution  # what that head's output means
    _predict_rng: np.random.Generator
    _has_played: bool

    def predict(
        self,
        observation: Any,
        state: State | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        reward: Any = None,
        action_mask: Any = None,
    ) -> tuple[Any, State]:
        """The action for a raw observation, or a batch of them, and the state to pass next time.

        `state` is None at first; `episode_start` has one flag per env. `reward` is the previous
        raw reward, required with `prev_reward`. Without an `action_mask`, all is allowed.
        """
        predictor = self._predictor(deterministic)
        return predictor(observation, state, episode_start, reward, action_mask)

    def actor(self, deterministic: bool = True) -> Actor:
        """A faster `predict` that keeps the state for you. It follows changes of the weights."""
        tensors = [*self.policy_network.parameters(), *self.preprocessor.buffers()]
        cached = functools.lru_cache(1)(lambda *version: self._predictor(deterministic))
        return Actor(lambda: cached(self.steps, *(tensor._version for tensor in tensors)))

    @property
    def backend(self) -> str:
        """Which path this agent's learning and acting take, in words."""
        core = self.policy_network.core
        compiled = self.device.type == "cpu" and kernels.available()
        acting = "compiled" if compiled else "PyTorch operators"
        if compiled and (self.settings.encoder is not None or callable(self.settings.core)):
            acting += ", apart from your own modules"
        return f"{type(core).__name__} core on {self.device}: {core.backend}; acting: {acting}"

    def explore(self, outputs: Arrays) -> ndarray:
        """The heads' outputs -> the actions [B, K] taken in training."""
        return self.distribution.sample(outputs["action"], self.rng)

    @property
    def policy_network(self) -> Network:
        """The network with the "action" head, which is all that `predict` needs."""
        networks = (module for module in self.network.modules() if isinstance(module, Network))
        return next(network for network in networks if "action" in network.heads)

    def policy(self, network: Network | SideBySide | None = None, choose: Any = None) -> Policy:
        """How to act, with the weights as they are now; by default, as in training."""
        network = self.network if network is None else network
        prepare, step = self.preprocessor.freeze(), network.freeze()
        return Policy(
            network.initial_state,
            lambda inputs, state, first: step(prepare(inputs, first), state, first),
            choose or self.explore,
        )

    def test_policy(self, deterministic: bool, rng: np.random.Generator) -> Policy:
        """How to act outside training, which it leaves undisturbed."""
        self._has_played = True

        def choose(outputs: Arrays) -> ndarray:
            if deterministic:
                return self.distribution.mode(torch.from_numpy(outputs["action"])).numpy()
            return self.distribution.sample(outputs["action"], rng)

        return self.policy(self.policy_network, choose)

    def _predictor(self, deterministic: bool) -> Predictor:
        policy = self.test_policy(deterministic, self._predict_rng)
        return Predictor(policy, self.spaces, self.settings, bool(self.preprocessor.has_seen_masks))
