"""Action masks, in the forms that envs and other libraries give them.

Inside recurl a mask is booleans [B, sum(choices)]: one flag for each value of each choice.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Tuple
from numpy import ndarray

from recurl.envs.actions import ActionCoding
from recurl.envs.leaves import Arrays, Leaf, Path
from recurl.errors import BadValue

NAMES = ("action_mask", "action_masks")
OTHER_NAMES = (
    *("legal_actions", "legal_actions_mask", "legal_moves", "avail_actions"),
    *("available_actions", "valid_actions", "valid_action_mask", "get_action_mask"),
)
_PENALTY = 1e4  # no flag is this large; such a mask is meant to be subtracted from the logits


def of_envs(masks: Sequence[Any], actions: ActionCoding) -> ndarray:
    """From each env's own mask. A missing one allows everything."""
    size = actions.flags_under()
    rows = np.empty((len(masks), size))
    for index, mask in enumerate(masks):
        if type(mask) is ndarray and mask.shape == (size,) and mask.dtype.kind in "biuf":
            rows[index] = mask
            continue
        try:
            rows[index] = _joined(mask, actions.action, (), actions, 1)
        except BadValue as error:
            raise BadValue(str(error), index) from None
    return _as_flags(rows)


def of_batch(mask: Any, actions: ActionCoding, batch: int) -> ndarray:
    """From one array, a mask for each env, or parts that are [B, ...] each."""
    if (
        type(mask) is ndarray
        and mask.dtype == bool
        and mask.shape == (batch, actions.flags_under())
    ):
        return mask.copy()
    if not isinstance(mask, Mapping) and not _is_in_parts(mask):
        flat = _side_by_side(mask, 1)
        mask = flat.reshape(batch, -1) if flat.size % batch == 0 else flat
    if not (_is_in_parts(mask) and len(mask) == batch):
        return _as_flags(_joined(mask, actions.action, (), actions, batch))
    try:
        by_part = _as_flags(_joined(mask, actions.action, (), actions, batch))
    except BadValue:
        return of_envs(mask, actions)
    try:
        by_env = of_envs(mask, actions)
    except BadValue:
        return by_part
    if not isinstance(mask, list) and not np.array_equal(by_env, by_part):
        raise BadValue("the action mask may be by env or by part; pass one array [envs, flags]")
    return by_env


def in_observation(leaves: Iterable[Leaf], actions: ActionCoding) -> list[Leaf]:
    """The leaves that hold a mask, as PettingZoo and RLlib have it; in the order of its flags."""
    found = {_below(leaf.path): leaf for leaf in named(leaves, NAMES)}
    paths = [part.leaf.path for part in actions.parts if part.flags]
    if found.keys() == set(paths):
        fits = all(_size(leaf) == actions.flags_under(path) for path, leaf in found.items())
        return [found[path] for path in paths] if fits else []
    is_in_order = not any(isinstance(key, str) for path in found for key in path)
    fits = sum(map(_size, found.values())) == actions.flags_under() and all(
        map(_size, found.values())
    )
    return list(found.values()) if is_in_order and fits else []


def observed(observations: Arrays, leaves: list[Leaf]) -> ndarray:
    """The mask in these `leaves` of a batch of observations."""
    arrays = [observations[leaf.name] for leaf in leaves]
    return _as_flags(np.hstack([array.reshape(len(array), -1) for array in arrays]))


def random_action(actions: ActionCoding, mask: ndarray | None, rng: np.random.Generator) -> ndarray:
    """One packed action [1, ...], drawn evenly from those that `mask` [1, flags] allows."""
    chosen = []
    if actions.choices is not None:
        scores = rng.random(actions.choices.sum()) + (0 if mask is None else mask[0])
        chosen = [part.argmax() for part in np.split(scores, actions.choices.cumsum()[:-1])]
    return actions.packed(np.array([[*chosen, *rng.uniform(-1, 1, actions.floats)]]))


def named(leaves: Iterable[Leaf], names: Sequence[str]) -> list[Leaf]:
    return [leaf for leaf in leaves if any(key in names for key in leaf.path)]


def _below(path: Path) -> Path:
    return next(path[depth + 1 :] for depth, key in enumerate(path) if key in NAMES)


def _size(leaf: Leaf) -> int:
    holds_flags = isinstance(leaf.space, Box | MultiBinary | MultiDiscrete)
    return int(np.prod(leaf.shape)) if holds_flags else 0


def _joined(mask: Any, space: Any, path: Path, actions: ActionCoding, rows: int) -> ndarray:
    """[rows, flags] for the part of the action at `path`, whose space is `space`."""
    size, name = actions.flags_under(path), "".join(f"[{key!r}]" for key in path)
    if mask is None:
        return np.ones((rows, size))
    keys: Sequence[Any] = (
        list(space)
        if isinstance(space, Dict)
        else range(len(space) if isinstance(space, Tuple) else 0)
    )
    if isinstance(mask, Mapping):
        # A vector env's info has a "_key" beside each key.
        if strange := [key for key in mask if key not in keys and str(key)[1:] not in mask]:
            raise BadValue(f"the action mask{name} has the key {strange[0]!r}, unlike the action")
        mask = [mask.get(key) for key in keys]
    elif not (_is_in_parts(mask) and len(mask) == len(keys)):
        is_by_entry = isinstance(space, MultiDiscrete) and _is_in_parts(mask)
        sizes = space.nvec.ravel() if is_by_entry and len(mask) == space.nvec.size else None
        pieces = [mask] if sizes is None else mask
        return np.hstack(
            [
                _flat(*pair, rows, name)
                for pair in zip(pieces, [size] if sizes is None else sizes, strict=True)
            ]
        )
    pairs = zip(keys, mask, strict=True)
    return np.hstack([_joined(own, space[key], (*path, key), actions, rows) for key, own in pairs])


def _flat(mask: Any, size: int, rows: int, name: str) -> ndarray:
    flat = np.ones((rows, size)) if mask is None else _side_by_side(mask, rows)
    if flat.shape[1] != size:
        raise BadValue(f"the action mask{name} must have {size} flags, not {flat.shape[1]}")
    return flat


def _side_by_side(mask: Any, rows: int) -> ndarray:
    if _is_in_parts(mask) and (
        rows == 1 or any(np.ndim(piece) > 1 for piece in mask if isinstance(piece, ndarray))
    ):
        return np.hstack([_side_by_side(piece, rows) for piece in mask if piece is not None])
    try:
        array = np.asarray(mask, float)
    except (TypeError, ValueError):
        raise BadValue(f"the action mask must be flags, not {mask!r:.80}") from None
    if rows > 1 and (array.ndim < 2 or len(array) != rows):
        raise BadValue(f"the action mask must have a row for each of {rows} envs")
    return array.reshape(rows, -1)


def _is_in_parts(mask: Any) -> bool:
    is_list = isinstance(mask, tuple | list) or (isinstance(mask, ndarray) and mask.dtype == object)
    return is_list and not all(map(np.isscalar, mask))


def _as_flags(values: ndarray) -> ndarray:
    is_flag = (values >= 0) & (values < _PENALTY)
    if not is_flag.all():
        env, column = np.argwhere(~is_flag)[0]
        raise BadValue(
            f"the action mask holds {values[env, column]:g}, but must have 1 for an allowed action "
            "and 0 for a forbidden one. If it is meant to be added to the logits, give mask == 0",
            env,
        )
    return values > 0
