"""The one place that looks through an agent's attributes, for what an algorithm has put there."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor, nn

_SAVED_APART = ("collector", "training")


def parts(agent: nn.Module, checkpoint_only: bool = False) -> dict[str, Any]:
    """The attributes that are not modules, yet have a `state_dict`: optimisers, for one.

    Those that set `checkpoint_only`, such as replay, are left out of a saved agent.
    """
    return {
        name: part
        for name, part in _own(agent).items()
        if hasattr(part, "load_state_dict")
        and getattr(part, "checkpoint_only", False) == checkpoint_only
    }


def generators(agent: nn.Module) -> dict[str, np.random.Generator]:
    return {k: v for k, v in _own(agent).items() if isinstance(v, np.random.Generator)}


def values(agent: nn.Module) -> dict[str, Any]:
    """The attributes that are numbers, arrays or tensors."""
    return {name: value for name, value in _own(agent).items() if _is_value(value)}


def restore_values(agent: nn.Module, saved: dict[str, Any]) -> None:
    known = values(agent)
    for name, value in saved.items():
        if isinstance(old := known.get(name), Tensor) and isinstance(value, Tensor):
            old.data = value.to(old.device)  # an optimiser may hold this very tensor
        elif name in known or getattr(agent, name, None) is None:
            vars(agent)[name] = value


def optimizers(agent: nn.Module) -> dict[Any, Any]:
    """Those that are attributes, or in a list, tuple or dict that is one."""
    found: dict[Any, Any] = _own(agent)
    for name, value in _own(agent).items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found |= {(name, key): item for key, item in items}
    return {name: value for name, value in found.items() if hasattr(value, "param_groups")}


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


def copy_into(
    twin: nn.Module, agent: nn.Module, but: Collection[str], packages: tuple[str, ...]
) -> None:
    """Gives `twin` copies of `agent`'s attributes, `but` for some and those from `packages`."""
    ours, theirs = vars(agent), vars(twin)
    kept = {*but, *(k for k, v in theirs.items() if type(v).__module__.startswith(packages))}
    memo: dict[int, Any] = {id(agent): twin}
    memo |= {id(v): theirs[k] for k, v in ours.items() if k in kept and hasattr(v, "__dict__")}
    theirs.update(copy.deepcopy({k: v for k, v in ours.items() if k not in kept}, memo))


def _own(agent: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(agent).items() if name not in _SAVED_APART}


def _is_value(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | Tensor)
