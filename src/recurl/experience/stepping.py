"""All that the collector's loop does otherwise for arrays than for tensors."""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State
from recurl.envs.adapters.tensor.values import map_tensors, to_numpy
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.networks.distributions import Categorical, Gaussian
from recurl.ops.fusion import NotFusable
from recurl.ops.network import holding_weights
from recurl.policy.policy import Policy


class InArrays:
    """A policy and a batch of envs, in NumPy. It is valid until the weights change."""

    where: Any = staticmethod(np.where)

    def __init__(self, policy: Policy, envs: EnvBatch, spaces: Spaces) -> None:
        self.policy, self._envs, self._spaces = policy, envs, spaces

    def own(self, arrays: Any) -> Any:
        """An array or a tensor, or a dict or tuple of them, as the loop takes it."""
        return arrays

    def float32(self, values: Any) -> Any:
        return values.astype(np.float32)

    def read(self, inputs: Arrays, state: State, first: ndarray) -> tuple[Arrays, State]:
        return self.policy.read(inputs, state, first)

    def choose(self, outputs: Arrays) -> ndarray:
        return np.array(self.policy.choose(outputs))  # a user's chooser may reuse its array

    def send(self, action: ndarray, waiting: ndarray | None) -> Step:
        return self._envs.step(self._spaces.packed(action), waiting)


class InTensors(InArrays):
    """On the policy's device, for `length` steps in which the host never waits for it."""

    where: Any = staticmethod(torch.where)

    def __init__(self, policy: Policy, envs: EnvBatch, spaces: Spaces, length: int) -> None:
        super().__init__(policy, envs, spaces)
        self._device, self._length = policy.network.device, length
        self._held: dict[Any, Any] = {}
        self._noise: Any = None  # a row for each step that is left
        self._draws_here = False
        with contextlib.suppress(NotFusable):
            self._draws_here = type(policy.sampler().distribution) in (Categorical, Gaussian)

    def own(self, arrays: Any) -> Any:
        return map_tensors(lambda x: torch.as_tensor(x, device=self._device), arrays, ndarray)

    def float32(self, values: Any) -> Any:
        return values.float()

    def read(self, inputs: Any, state: State, first: Any) -> tuple[Any, State]:
        with torch.no_grad(), holding_weights(self._held):
            return self.policy(inputs, state, first)

    def choose(self, outputs: Any) -> Any:
        if not self._draws_here:
            action = self.own(super().choose(to_numpy(outputs)))
            return action.expand(self._envs.size, self._spaces.action_size)
        sampler: Any = self.policy.chooser
        if self._noise is None:  # it goes to the device at once
            noise = sampler.distribution.noise(sampler.rng, self._length, self._envs.size)
            self._noise = iter(torch.from_numpy(noise).float().to(self._device))
        with torch.no_grad():
            return sampler.distribution.draw(outputs["action"], next(self._noise))

    def send(self, action: Any, waiting: ndarray | None) -> Step:
        with torch.no_grad():
            step = self._envs.step(action)
        reward: Any = step.reward
        return step if reward.device == self._device else Step._make(self.own(tuple(step)))
