"""Observation and action spaces, as flat dicts of arrays and as JSON."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from gymnasium.vector import VectorEnv
from numpy import ndarray

from recurl.envs import masks, minigrid
from recurl.envs.actions import ActionCoding
from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, AgentIds
from recurl.envs.leaves import Arrays, Entities, Leaf, Words, codes, leaves, nest, with_entities
from recurl.errors import RecurlError

__all__ = ["Arrays", "Leaf", "Spaces", "codes"]


class Spaces(ActionCoding):
    """An env's two spaces. Inside recurl an observation is a dict of arrays, one per leaf.

    `mask_leaves` are those that hold an action mask. `is_coded` is for MiniGrid's "image".
    """

    agent_ids: AgentIds | None = None  # if these are the spaces of each agent in a parallel env

    def __init__(self, observation: Space, action: Space, is_coded: bool | None = None) -> None:
        self._is_minigrid, self._is_coded = minigrid.has_mission(observation), is_coded
        self._given = minigrid.with_words(observation) if self._is_minigrid else observation
        self._read(action, 3, True)

    @classmethod
    def of(cls, env: Any, max_entities: int | None = None) -> "Spaces":
        """Those of an env, or of each in a vector env."""
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        names = f"{prefix}observation_space", f"{prefix}action_space"
        found: list[Any] = [getattr(env, name, None) for name in names]
        for name, space in zip(names, found, strict=True):
            if not isinstance(space, Space):
                raise RecurlError(
                    f"The env must set self.{name} to one of gymnasium.spaces in its __init__; "
                    f"it is {space!r:.80}, of the module {type(space).__module__}."
                    if space is not None
                    else f"The env has no {name}. Set it in __init__, to one of gymnasium.spaces."
                )
        observation, action = found
        observation = with_entities(observation, max_entities) if max_entities else observation
        is_coded = minigrid.holds_codes(env) if minigrid.has_mission(observation) else None
        return cls(observation, action, is_coded)

    @property
    def num_agents(self) -> int:
        """How many columns of a batch one env takes."""
        return len(self.agent_ids.names) if self.agent_ids else 1

    def completed(self, observations: Any, agent_id: Any) -> Any:
        """What a caller passed as an observation, or a batch, with the keys that a team adds."""
        if self.agent_ids is None:
            return observations
        observations = self.agent_ids.nested(observations)
        if AGENT_ID not in self.agent_ids.added:
            return observations
        rows = self.first_shape(observations)[: -len(self.leaves[0].shape) or None]
        return self.agent_ids.identified(observations, agent_id, rows)

    def under(self, rules: int, use_masks: bool = True) -> "Spaces":
        """The same spaces as an agent with these `space_rules` and `action_masks` reads them."""
        other = copy.copy(self)
        other._read(self.action, rules, use_masks)
        return other

    @property
    def keys(self) -> list[str]:
        """Of a Dict observation; otherwise there are none."""
        return list(map(str, self.observation)) if isinstance(self.observation, Dict) else []

    def only(self, keys: Collection[str]) -> "Spaces":
        """The same spaces with just these `keys` of a Dict observation, in its own order."""
        other = copy.copy(self)
        other._given, other.observation = (
            Dict([(key, part) for key, part in cast(Dict, space).items() if str(key) in keys])
            for space in (self._given, self.observation)
        )
        other.leaves, other.mask_leaves = (
            [leaf for leaf in some if str(leaf.path[0]) in keys]
            for some in (self.leaves, self.mask_leaves)
        )
        return other

    def _read(self, action: Space, rules: int, use_masks: bool) -> None:
        self.observation = self._given
        if self._is_minigrid:
            is_coded = self._is_coded if rules > 1 else None
            given = self._given if rules > 2 else minigrid.without_words(self._given)
            self.observation = minigrid.with_codes(given, is_coded)
        self.leaves = list(leaves(self.observation, "obs"))
        if not self.leaves:
            raise RecurlError(f"The observation space {self.observation} is empty.")
        super().__init__(action, finds_stand_ins=rules > 1)
        self.mask_leaves = (
            masks.in_observation(self.leaves, self) if use_masks and rules > 1 else []
        )

    def first_shape(self, observations: Any) -> tuple[int, ...]:
        """Of the first leaf in what a caller passed as an observation, or as a batch of them."""
        is_own = isinstance(self.observation, Tuple) and isinstance(self.observation[-1], Dict)
        is_answer = isinstance(observations, tuple) and len(observations) in (2, 5)
        if is_answer and isinstance(observations[-1], dict) and not is_own:
            raise RecurlError(
                "The observation ends in a dict, as all that reset or step returns does. Pass only "
                "its first part: obs, info = env.reset()."
            )
        leaf = self.leaves[0]
        value = leaf.pick(observations)
        try:
            return tuple(np.shape(value))
        except (ValueError, TypeError, RuntimeError):
            raise RecurlError(
                f"{leaf.name} must be an array of numbers, not {value!r:.80}."
            ) from None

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
        return nest(self.observation, iter(arrays[leaf.name] for leaf in self.leaves))

    def unflatten(self, arrays: Mapping[str, ndarray]) -> Any:
        """One observation as the env gave it, from its arrays [*leaf.shape]."""
        lists = (leaf for leaf in self.leaves if isinstance(leaf.space, Entities))
        return self.nest({**arrays, **{x.name: x.space.decode(arrays[x.name]) for x in lists}})  # type: ignore[union-attr]

    def check_same(self, other: "Spaces") -> None:
        """An error unless a network made for these spaces fits `other`'s."""
        ours, theirs = self.agent_ids, other.agent_ids
        if ours and theirs and AGENT_ID in ours.added and ours.names != theirs.names:
            raise RecurlError(
                f"The policy reads the ids of {list(ours.names)!s:.200}; this env has the "
                f"possible_agents {list(theirs.names)!s:.200}."
            )
        outlines = (_outline(other.under(rules)) for rules in (3, 2, 1))
        if _outline(self) not in outlines or _to_json(self.action) != _to_json(other.action):
            boxes = isinstance(self.action, Box) and isinstance(other.action, Box)
            only_bounds = (
                boxes and self.action.shape == other.action.shape and self.action != other.action
            )
            raise RecurlError(
                f"The agent was made for observations {self.observation} and actions "
                f"{self.action}; this env has {other.observation} and {other.action}."
                + " For an agent from logs, give read_table the env's action_space."
                * only_bounds
            )

    def check_within(self, other: "Spaces") -> None:
        """As `check_same`, but `other`'s observation may have further keys."""
        is_wider = self.keys and set(self.keys) < set(other.keys)
        self.check_same(other.only(self.keys) if is_wider else other)

    def to_json(self) -> dict[str, Any]:
        data = {"observation": _to_json(self.observation), "action": _to_json(self.action)}
        return data | ({"team": self.agent_ids.to_json()} if self.agent_ids else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Spaces":
        spaces = cls(_from_json(data["observation"]), _from_json(data["action"]))
        spaces.agent_ids = AgentIds.from_json(data["team"]) if "team" in data else None
        return spaces


def _outline(spaces: Spaces) -> list[Any]:
    """What a network depends on: a Box's bounds are not among it."""
    return [
        (leaf.name, leaf.shape if isinstance(leaf.space, Box) else _to_json(leaf.space))
        for leaf in spaces.leaves
    ]


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": [[key, _to_json(part)] for key, part in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [_to_json(part) for part in space]}
    if isinstance(space, Entities):
        element, stack = _to_json(space.sequence.feature_space), space.sequence.stack
        return {"type": "Sequence", "parts": [element], "stack": stack, "most": space.shape[0]}
    common = {"shape": [int(n) for n in space.shape], "dtype": np.dtype(space.dtype).name}
    if isinstance(space, Box):
        return {"type": "Box", **common, "low": _brief(space.low), "high": _brief(space.high)}
    if isinstance(space, MultiBinary):
        return {"type": "Words" if isinstance(space, Words) else "MultiBinary", **common}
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
    if data["type"] == "Sequence":
        return Entities(Sequence(_from_json(*data["parts"]), stack=data["stack"]), data["most"])
    shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"]).type

    def full(key: str) -> ndarray:
        return np.resize(np.array(data[key], dtype), shape)

    if data["type"] == "Box":
        return Box(full("low"), full("high"), shape, dtype)
    if data["type"] == "Words":
        return Words(shape[0] // Words.BITS)
    if data["type"] == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if data["type"] == "MultiDiscrete":
        return MultiDiscrete(full("n"), dtype, start=full("start"))
    space: Discrete = Discrete(data["n"][0], start=data["start"][0])
    space.dtype = np.dtype(dtype)  # older Gymnasiums take no such argument
    return space
