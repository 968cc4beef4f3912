"""Which inputs are images. A space seldom says so, and this goes by its shape, dtype and bounds."""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from recurl.envs.leaves import Entities, Leaf


class Image(NamedTuple):
    channel_axis: int | None
    pooled: tuple[int, ...]  # the axes along which entries share their statistics
    is_large: bool  # enough for the CNN with three layers


def as_image(leaf: Leaf, rules: int) -> Image | None:
    """How to read `leaf` as an image under these `space_rules`; None if it is flat numbers."""
    if not _has_image_shape(leaf) or (rules > 1 and _is_table(leaf)):
        return None
    shape, axis = leaf.shape, channel_axis(leaf.shape, rules)
    axes = tuple(other for other in range(len(shape)) if other != axis)
    side = min(shape[other] for other in axes[-2:])
    may_be_table = side < (64 if rules > 1 and not _has_pixel_bounds(leaf) else 16)
    pooled = () if may_be_table and leaf.dtype.itemsize > 1 else axes
    return Image(axis, pooled, is_large=side >= (64 if rules > 3 else 36))


def is_in_doubt(leaf: Leaf) -> bool:
    """Whether `leaf` might well be the other of the two: an image, or a table or board."""
    if not _has_image_shape(leaf) or _bounds_vary_by_place(leaf):
        return False
    if (image := as_image(leaf, 2)) is None:
        return True
    channels = 1 if image.channel_axis is None else leaf.shape[image.channel_axis]
    sides = [n for axis, n in enumerate(leaf.shape) if axis != image.channel_axis][-2:]
    has_pixels = _has_pixel_bounds(leaf) and (leaf.dtype.kind == "f" or _bounds(leaf)[1] == 255)
    if leaf.dtype.kind == "f" and len(leaf.shape) == 2:
        return min(sides) < 64
    return min(sides) < 64 and not (has_pixels and channels <= 4)


def channel_axis(shape: tuple[int, ...], rules: int = 2) -> int | None:
    """Which axis of an image holds its channels, if it has one."""
    if rules > 1 and len(shape) == 3 and len(set(shape)) == 2 and shape[0] != shape[2]:
        return 2 if shape[0] == shape[1] else 0  # a square board may have more planes than rows
    if len(shape) == 3:
        return 2 if shape[2] < shape[0] else 0
    return 3 if len(shape) == 4 else None


def _has_image_shape(leaf: Leaf) -> bool:
    """A Box [C, H, W] or [H, W, C] of at least 8 x 8, [H, W], or [frames, H, W, C]."""
    if isinstance(leaf.space, Entities):
        return False
    shape = leaf.shape if isinstance(leaf.space, Box) else ()
    if len(shape) == 3:
        return min(shape[0], shape[2]) <= 32 and min(shape[1], max(shape[0], shape[2])) >= 8
    if len(shape) == 4:
        return min(shape[1:3]) >= 16 and shape[3] <= 4
    return len(shape) == 2 and min(shape) >= (16 if leaf.dtype.itemsize == 1 else 32)


def _is_table(leaf: Leaf) -> bool:
    return _bounds_vary_by_place(leaf) or (len(leaf.shape) == 2 and not _has_pixel_bounds(leaf))


def _bounds_vary_by_place(leaf: Leaf) -> bool:
    """An image's may differ between its channels, but between no other entries."""
    assert isinstance(leaf.space, Box)
    bounds, rank = np.stack([leaf.space.low, leaf.space.high], -1), len(leaf.shape)
    varying = {axis for axis in range(rank) if (bounds != bounds.take([0], axis)).any()}
    return bool(varying - {channel_axis(leaf.shape)})


def _has_pixel_bounds(leaf: Leaf) -> bool:
    low, high = _bounds(leaf)
    return low >= -255 and high <= (255 if leaf.dtype.kind == "f" else 2**16 - 1)


def _bounds(leaf: Leaf) -> tuple[float, float]:
    assert isinstance(leaf.space, Box)
    return float(leaf.space.low.min()), float(leaf.space.high.max())
