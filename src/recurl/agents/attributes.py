"""The one place that looks through an agent's attributes, for what an algorithm has put there.

Modules and optimisers are also found inside lists, dicts and objects of the user's own. Their
names are then paths, such as "members.0".
"""

import copy
import inspect
import logging
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from recurl.stateful import Stateful

_SAVED_APART = {"collector", "settings", "_modules_taken", *vars(nn.Module())}
_CONTAINERS = list, deque, dict, OrderedDict, defaultdict, Counter
_OPAQUE = type, types.ModuleType, types.FunctionType, logging.Logger, gym.Env, gym.vector.VectorEnv
_MAX_DEPTH = 5
_MOST_ITEMS = 10_000  # a longer list holds data, not modules


def parts(agent: nn.Module, checkpoint_only: bool = False) -> dict[str, Stateful]:
    """What is no module, yet has a `state_dict`: optimisers, for one.

    Those that set `checkpoint_only`, such as replay, are left out of a saved agent.
    """
    return {
        name: part
        for name, part in _held(agent)
        if _has(part, "load_state_dict")
        and not isinstance(part, nn.Module)
        and getattr(part, "checkpoint_only", False) == checkpoint_only
    }


def optimizers(agent: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in _held(agent) if _has(value, "param_groups")}


def unregistered(agent: nn.Module) -> dict[str, Tensor]:
    """The weights that `agent.state_dict()` lacks, such as those of modules in a list."""
    found: dict[str, Any] = {}
    for name, module in agent.named_modules():
        if name and not _is_from(module, "recurl", "torch"):
            found |= _tensors_in(name, module)
    for name, value in _held(agent):
        found |= _tensors_in(name, value) if isinstance(value, nn.Module) else {}
    for name, optimizer in optimizers(agent).items():
        trained = (weight for group in optimizer.param_groups for weight in group["params"])
        known = {id(tensor) for tensor in (*agent.parameters(), *found.values())}
        others = (weight for weight in trained if id(weight) not in known)
        found |= {f"{name}.trains.{number}": weight for number, weight in enumerate(others)}
    registered = {id(tensor) for tensor in (*agent.parameters(), *agent.buffers())}
    return {name: tensor for name, tensor in found.items() if id(tensor) not in registered}


def generators(agent: nn.Module) -> dict[str, np.random.Generator]:
    return {k: v for k, v in _own(agent).items() if isinstance(v, np.random.Generator)}


def values(agent: nn.Module) -> dict[str, Any]:
    """The attributes that are numbers, arrays or tensors, or lists and dicts of such."""
    weights = {id(tensor) for tensor in (*agent.parameters(), *agent.buffers())}
    return {
        name: list(value) if isinstance(value, deque) else value
        for name, value in _own(agent).items()
        if _is_value(value) or (type(value) in _CONTAINERS and _is_data(value, weights, _MAX_DEPTH))
    }


def restore_values(agent: nn.Module, saved: dict[str, Any]) -> None:
    known = values(agent)
    for name, value in saved.items():
        old: Any = getattr(agent, name, None)
        if name in known and isinstance(old, Tensor) and isinstance(value, Tensor):
            old.data = value.detach().to(old.device, copy=True)  # an optimiser may hold `old`
        elif name in known and type(old) in _CONTAINERS:
            value = copy.deepcopy(value)
            old.clear()  # in place, so that a deque keeps its length and a defaultdict its default
            old.update(value) if isinstance(old, dict) else old.extend(value)
        elif name in known or old is None:
            vars(agent)[name] = value


def untrained(agent: nn.Module, *others: Any) -> str | None:
    """A warning, if some of the agent's weights have a gradient that no optimiser will use."""
    groups = [group for o in (*optimizers(agent).values(), *others) for group in o.param_groups]
    owned = {id(parameter) for group in groups for parameter in group["params"]}
    names = [n for n, p in agent.named_parameters() if p.grad is not None and id(p) not in owned]
    if not names:
        return None
    return (
        f"No optimiser owns {', '.join(names[:4])}{' and more' if names[4:] else ''}, so their "
        "gradient is never used. In build, add them: "
        "self.optimizer.add_param_group({'params': module.parameters()})."
    )


def _own(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _SAVED_APART}


def _held(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The attributes and what is inside them, the nearest first, each once."""
    waiting, seen = list(_own(module).items()), {id(each) for each in module.modules()}
    for name, value in waiting:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            if name.count(".") < _MAX_DEPTH:
                waiting += [(f"{name}.{key}", item) for key, item in _inside(value)]


def _inside(value: Any) -> list[tuple[Any, Any]]:
    if _is_from(value, "recurl") or _has(value, "load_state_dict"):
        return []
    if isinstance(value, list | tuple | deque | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return list(items) if len(value) <= _MOST_ITEMS else []
    return [] if isinstance(value, _OPAQUE) else list(getattr(value, "__dict__", {}).items())


def _tensors_in(name: str, module: nn.Module) -> dict[str, Tensor]:
    """With those of its plain attributes: a fixed random matrix, or layers in a list."""
    found = module.state_dict(keep_vars=True)
    for key, value in () if _is_from(module, "recurl", "torch") else _held(module):
        if isinstance(value, nn.Module):
            found |= value.state_dict(prefix=f"{key}.", keep_vars=True)
        elif isinstance(value, Tensor) and _is_plain(value) and "." not in key:
            found[key] = value
    return {f"{name}.{key}": value for key, value in found.items() if isinstance(value, Tensor)}


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.is_complex()
    return is_dense and tensor.grad_fn is None and not tensor.is_inference()


def _has(value: object, name: str) -> bool:
    """Unlike `hasattr`, it runs no code of a proxy or a mock."""
    return not isinstance(value, type) and inspect.getattr_static(value, name, None) is not None


def _is_from(value: object, *packages: str) -> bool:
    return type(value).__module__.partition(".")[0] in packages


def _is_value(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | Tensor)


def _is_data(value: Any, weights: set[int], depth: int) -> bool:
    """Whether a file gives it back as it is. A list of weights is none: those must stay shared."""
    if isinstance(value, Tensor):
        return value.device.type == "cpu" and not value.requires_grad and id(value) not in weights
    if type(value) in (list, tuple, dict) or depth == _MAX_DEPTH:
        items = value
        if isinstance(value, Mapping):
            items = [*(key for key in value if not isinstance(key, str)), *value.values()]
        return depth > 0 and all(_is_data(item, weights, depth - 1) for item in items)
    return value is None or _is_value(value)
