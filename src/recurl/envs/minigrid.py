"""MiniGrid's observations: a mission in words, and an "image" of either codes or pixels."""

import logging
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiDiscrete

from recurl.errors import RecurlError

logger = logging.getLogger("recurl")

_CODES = (11, 6, 4)  # object, colour, and door state or the agent's direction
_AS_WORDS = "minigrid.wrappers.DictObservationSpaceWrapper turns it into numbers"


def has_mission(space: Space) -> bool:
    kinds = type(space.get("mission")).__mro__ if isinstance(space, Dict) else ()
    return any(kind.__name__ == "MissionSpace" for kind in kinds)


def without_mission(space: Any) -> Dict:
    mission = space["mission"]
    if "BabyAI" in type(mission).__name__:
        raise RecurlError(
            "A BabyAI level states its task in the text obs['mission'], and recurl reads no text. "
            f"Wrap the env: {_AS_WORDS}, and ImgObsWrapper drops it."
        )
    varies = f" Here it varies, and may hold the task; {_AS_WORDS}."
    logger.warning(
        "MiniGrid: the mission text is dropped; the agent sees only the rest.%s",
        varies if getattr(mission, "ordered_placeholders", None) else "",
    )
    return Dict([(key, child) for key, child in space.items() if key != "mission"])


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
