"""Changes to one recorded answer of an env."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from recurl.auditing.probes.outcomes import has_info, is_number, observation_field
from recurl.auditing.probes.patches import stored

_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


class Edit(NamedTuple):
    answer: int
    row: int | None
    kind: Literal["reward", "first observation", "observation", "final observation", "truncate"]
    value: float = 0
    """The new reward, or a number that picks the observation to put in."""


def apply(edit: Edit, result: Any, donors: Callable[[], Iterable[Any]]) -> Any:
    """`result` after `edit`. An observation is replaced by another that the env really gave."""

    def replaced(old: Any) -> Any:
        others = (new for new in donors() if not _are_equal(new, old))
        new = next(others, old)
        return copy.deepcopy(new) if edit.row is None else new  # the program may write to it

    def in_row(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda batch: _put(batch, edit.row, change(take(batch, edit.row)))

    if edit.kind == "reward":
        return _with(result, 1, in_row(lambda old: _like(old, edit.value)))
    if edit.kind == "truncate":
        result = _with(result, 2, in_row(lambda old: _like(old, False)))
        return _with(result, 3, in_row(lambda old: _like(old, True)))
    if edit.kind == "first observation" and not has_info(result):
        return in_row(replaced)(result)
    if edit.kind != "final observation":
        return _with(result, 0, in_row(replaced))
    if (final := stored(result, "final")) is not None:  # recurl's own batches
        in_row(replaced)(final)
        return result
    info: Any = result[-1] if isinstance(result, tuple | list) else None
    is_listed = isinstance(info, list | tuple) and edit.row is not None
    info = info[edit.row] if is_listed else info
    for key in _FINAL_KEYS if isinstance(info, dict) else ():
        if key in info:
            info[key] = (replaced if is_listed else in_row(replaced))(info[key])
    return result


def observation_in(result: Any) -> Any:
    name = _field(result, 0)
    return result[0] if name is None else getattr(result, name)


def take(batch: Any, row: int | None) -> Any:
    if row is None:
        return batch
    if isinstance(batch, Mapping):
        return {key: take(part, row) for key, part in batch.items()}
    return tuple(take(part, row) for part in batch) if _is_parts(batch) else batch[row]


def _put(batch: Any, row: int | None, value: Any) -> Any:
    if row is None:
        return value
    if isinstance(batch, Mapping):
        for key in batch:
            _put(batch[key], row, value[key])
    elif _is_parts(batch):
        return tuple(_put(part, row, new) for part, new in zip(batch, value, strict=True))
    elif isinstance(batch, tuple):
        return (*batch[:row], value, *batch[row + 1 :])
    else:
        batch[row] = value
    return batch


def _is_parts(batch: Any) -> bool:
    """Whether it is a batch of a Tuple space, and no tuple of numbers."""
    return isinstance(batch, tuple) and not is_number(batch[0])


def _field(result: Any, position: int) -> str | None:
    """The attribute of a record that stands for a position in Gymnasium's tuple."""
    is_record = {"reward", observation_field(result)}.issubset(getattr(result, "_fields", ()))
    if isinstance(result, tuple | list) and not is_record:
        return None
    return (observation_field(result), "reward", "terminated", "truncated")[position]


def _with(result: Any, position: int, change: Callable[[Any], Any]) -> Any:
    name = _field(result, position)
    if name is None:
        parts = [change(part) if i == position else part for i, part in enumerate(result)]
        return getattr(result, "_make", type(result))(parts)
    if isinstance(result, tuple):
        return result._replace(**{name: change(getattr(result, name))})  # type: ignore[attr-defined]
    result = copy.copy(result)
    object.__setattr__(result, name, change(getattr(result, name)))
    return result


def _like(old: Any, value: float) -> Any:
    """`value` in the type and shape of `old`."""
    if isinstance(old, int | float | np.generic):
        return type(old)(round(value) if isinstance(old, int | np.integer) else value)
    return torch.full_like(old, value) if torch.is_tensor(old) else np.full_like(old, value)


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray | torch.Tensor):
        return bool((a == b).all())
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=False)
    return all(np.array_equal(x, y) for x, y in pairs)
