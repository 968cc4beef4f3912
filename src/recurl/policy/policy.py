"""The policy: normalisers, network, distribution, and what is carried from step to step."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recurl.cores.base import State
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.networks.distributions import Distribution
from recurl.networks.network import Network, SideBySide
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.ops import rollout
from recurl.ops.backend import in_float32
from recurl.ops.fusion import NotFusable, fusable, require, why_changed, why_not_fusable
from recurl.ops.network import holding_weights
from recurl.policy import compiled

PREV_ACTION = "recurl/prev_action"
EPISODES = "recurl/episodes"  # begun in the current trial

Array = TypeVar("Array", Tensor, ndarray)
Choose = Callable[[Arrays], ndarray]
"""The heads' outputs -> actions [B, K]."""


class History(NamedTuple):
    """The settings that make earlier steps inputs."""

    prev_action: bool
    prev_reward: bool
    trial_episodes: int

    def inputs(self, action: Array, reward: Array, is_unit_box: bool) -> dict[str, Array]:
        """From the last action [B, K] and float32 reward [B]. Other floats are clipped later."""
        inputs = {"prev_reward": reward} if self.prev_reward else {}
        if self.prev_action:
            inputs["prev_action"] = action.clip(-1, 1) if is_unit_box else action
        return inputs


@fusable("__call__")
@dataclass(frozen=True)
class Sampler:
    """Chooses by drawing from a distribution. An `epsilon` takes the place of its own."""

    distribution: Any
    rng: np.random.Generator
    epsilon: float | ndarray | None = None

    def __call__(self, outputs: Arrays) -> ndarray:
        options = () if self.epsilon is None else (self.epsilon,)
        return self.distribution.sample(outputs["action"], self.rng, *options)


def sent_by_value(cls: type) -> None:
    """Has `multiprocessing` send copies. PyTorch would share the weights with the other process."""
    ForkingPickler.register(cls, lambda thing: (pickle.loads, (pickle.dumps(thing),)))


