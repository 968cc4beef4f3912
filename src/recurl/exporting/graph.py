"""`Policy.step` on one flat state, for PyTorch's exporter to trace."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from recurl.agents.base import Agent
from recurl.cores.base import State
from recurl.envs.actions import Part
from recurl.envs.spaces import Leaf
from recurl.errors import RecurlError
from recurl.networks.preprocessing import Tensors


class Graph(nn.Module):
    """Raw inputs [B, ...] -> the action as the env takes it, and the next state [B, S].

    All that is carried from step to step lies flat in that one state, so a caller need not know
    what an LSTM is. The episode-start flag replaces it with the initial one, learned or not.
    """

    def __init__(self, agent: Agent, action_mask: bool) -> None:
        super().__init__()
        self.spaces, self.settings = agent.actor_spaces, agent.settings
        if action_mask and self.spaces.choices is None:
            raise RecurlError("An action mask needs discrete actions.")
        self.takes_mask, self.observations = action_mask, _names("observation", self.spaces.leaves)
        actions = _names("action", [part.leaf for part in self.spaces.parts])
        self.outputs = [*actions.values(), "next_state"]
        self.policy = agent._policy_of(agent.policy_network, None)
        if agent.device.type != "cpu":
            self.policy = copy.deepcopy(self.policy).cpu()
            self.policy.network.device = torch.device("cpu")  # type: ignore[misc]

        with torch.no_grad():
            initial = self.policy.initial_state(1) | self.policy.nothing_carried(1)
        self.layout = {name: (value.shape[1:], value.dtype) for name, value in initial.items()}
        is_double = any(dtype == torch.float64 for _, dtype in self.layout.values())
        self.state_dtype = torch.float64 if is_double else torch.float32
        # Without memory there is still one column: not every runtime takes an empty tensor.
        self.state_size = self._flatten(initial).shape[1] if initial else 1
        self.eval()

    def example(self, batch: int) -> Tensors:
        """An input for each of the file's names."""
        spaces, inputs = self.spaces, {}
        for leaf in spaces.leaves:
            lowest = np.asarray(getattr(leaf.space, "start", 0), leaf.dtype)
            value = np.broadcast_to(lowest, (batch, *leaf.shape))
            inputs[self.observations[leaf.name]] = torch.from_numpy(value.copy())
        inputs["state"] = torch.zeros(batch, self.state_size, dtype=self.state_dtype)
        inputs["episode_start"] = torch.ones(batch, dtype=torch.bool)
        if self.settings.prev_reward:
            inputs["reward"] = torch.zeros(batch)
        if self.takes_mask and spaces.choices is not None:
            inputs["action_mask"] = torch.ones(batch, int(spaces.choices.sum()), dtype=torch.bool)
        return inputs

    def forward(self, given: Tensors) -> tuple[Tensor, ...]:
        start, flat = given["episode_start"], given["state"]
        inputs = {leaf: given[name] for leaf, name in self.observations.items()}
        if self.takes_mask:
            inputs["action_mask"] = given["action_mask"]
        reward = given.get("reward", start)  # which is read only with `prev_reward`
        action, state = self.policy.step(inputs, self._unflatten(flat), start, reward)
        flat = self._flatten(state) if self.layout else torch.zeros_like(flat)
        return *(self._to_env(action, part) for part in self.spaces.parts), flat

    def _flatten(self, state: State) -> Tensor:
        parts = [state[name].reshape(-1, shape.numel()) for name, (shape, _) in self.layout.items()]
        return torch.cat([part.to(self.state_dtype) for part in parts], 1)

    def _unflatten(self, flat: Tensor) -> State:
        state, start = {}, 0
        for name, (shape, dtype) in self.layout.items():
            state[name] = flat[:, start : start + shape.numel()].reshape(-1, *shape).to(dtype)
            start += shape.numel()
        return state

    def _to_env(self, action: Tensor, part: Part) -> Tensor:
        """One array of `Spaces.to_env`, in PyTorch."""
        spaces, columns, action = self.spaces, part.columns, action[:, part.columns]
        dtype = torch.from_numpy(np.zeros(0, part.leaf.space.dtype)).dtype
        if part.flags:
            action = action.long() + torch.from_numpy(spaces.start[columns])
        else:
            own = slice(columns.start - len(spaces.start), columns.stop - len(spaces.start))
            is_single = dtype in (torch.float16, torch.float32)
            center, radius, low, high = (
                torch.tensor(array[own], dtype=torch.float32 if is_single else torch.float64)
                for array in (spaces.center, spaces.radius, spaces.low, spaces.high)
            )
            action = (center + radius * action).maximum(low).minimum(high)
            action = action if dtype.is_floating_point else action.round()
        return action.to(dtype).reshape(-1, *part.leaf.shape)


def _names(root: str, leaves: list[Leaf]) -> dict[str, str]:
    """For each leaf `root`, with its path in a Dict or Tuple: "observation.goal.0"."""
    names: dict[str, str] = {}
    for leaf in leaves:
        name = ".".join([root, *map(str, leaf.path)])
        while name in names.values():  # such as the key "a.b" beside "a" holding "b"
            name += "_"
        names[leaf.name] = name
    return names
