"""What the actor and the critic each read, and the settings that their networks are built from."""

import dataclasses
from typing import NamedTuple

from gymnasium.spaces import Dict

from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError, unknown
from recurl.settings import Settings


class Role(NamedTuple):
    spaces: Spaces  # with only the keys that its encoder reads
    settings: Settings


def actor_role(spaces: Spaces, settings: Settings) -> Role:
    return Role(_read_by("actor_inputs", spaces, settings), settings)


def critic_role(spaces: Spaces, settings: Settings) -> Role:
    """The user's `encoder` is made for the actor's inputs: on others, the built-in one serves."""
    own = _read_by("critic_inputs", spaces, settings)
    if own.leaves != actor_role(spaces, settings).spaces.leaves:
        settings = dataclasses.replace(settings, encoder=None)
    if (core := getattr(settings, "critic_core", None)) is not None:
        settings = dataclasses.replace(settings, core=core)
    return Role(own, settings)


def needed_to_act(spaces: Spaces, settings: Settings) -> Spaces:
    """The actor's keys, and those of an action mask, which is obeyed even if it is no input."""
    if (read := actor_role(spaces, settings).spaces) is spaces:
        return spaces
    return spaces.only({str(leaf.path[0]) for leaf in (*read.leaves, *spaces.mask_leaves)})


def _read_by(name: str, spaces: Spaces, settings: Settings) -> Spaces:
    if (keys := getattr(settings, name, None)) is None:
        return spaces
    if not isinstance(spaces.observation, Dict):
        raise RecurlError(
            f"{name} names keys of a Dict observation, but the env's is {spaces.observation}. "
            "Wrap the env so that it observes a Dict, with a key for each group of inputs."
        )
    if not keys:
        raise RecurlError(f"{name} is empty. Name a key, or pass None for all: {spaces.keys}.")
    if missing := [key for key in keys if key not in spaces.keys]:
        raise RecurlError(f"In {name}: {unknown('observation key', missing[0], spaces.keys)}")
    return spaces.only(keys)
