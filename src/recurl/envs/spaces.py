"""Observation and action spaces, as flat dicts of arrays and as JSON."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy import ndarray

from recurl.errors import RecurlError

logger = logging.getLogger("recurl")

Arrays = dict[str, ndarray]
LeafSpace = Box | Discrete | MultiDiscrete | MultiBinary

_MINIGRID_CODES = (11, 6, 4)  # object, colour, and door state or the agent's direction


@dataclass(frozen=True)
class Leaf:
    """One array of an observation. `name` spells its `path`, such as `obs['goal'][0]`."""

    name: str
    path: tuple[str | int, ...]
    space: LeafSpace
    shape: tuple[int, ...]
    dtype: np.dtype

    def pick(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise RecurlError(f"The observation has no {self.name}, as its space has.") from None
        return observation

    def read(self, value: Any, shape: tuple[int, ...]) -> ndarray:
        """A copy of `value` in the leaf's dtype; an error unless it is numbers of that shape."""
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                raise TypeError
        except (TypeError, ValueError):
            raise RecurlError(f"{self.name} must be numbers, not {value!r:.80}.") from None
        if array.shape != shape:
            raise RecurlError(f"{self.name} must have shape {shape}, not {array.shape}.")
        if self.dtype.kind == "f" or array.dtype == self.dtype:
            return array.astype(self.dtype, order="C")
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype, order="C")
        if (lost := cast != array).any():
            found = "NaN" if np.isnan(array[lost][0]) else array[lost][0]
            raise RecurlError(f"{self.name} holds {found}, but its space has dtype {self.dtype}.")
        return cast


