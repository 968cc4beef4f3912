"""What a new agent says of its settings, and of how it reads the env's spaces."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from gymnasium.spaces import Box, MultiBinary

from recurl.cores.build import core_info
from recurl.envs import masks
from recurl.envs.actions import STAND_IN
from recurl.envs.spaces import Leaf, Spaces
from recurl.networks.images import as_image, is_in_doubt
from recurl.settings import Settings
from recurl.settings.fields import Recorded

logger = logging.getLogger("recurl")

_WIDE = 1e5  # half the range of an action whose bounds may only stand in for none
_FOR_CORES = (
    *("attention_window", "attention_heads"),
    *("num_layers", "learn_initial_state", "core_learning_rate"),
)


def warn_of_unused(settings: Settings) -> None:
    """Of settings that were changed, and that the chosen core does not read."""
    core, critic_core = settings.core, getattr(settings, "critic_core", None)
    read = _read_by(core) | _read_by(core if critic_core is None else critic_core)
    unused = [name for name in _FOR_CORES if name not in read]
    label = core if isinstance(core, str) else getattr(core, "__name__", type(core).__name__)
    for name in unused:
        if getattr(settings, name, None) != getattr(type(settings), name, None):
            logger.warning("%s has no effect with core=%r.", name, label)


def _read_by(core: object) -> set[str]:
    if info := core_info(core):
        return {*info.keywords, "core_learning_rate"} if info.keywords else set()
    own = {"learn_initial_state", "core_learning_rate"}  # the first is refused, with advice
    return own if isinstance(core, torch.nn.Module) else own | {"num_layers"}


def warn_of_overruled(asked: Settings, settled: Settings, given: Mapping[str, Any]) -> None:
    """Of `given` settings that the env or other settings decide."""
    if "num_envs" in given and asked.num_envs != settled.num_envs:
        logger.warning("num_envs has no effect: the env is a batch of %d.", settled.num_envs)
    if given.get("shared_core") is True and not getattr(settled, "shared_core", True):
        logger.warning("shared_core has no effect: roles with their own inputs or core need two.")
    is_replaced = given.get("warm_start") is not None and not isinstance(
        given["warm_start"], Recorded
    )
    if is_replaced and getattr(settled, "preset", None) and settled.core != "mixed":
        logger.warning(
            "The network is that of warm_start, not of the preset. For the preset's, give the "
            "first agent core='mixed' and prev_action=True."
        )


def tell_reading(spaces: Spaces, settings: Settings, given: Collection[str]) -> None:
    """Logs how each input is read, and warns of the guesses that no `given` setting has settled."""
    readings = {leaf.name: _reading(leaf, spaces, settings) for leaf in spaces.leaves}
    logger.info("Inputs: %s", "; ".join(f"{name} as {how}" for name, how in readings.items()))
    if "cnn" not in given and settings.cnn and settings.encoder is None:
        for leaf in filter(is_in_doubt, spaces.leaves):
            advice = "If it is a table or a board, try cnn=False; cnn=True keeps this reading."
            if not as_image(leaf, settings.space_rules):
                advice = "If it is an image, give it a channel axis; cnn=False keeps this reading."
            logger.warning("%s is read as %s. %s", leaf.name, readings[leaf.name], advice)
    if "action_masks" not in given and settings.action_masks and not spaces.mask_leaves:
        _warn_of_masks(spaces)
    if "space_rules" not in given:
        _warn_of_bounds(spaces)


def _reading(leaf: Leaf, spaces: Spaces, settings: Settings) -> str:
    if leaf in spaces.mask_leaves:
        return "the action mask"
    if not isinstance(leaf.space, Box):
        return "flags" if isinstance(leaf.space, MultiBinary) else "one-hot codes"
    if settings.encoder is not None:
        return f"an array {list(leaf.shape)} for your encoder"
    if not (settings.cnn and (image := as_image(leaf, settings.space_rules))):
        size = math.prod(leaf.shape)
        return f"{size:,} number{'s' * (size != 1)}" + " in a flat vector" * (len(leaf.shape) > 1)
    axis = "" if image.channel_axis is None else f" with channels on axis {image.channel_axis}"
    return f"an image {list(leaf.shape)}{axis}, by a CNN"


def _warn_of_masks(spaces: Spaces) -> None:
    flags, others = spaces.flags_under(), masks.named(spaces.leaves, ("mask", *masks.OTHER_NAMES))
    suspects = masks.named(spaces.leaves, masks.NAMES)
    suspects += [leaf for leaf in others if math.prod(leaf.shape) == flags]
    if flags and suspects:
        logger.warning(
            "%s is only an input, and is not obeyed as an action mask. One that is has the key "
            "'action_mask' and %d flags. Set action_masks=False if it is no mask.",
            suspects[0].name,
            flags,
        )


def _warn_of_bounds(spaces: Spaces) -> None:
    bounds = [bound for pair in (spaces.low, spaces.high) for bound in abs(pair[spaces.is_open])]
    stand_ins = [bound for bound in bounds if STAND_IN <= bound < math.inf]
    if stand_ins and not spaces.is_whole.all():
        logger.warning(
            "An action bound of %.3g is taken to mean none, so actions start near 1 in size. "
            "If it is real, set space_rules=1.",
            max(stand_ins),
        )
    if (widest := spaces.radius.max(initial=0)) >= _WIDE:
        logger.warning(
            "The action bounds are %.3g apart, and the first actions are about that large. If the "
            "bounds only stand in for none, make them infinite; space_rules=2 keeps this reading.",
            2 * widest,
        )
