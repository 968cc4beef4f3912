"""MiniGrid's observations: a mission in words, and an "image" of either codes or pixels."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiDiscrete

from recurl.envs.leaves import Words

_CODES = (11, 6, 4)  # object, colour, and door state or the agent's direction
_BABYAI_WORDS = 72  # its grammar's longest mission: four tasks of 17 words, and what joins them


def has_mission(space: Space) -> bool:
    kinds = type(space.get("mission")).__mro__ if isinstance(space, Dict) else ()
    return any(kind.__name__ == "MissionSpace" for kind in kinds)


def with_words(space: Any) -> Dict:
    """With the mission as `Words`; without it, if it is always the same."""
    mission, others = space["mission"], [item for item in space.items() if item[0] != "mission"]
    choices = mission.ordered_placeholders or []
    if "BabyAI" in type(mission).__name__:
        return Dict([*others, ("mission", Words(_BABYAI_WORDS))])
    if all(len(options) == 1 for options in choices):
        return Dict(others)
    longest = [max(options, key=lambda option: len(Words.split(option))) for options in choices]
    return Dict([*others, ("mission", Words(len(Words.split(mission.mission_func(*longest)))))])


def without_words(space: Any) -> Dict:
    return Dict([(key, part) for key, part in space.items() if not isinstance(part, Words)])


def holds_codes(env: Any) -> bool:
    """The space is that of pixels either way, so this looks at an observation."""
    grid = np.asarray(env.reset(seed=0)[0].get("image", []))
    return grid.shape[-1:] == (3,) and bool(((grid >= 0) & (grid < _CODES)).all())


def with_codes(space: Any, is_coded: bool | None) -> Dict:
    """The grid as the codes that it holds, if it `is_coded`. If that is None, its size decides."""
    grid = space.get("image")
    if not (isinstance(grid, Box) and grid.dtype == np.uint8 and grid.shape[2:] == (3,)):
        return space
    if is_coded is None:
        is_coded = max(grid.shape) <= 25 and grid.shape[:2] != (24, 24)
    coded = MultiDiscrete(np.broadcast_to(_CODES, grid.shape), np.uint8)
    return Dict(list({**space, "image": coded}.items())) if is_coded else space
