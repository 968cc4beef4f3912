"""Gives the cores' weights a learning rate of their own, in whatever optimisers `build` made."""

from typing import Any

from torch import nn

from recurl.agents import attributes
from recurl.networks.network import Network

_TAKEN_FROM = "taken_from"  # in a group of core weights: its parent's index, and each one's place


def set_core_rate(agent: nn.Module, rate: float | None) -> None:
    """Moves the cores' weights into groups with this rate; with None, back to where they were."""
    networks = (module for module in agent.modules() if isinstance(module, Network))
    cores = {id(weight) for network in networks for weight in network.core.parameters()}
    for optimizer in attributes.optimizers(agent).values():
        _rejoin(groups := optimizer.param_groups)
        for index, group in enumerate(groups.copy() if rate is not None else ()):
            weights = group["params"]
            if places := [i for i, weight in enumerate(weights) if id(weight) in cores]:
                own = {"params": [weights[i] for i in places], _TAKEN_FROM: [index, *places]}
                groups.append(group | own | {"lr": rate, "scheduled_lr": None})
                group["params"] = [weight for weight in weights if id(weight) not in cores]


def _rejoin(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        if _TAKEN_FROM in group:
            index, *places = group[_TAKEN_FROM]
            for place, weight in zip(places, group["params"], strict=True):
                groups[index]["params"].insert(place, weight)
    groups[:] = [group for group in groups if _TAKEN_FROM not in group]
