"""Changes to one recorded answer of an env, whatever containers it comes in."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from recurl.auditing.probes.outcomes import Part, leaves, locate
from recurl.auditing.probes.patches import stored
from recurl.auditing.probes.tape import Attributes
from recurl.auditing.trace import Seat

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_NOT_SEEN = {"reward", "discount", "is_first", "is_last", "is_terminal"}
"""What some envs put into an observation's dict about the step itself."""
_ARRAYS = np.ndarray, torch.Tensor


class Edit(NamedTuple):
    answer: int
    seat: Seat | None
    kind: Literal["reward", "observation", "final observation", "truncate"]
    value: float = 0
    """The new reward, or a number that picks the observation to put in."""


class Reply(NamedTuple):
    """An answer, unpickled."""

    result: Any
    attributes: Attributes
    is_reset: bool


def apply(edit: Edit, reply: Reply, donors: Callable[[], Iterable[Any]]) -> Reply:
    """`reply` after `edit`. An observation is replaced by another that the env really gave."""

    def replaced(old: Any) -> Any:
        fitting = (new for new in donors() if _shapes(new) == _shapes(old))
        others = (_merged(old, new) for new in fitting)
        return copy.deepcopy(next((new for new in others if not _are_equal(new, old)), old))

    def at_seat(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda batch: _put(batch, edit.seat, change(_take(batch, edit.seat)))

    def with_part(result: Any, part: Part, change: Callable[[Any], Any]) -> Any:
        return _with(result, locate(result, part, reply.is_reset), at_seat(change))

    result = reply.result
    if edit.kind == "reward":
        result = with_part(result, "reward", lambda old: _like(old, edit.value))
    elif edit.kind == "truncate":
        result = with_part(result, "terminated", lambda old: _like(old, False))
        result = with_part(result, "truncated", lambda old: _like(old, True))
    elif edit.kind == "final observation":
        _change_final(result, edit.seat, replaced, at_seat(replaced))
    elif locate(result, "observation", reply.is_reset) is None:
        reply.attributes.update(replaced(observation_in(reply, None)))
    else:
        result = with_part(result, "observation", replaced)
    return reply._replace(result=result)


def observation_in(reply: Reply, seat: Seat | None) -> Any:
    """If the env returns none, the program must get it from the env's own arrays."""
    if (path := locate(reply.result, "observation", reply.is_reset)) is None:
        return {key: part for key, part in reply.attributes.items() if isinstance(part, _ARRAYS)}
    return _take(_get(reply.result, path[0]) if path else reply.result, seat)


def has_final(result: Any) -> bool:
    """Whether a batch that restarts at once gives the observations that episodes ended with."""
    info = result[-1] if isinstance(result, tuple | list) else None
    infos = [x for x in (info if isinstance(info, list | tuple) else [info]) if isinstance(x, dict)]
    return stored(result, "final") is not None or any(k in x for x in infos for k in FINAL_KEYS)


def _change_final(result: Any, seat: Seat | None, of_one: Any, of_batch: Any) -> None:
    if (final := stored(result, "final")) is not None:  # recurl's own batches
        of_batch(final)
        return
    info: Any = result[-1] if isinstance(result, tuple | list) else None
    is_listed = isinstance(info, list | tuple) and seat is not None
    info = _take(list(info), seat) if is_listed else info
    for key in FINAL_KEYS if isinstance(info, dict) else ():
        if key in info:
            info[key] = (of_one if is_listed else of_batch)(info[key])


def _take(batch: Any, seat: Seat | None) -> Any:
    if seat is None:
        return batch
    if isinstance(batch, Mapping):
        if seat.agent is not None and seat.agent in batch:
            return batch[seat.agent]
        return {key: _take(part, seat) for key, part in batch.items()}
    if _is_parts(batch, seat):
        return tuple(_take(part, seat) for part in batch)
    found = _descend(batch, seat)
    return batch if found is None else _take(batch[found[0]], found[1])


def _put(batch: Any, seat: Seat | None, value: Any) -> Any:
    if seat is None:
        return value
    if isinstance(batch, Mapping):
        table: Any = batch
        if seat.agent is not None and seat.agent in batch:
            table[seat.agent] = value
        else:
            for key, part in list(batch.items()):
                table[key] = _put(part, seat, value[key])
        return batch
    if _is_parts(batch, seat):
        return tuple(_put(part, seat, new) for part, new in zip(batch, value, strict=True))
    if (found := _descend(batch, seat)) is None:
        return value
    index, new = found[0], _put(batch[found[0]], found[1], value)
    if isinstance(batch, tuple):
        return (*batch[:index], new, *batch[index + 1 :])
    batch[index] = new
    return batch


def _descend(batch: Any, seat: Seat) -> tuple[int, Seat | None] | None:
    """The seat's index on the first axis, and its place within that, as in [worlds, agents]."""
    if not (size := _length(batch)) or seat.rows % size:
        return None  # all rows share it
    within = seat.rows // size
    return seat.row // within, Seat(seat.row % within, within) if within > 1 else None


def _length(batch: Any) -> int:
    has_axis = isinstance(batch, list | tuple) or (isinstance(batch, _ARRAYS) and batch.ndim)
    return len(batch) if has_axis else 0


def _is_parts(batch: Any, seat: Seat) -> bool:
    """Whether it is a batch of a Tuple space, and no tuple with an item for each row."""
    return isinstance(batch, tuple) and all(_length(part) == seat.rows for part in batch)


def _get(result: Any, key: int | str) -> Any:
    return getattr(result, key) if isinstance(key, str) else result[key]


def _with(result: Any, path: tuple[int | str, ...] | None, change: Callable[[Any], Any]) -> Any:
    assert path is not None
    if not path:
        return change(result)
    key, new = path[0], change(_get(result, path[0]))
    if isinstance(key, int):
        parts = [new if i == key else part for i, part in enumerate(result)]
        return getattr(result, "_make", type(result))(parts)
    if isinstance(result, tuple):
        return result._replace(**{key: new})  # type: ignore[attr-defined]
    result = copy.copy(result)
    object.__setattr__(result, key, new)
    return result


def _merged(old: Any, new: Any) -> Any:
    """`new`, but with the flags and action masks that `old` has beside what is seen."""
    if not isinstance(old, Mapping) or len(old) == 1:
        return new

    def is_kept(key: Any, part: Any) -> bool:
        return key in _NOT_SEEN or "bool" in str(getattr(part, "dtype", type(part)))

    return {key: part if is_kept(key, part) else new[key] for key, part in old.items()}


def _like(old: Any, value: float) -> Any:
    """`value` in the type and shape of `old`."""
    if isinstance(old, int | float | np.generic):
        return type(old)(round(value) if isinstance(old, int | np.integer) else value)
    if isinstance(old, list | tuple):
        return type(old)(_like(part, value) for part in old)
    return torch.full_like(old, value) if torch.is_tensor(old) else np.full_like(old, value)


def _shapes(observation: Any) -> list[Any]:
    return [tuple(getattr(leaf, "shape", ())) for leaf in leaves(observation)]


def _are_equal(a: Any, b: Any) -> bool:
    return all(np.array_equal(x, y) for x, y in zip(leaves(a), leaves(b), strict=True))