class Spaces:
    """An env's two spaces. Inside recurl an observation is a dict of arrays, one per leaf.

    An action is [..., K]: choices counted from 0, or floats with the bounds at -1 and 1.
    """

    def __init__(self, observation: Space, action: Space) -> None:
        self.observation, self.action = _without_mission(observation), action
        self.leaves = list(_leaves(self.observation, ()))
        if not self.leaves:
            raise RecurlError(f"The observation space {observation} is empty.")
        if isinstance(action, Box):
            if not (action.is_bounded() and np.issubdtype(action.dtype, np.floating)):
                raise RecurlError(
                    f"A Box action space needs floats and finite bounds, unlike {action}. "
                    "Give it bounds, or use MultiDiscrete for whole numbers."
                )
            low, high = action.low.astype(float).ravel(), action.high.astype(float).ravel()
            self.center, self.radius = high / 2 + low / 2, high / 2 - low / 2
            self.choices, self.action_size = None, low.size
        elif isinstance(action, Discrete | MultiDiscrete | MultiBinary):
            self.choices, self.start = codes(action)
            self.action_size = len(self.choices)
        else:
            raise RecurlError(
                f"The action space {action} is not supported. Wrap the env so that it takes "
                "Discrete, MultiDiscrete, MultiBinary or a bounded Box."
            )

    def no_action(self, batch: int) -> ndarray:
        return np.zeros((batch, self.action_size), np.float32 if self.choices is None else np.int64)

    def to_env(self, actions: ndarray) -> ndarray:
        """[B, K] -> [B, *action.shape], in the action space's own range and dtype."""
        space = self.action
        shape = (len(actions), *(space.shape or ()))
        if isinstance(space, Box):
            scaled = (self.center + self.radius * actions).reshape(shape)
            return scaled.clip(space.low, space.high).astype(space.dtype)
        return (actions + self.start).astype(space.dtype, copy=False).reshape(shape)

    def flatten(self, observations: Any, batch: int | None) -> Arrays:
        """Copies a batch of observations, or a single one, into arrays [B, *leaf.shape]."""
        arrays = {}
        for leaf in self.leaves:
            shape = leaf.shape if batch is None else (batch, *leaf.shape)
            array = leaf.read(leaf.pick(observations), shape)
            arrays[leaf.name] = array[None] if batch is None else array
        return arrays

    def nest(self, arrays: Mapping[str, Any]) -> Any:
        """The leaves put back into the dicts and tuples of the observation space."""
        return _nest(self.observation, iter(arrays[leaf.name] for leaf in self.leaves))

    def check_same(self, other: "Spaces") -> None:
        """An error unless a network made for these spaces fits `other`'s."""
        if _outline(self) != _outline(other) or _to_json(self.action) != _to_json(other.action):
            raise RecurlError(
                f"The agent was made for observations {self.observation} and actions "
                f"{self.action}; this env has {other.observation} and {other.action}."
            )

    def to_json(self) -> dict[str, Any]:
        return {"observation": _to_json(self.observation), "action": _to_json(self.action)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Spaces":
        return cls(_from_json(data["observation"]), _from_json(data["action"]))


def codes(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[ndarray, ndarray]:
    """How many values each entry of a discrete space has, and its lowest; both flat."""
    if isinstance(space, MultiBinary):
        size = int(np.prod(space.shape))
        return np.full(size, 2, np.int64), np.zeros(size, np.int64)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(counts).astype(np.int64), np.ravel(space.start).astype(np.int64)


def _leaves(space: Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    name = "obs" + "".join(f"[{key!r}]" for key in path)
    if isinstance(space, Dict | Tuple):
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            if not isinstance(key, str | int):
                raise RecurlError(f"The keys of {name} must be strings, unlike {key!r}.")
            yield from _leaves(child, (*path, key))
    elif isinstance(space, LeafSpace):
        dtype: np.dtype = np.dtype(space.dtype)
        if dtype.itemsize > 8 or (dtype.kind == "u" and dtype.itemsize > 1):  # torch lacks these
            dtype = np.promote_types(dtype, np.int8) if dtype.kind == "u" else np.dtype(float)
        yield Leaf(name, path, space, tuple(space.shape or ()), dtype)
    else:
        raise RecurlError(
            f"The space of {name}, {space}, is not supported. Wrap the env so that it gives Box, "
            "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )


def _nest(space: Space, values: Iterator[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _nest(child, values) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(_nest(child, values) for child in space)
    return next(values)


def _outline(spaces: Spaces) -> list[Any]:
    """What a network depends on: a Box's bounds are not among it."""
    return [
        (leaf.name, leaf.shape if isinstance(leaf.space, Box) else _to_json(leaf.space))
        for leaf in spaces.leaves
    ]


def _without_mission(space: Space) -> Space:
    """MiniGrid's space without its text, and its grid as the codes that it holds."""
    if not (isinstance(space, Dict) and type(space.get("mission")).__name__ == "MissionSpace"):
        return space
    logger.warning("MiniGrid: the mission text is dropped; the agent sees only the rest.")
    parts = {key: child for key, child in space.items() if key != "mission"}
    grid = parts.get("image")
    if isinstance(grid, Box) and grid.dtype == np.uint8 and grid.shape[2:] == (3,):
        is_rendered = max(grid.shape) > 25 or grid.shape[:2] == (24, 24)
        if not is_rendered:
            parts["image"] = MultiDiscrete(np.broadcast_to(_MINIGRID_CODES, grid.shape), np.uint8)
    return Dict(list(parts.items()))


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": [[key, _to_json(part)] for key, part in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [_to_json(part) for part in space]}
    common = {"shape": [int(n) for n in space.shape], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, Box):
        return {"type": "Box", **common, "low": _brief(space.low), "high": _brief(space.high)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", **common}
    counts, start = codes(space)
    kind = "Discrete" if isinstance(space, Discrete) else "MultiDiscrete"
    return {"type": kind, **common, "n": _brief(counts), "start": _brief(start)}


def _brief(array: ndarray) -> list[Any]:
    """The flat values, or just one if all are alike; infinities as text, which JSON allows."""
    flat = array.ravel()[:1] if (array == array.ravel()[:1]).all() else array.ravel()
    flat = flat.astype(float) if flat.dtype.kind == "f" else flat
    return [value if np.isfinite(float(value)) else str(value) for value in flat.tolist()]


def _from_json(data: Mapping[str, Any]) -> Space:
    if data["type"] == "Dict":
        return Dict([(key, _from_json(part)) for key, part in data["parts"]])
    if data["type"] == "Tuple":
        return Tuple([_from_json(part) for part in data["parts"]])
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type

    def full(key: str) -> ndarray:
        return np.resize(np.array(data[key], dtype), shape)

    if data["type"] == "Box":
        return Box(full("low"), full("high"), shape, dtype)
    if data["type"] == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if data["type"] == "MultiDiscrete":
        return MultiDiscrete(full("n"), dtype, start=full("start"))
    space: Discrete = Discrete(data["n"][0], start=data["start"][0])
    space.dtype = np.dtype(dtype)  # older Gymnasiums take no such argument
    return space
