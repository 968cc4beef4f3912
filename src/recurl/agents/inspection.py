"""What lies behind one action: the value, the distribution and the memory."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.cores.base import State
from recurl.envs.adapters.tensor.values import to_numpy
from recurl.envs.leaves import nest
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.network import Network
from recurl.networks.preprocessing import Tensors
from recurl.networks.roles import critic_role
from recurl.ops.backend import in_float32
from recurl.policy.acting import CRITIC, batch_size, predict
from recurl.policy.policy import Policy
from recurl.returns import unrescale
from recurl.settings import R2D2Settings

if TYPE_CHECKING:
    from recurl.agents.base import Agent

_KNOWN = f"{CRITIC}known"  # whether the critic has read this episode from its start


@dataclass(frozen=True)
class Inspection:
    """One step of an agent. For a batch of observations each array has a leading [B].

    What does not apply to the agent is None.
    """

    action: Any
    """As from `predict`."""
    state: State
    """For the next `inspect` or `predict`."""
    memory: ndarray
    """The core's output [H], which the action is chosen from."""
    value: Any = None
    """The expected discounted return, in the env's reward units.

    SAC's is its lower twin's, with the entropy bonus. None if the observation lacks a key that the
    critic reads.
    """
    probabilities: ndarray | None = None
    """Of each discrete action. Those of an action's several entries follow one another."""
    mean: Any = None
    """Of continuous actions, in the env's units: the deterministic action."""
    std: Any = None
    """Before clipping, and NaN for a discrete part. For SAC, half the width of the central 68%."""
    q_values: ndarray | None = None
    """A Q-learner's value of each action, in the env's reward units; -inf where it is masked."""


@torch.no_grad()
def inspect(
    agent: "Agent",
    policy: Policy,
    observation: Any,
    state: State | None,
    episode_start: Any,
    reward: Any,
    mask: Any,
) -> Inspection:
    """`predict`, looked into."""
    calls: list[Any] = []
    with policy.register_forward_hook(lambda _, given, result: calls.append((given, result))):
        action, after = predict(policy, observation, state, episode_start, reward, mask)
    (inputs, before, first), (outputs, _) = calls[-1]
    with in_float32(agent.device):
        memory = _memory(policy, inputs, before, first)
        arrays = {"memory": memory[:, : agent.policy_network.core_size]}
        arrays |= _of_actions(agent, outputs["action"])
        if "value" in outputs:
            arrays["value"] = outputs["value"][:, 0]
        elif (twins := _soft_critic(agent)) and twins.network is None:
            arrays["value"] = _soft_value(agent, memory[None], outputs)
        elif (critic := _critic(agent)) and ((seen := _for_critic(agent, observation)) is not None):
            features, first = agent.policy(critic).features(inputs | seen, first)
            arrays["value"], own = _criticize(agent, critic, features, state, first, outputs)
            after = after | own
    for name in arrays.keys() & {"value", "q_values"}:
        arrays[name] = arrays[name] * agent.reward_scale.moments.size()
    row = slice(None) if batch_size(policy.spaces, to_numpy(observation)) else 0
    return Inspection(action, after, **_rows(arrays, row))


def core_output(policy: Policy, inputs: Tensors, state: State, first: Tensor) -> Tensor:
    """[B, H], for the arguments of a call of `policy`."""
    assert isinstance(policy.network, Network)
    return _memory(policy, inputs, state, first)[:, : policy.network.core_size]


def _memory(policy: Policy, inputs: Tensors, state: State, first: Tensor) -> Tensor:
    assert isinstance(policy.network, Network)
    features, first = policy.features(inputs, first)
    return policy.network.remember(features, state, first[None])[0][0]


def _for_critic(agent: "Agent", observation: Any) -> Tensors | None:
    """The leaves that only the critic reads; None if the observation lacks one."""
    if agent.actor_spaces is agent.spaces:
        return {}
    spaces = critic_role(agent.spaces, agent.settings).spaces
    if not set(spaces.keys) <= set(map(str, observation)):
        return None
    observation = to_numpy(observation)
    arrays = spaces.flatten(observation, batch_size(agent.actor_spaces, observation))
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _of_actions(agent: "Agent", parameters: Tensor) -> dict[str, Any]:
    """What the distribution says of its parameters, in the env's terms."""
    distribution, spaces = agent.distribution, agent.spaces
    found: dict[str, Any] = {k: v.cpu() for k, v in distribution.describe(parameters).items()}
    if isinstance(agent.settings, R2D2Settings) and agent.settings.value_rescaling:
        found = {name: x.where(x.isinf(), unrescale(x)) for name, x in found.items()}
    if "std" not in found:
        return found
    row = np.full((len(parameters), spaces.action_size), np.nan)
    row[:, -spaces.floats :] = found["std"].numpy() * spaces.radius
    parts = (row[:, part.columns].reshape(len(row), *part.leaf.shape) for part in spaces.parts)
    mode = distribution.mode(parameters).numpy(force=True)
    return found | {"mean": spaces.to_env(mode), "std": nest(spaces.action, parts)}


def _rows(arrays: Any, row: int | slice) -> Any:
    if isinstance(arrays, dict):
        return {key: _rows(part, row) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(_rows(part, row) for part in arrays)
    return (arrays.numpy(force=True) if isinstance(arrays, Tensor) else arrays)[row]


def _critic(agent: "Agent") -> Network | None:
    """The network with a memory of its own that values steps, if there is one."""
    if with_value := [part for part in agent.network.parts.values() if "value" in part.heads]:
        return with_value[0]
    return None if (twins := _soft_critic(agent)) is None else twins.network


def _soft_critic(agent: "Agent") -> Any:
    """SAC's, which values a memory together with an action."""
    is_soft = isinstance(agent.distribution, SquashedGaussian)
    return dict(agent.named_children()).get("critic") if is_soft else None


def _soft_value(agent: "Agent", memory: Tensor, outputs: Tensors) -> Tensor:
    """[B], of the likeliest action after the memory [1, B, H]."""
    action = agent.distribution.mode(outputs["action"])[None]
    return _soft_critic(agent)(memory, action).amin(0)[0]


def _criticize(
    agent: "Agent",
    critic: Network,
    features: Tensors,
    state: State | None,
    first: Tensor,
    outputs: Tensors,
) -> tuple[Tensor, State]:
    """The value [B], and the critic's part of the next state."""
    state, initial = state or {}, critic.initial_state(len(first))
    known = first | state.get(_KNOWN, not initial)
    if not known.all():
        warnings.warn(
            "The critic has a memory of its own, which only inspect carries on, so the value is "
            "NaN. Call inspect in place of predict from the episode's start.",
            stacklevel=5,
        )
    before = {name: state.get(CRITIC + name, value) for name, value in initial.items()}
    memory, after = critic.remember(features, before, first[None])
    if "value" in critic.heads:
        value = critic.read(memory, features)["value"][0, :, 0]
    else:
        value = _soft_value(agent, memory, outputs)
    own = {CRITIC + name: tensor for name, tensor in after.items()}
    return torch.where(known, value, torch.nan), own | {_KNOWN: known}