@fusable("forward", "read", "choose")
class Policy(nn.Module):
    """It shares its modules with the agent, and holds no state. `step` defines how it acts.

    Without a `chooser` it takes the likeliest action.
    """

    def __init__(
        self,
        spaces: Spaces,
        history: History,
        preprocessor: Preprocessor,
        network: Network | SideBySide,
        distribution: Distribution,
        chooser: Choose | None = None,
    ) -> None:
        super().__init__()
        self.preprocessor, self.network, self.distribution = preprocessor, network, distribution
        self.spaces, self.history, self.chooser = spaces, history, chooser
        self._laid_out: dict[Any, Any] = {}

    def initial_state(self, batch: int) -> State:
        """The network's."""
        return self.network.initial_state(batch)

    def nothing_carried(self, batch: int) -> State:
        """What `step` keeps in the state beside the network's memory, before any step."""
        carried = {}
        if self.history.prev_action:
            carried[PREV_ACTION] = torch.from_numpy(self.spaces.no_action(batch))
        if self.history.trial_episodes > 1:
            carried[EPISODES] = torch.zeros(batch, dtype=torch.int64)
        return carried

    def step(
        self, observations: Tensors, state: State, episode_start: Tensor, reward: Tensor
    ) -> tuple[Tensor, State]:
        """Raw observations [B, ...] and the last reward [B] -> the action [B, K], the next state.

        `state` is the network's, and what is carried. "action_mask" may be among the observations.
        """
        memory, inputs, first = dict(state), dict(observations), episode_start
        carried, before = {}, memory.pop(PREV_ACTION, reward)
        if self.history.trial_episodes > 1:
            begun, inputs["episode_start"] = memory.pop(EPISODES), episode_start
            first = episode_start & (begun % self.history.trial_episodes == 0)
            carried[EPISODES] = torch.where(first, 1, begun + episode_start)
        if self.history.prev_action:  # at a start it may be anything, even no action at all
            before = torch.where(first[:, None], 0, before)
        inputs |= self.history.inputs(before, reward, self.spaces.is_unit_box)
        outputs, memory = self(inputs, memory, first)
        if self.chooser is None:
            action = self.distribution.mode(outputs["action"]).cpu()
        else:
            action = torch.as_tensor(self.chooser(_arrays(outputs)))
        return action, memory | carried | (
            {PREV_ACTION: action} if self.history.prev_action else {}
        )

    def forward(self, inputs: Tensors, memory: State, first: Tensor) -> tuple[Tensors, State]:
        """Inputs [B, ...] as a rollout stores them -> the heads' outputs, and the next memory."""
        if rollout.may_step() and first.is_cpu:
            found = compiled.step(
                self.preprocessor, self.network, _arrays(inputs), memory, first.numpy()
            )
            if found:
                return {name: torch.from_numpy(x) for name, x in found[0].items()}, found[1]
        features, first = self.features(inputs, first)
        return self.network.step(features, memory, first)

    def features(self, inputs: Tensors, first: Tensor) -> tuple[Tensors, Tensor]:
        """The network's input and `first`, on its device. Leaves of other spaces are not read."""
        own = {leaf.name for leaf in self.spaces.leaves}
        inputs = {k: v for k, v in inputs.items() if k in own or not k.startswith("obs")}
        features, device = self.preprocessor(inputs, first), self.network.device
        if device.type != "cpu":
            features, first = {k: v.to(device) for k, v in features.items()}, first.to(device)
        return features, first

    def read(self, inputs: Arrays, memory: State, first: ndarray) -> tuple[Arrays, State]:
        """`forward` on arrays, for many steps in a row: it is valid until the weights change."""
        if (key := ("stepper", len(first))) not in self._laid_out:
            self._laid_out[key] = None
            with contextlib.suppress(NotFusable):
                frozen = self._frozen_network(len(first))
                self._laid_out[key] = rollout.stepper(frozen, inputs, weights_hold=True)
        if (stepper := self._laid_out[key]) and (found := stepper(inputs, memory, first)):
            return found
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with torch.no_grad(), in_float32(self.network.device), holding_weights(self._laid_out):
            outputs, memory = self(tensors, memory, torch.from_numpy(first))
        return _arrays(outputs), memory

    def choose(self, outputs: Arrays) -> ndarray:
        """The heads' outputs -> actions [B, K]."""
        if self.chooser is None:
            return self.distribution.mode(torch.from_numpy(outputs["action"])).numpy()
        return self.chooser(outputs)

    def sampler(self) -> Sampler:
        """The chooser, if it just draws from a built-in distribution; else `NotFusable`."""
        if not isinstance(self.chooser, Sampler):
            raise NotFusable("the actions are chosen by Python code")
        require(why_changed(self.chooser) or why_changed(self.chooser.distribution))
        require(why_changed(self, but=["forward", "read"]))
        return self.chooser

    def frozen(self, batch: int) -> rollout.FrozenPolicy:
        """As data, for a batch of envs, until the weights change; or `NotFusable`."""
        frozen, sampler = self._frozen_network(batch), self.sampler()
        sampling = sampler.distribution.as_sampling(sampler.epsilon)
        if not (sampling and self.spaces.is_plain):
            raise NotFusable("the kernel does not draw such actions")
        noise = functools.partial(sampler.distribution.noise, sampler.rng)
        return rollout.FrozenPolicy(frozen, sampling, noise)

    @property
    def backend(self) -> str:
        """How a step runs, in words."""
        try:
            self._frozen_network(1)
        except NotFusable as reason:
            return f"PyTorch, as {reason}"
        return "compiled"

    def _frozen_network(self, batch: int) -> rollout.FrozenNetwork:
        require(why_not_fusable(self))
        with in_float32(self.network.device):
            return compiled.freeze(self.preprocessor, self.network, batch)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_laid_out": {}}


sent_by_value(Policy)


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
