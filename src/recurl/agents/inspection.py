"""What lies behind one action: the value, the distribution and the memory."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recurl.cores.base import State
from recurl.envs.adapters.tensor.values import to_numpy
from recurl.envs.leaves import nest
from recurl.networks.distributions import (
    Categorical,
    EpsilonGreedy,
    Gaussian,
    Mixed,
    SquashedGaussian,
)
from recurl.networks.network import Network
from recurl.networks.preprocessing import Tensors
from recurl.networks.roles import critic_role
from recurl.ops.backend import in_float32
from recurl.ops.categorical import FORBIDDEN
from recurl.policy.acting import CRITIC, batch_size, predict
from recurl.policy.policy import Policy
from recurl.returns import unrescale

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
    """The expected discounted return, in the env's reward units. SAC's counts its entropy too.

    None if the observation lacks a key that the critic reads.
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
    agent: Any,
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
        arrays = {"memory": core_output(policy, inputs, before, first)}
        arrays |= _of_actions(agent, outputs["action"].cpu())
        if "value" in outputs:
            arrays["value"] = outputs["value"][:, 0]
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
    features, first = policy.features(inputs, first)
    return policy.network.remember(features, state, first[None])[0][0]


def _for_critic(agent: Any, observation: Any) -> Tensors | None:
    """The leaves that only the critic reads; None if the observation lacks one."""
    if agent.actor_spaces is agent.spaces:
        return {}
    spaces = critic_role(agent.spaces, agent.settings).spaces
    if not set(spaces.keys) <= set(map(str, observation)):
        return None
    observation = to_numpy(observation)
    arrays = spaces.flatten(observation, batch_size(agent.actor_spaces, observation))
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _of_actions(agent: Any, parameters: Tensor) -> dict[str, Any]:
    distribution, spaces = agent.distribution, agent.spaces
    if isinstance(distribution, EpsilonGreedy):
        is_rescaled = getattr(agent.settings, "value_rescaling", False)
        q = unrescale(parameters) if is_rescaled else parameters
        value = distribution.value(parameters, distribution.mode(parameters))
        return {
            "q_values": torch.where(parameters > FORBIDDEN / 2, q, -torch.inf),
            "value": unrescale(value) if is_rescaled else value,
        }
    if isinstance(distribution, Categorical):
        return {"probabilities": _probabilities(distribution, parameters)}
    found = {}
    if isinstance(distribution, Mixed):
        logits, mean = distribution.split(parameters)
        found["probabilities"] = _probabilities(distribution.discrete, logits)
        std = distribution.continuous.log_std.exp().cpu().expand_as(mean)
    elif isinstance(distribution, Gaussian):
        std = distribution.log_std.exp().cpu().expand_as(parameters)
    elif isinstance(distribution, SquashedGaussian):
        mean, log_std = distribution._split(parameters)
        std = ((mean + log_std.exp()).tanh() - (mean - log_std.exp()).tanh()) / 2
    else:
        return {}
    row = np.full((len(std), spaces.action_size), np.nan)
    row[:, -spaces.floats :] = std.numpy() * spaces.radius
    parts = (row[:, part.columns].reshape(len(row), *part.leaf.shape) for part in spaces.parts)
    mode = distribution.mode(parameters).numpy()
    return found | {"mean": spaces.to_env(mode), "std": nest(spaces.action, parts)}


def _probabilities(distribution: Categorical, logits: Tensor) -> Tensor:
    return torch.cat([part.softmax(-1) for part in logits.split(distribution.counts, -1)], -1)


def _rows(arrays: Any, row: int | slice) -> Any:
    if isinstance(arrays, dict):
        return {key: _rows(part, row) for key, part in arrays.items()}
    if isinstance(arrays, tuple):
        return tuple(_rows(part, row) for part in arrays)
    return (arrays.numpy(force=True) if isinstance(arrays, Tensor) else arrays)[row]


def _critic(agent: Any) -> Network | None:
    """The network with a memory of its own that values steps, if there is one."""
    networks = [module for module in agent.network.modules() if isinstance(module, Network)]
    with_value = [network for network in networks if "value" in network.heads]
    is_soft = isinstance(agent.distribution, SquashedGaussian) and hasattr(agent, "critic")
    return with_value[0] if with_value else agent.critic.network if is_soft else None


def _criticize(
    agent: Any,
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
        value = agent.critic(memory, agent.distribution.mode(outputs["action"])[None]).amin(0)[0]
    own = {CRITIC + name: tensor for name, tensor in after.items()}
    return torch.where(known, value, torch.nan), own | {_KNOWN: known}
