"""From raw inputs to the float32 features that an encoder reads.

Inputs are a flat dict: the observation's leaves, and "prev_action", "prev_reward",
"episode_start" and "action_mask" where they are in use. All of it runs on the CPU.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from numpy import ndarray
from torch import Tensor, nn

from recurl.envs.spaces import Leaf, Spaces, codes
from recurl.networks.normalization import Moments
from recurl.ops.backend import is_traced
from recurl.ops.program import Opaque, has_hooks, is_stock
from recurl.ops.rollout import ONE_HOT, SCALED, STANDARDIZED, Feature
from recurl.ops.standardize import standardize
from recurl.settings import Settings

Tensors = dict[str, Tensor]

_PIXELS_PER_UPDATE = 1_000_000  # enough to know a channel's mean and deviation


class Preprocessor(nn.Module):
    """inputs [N, ...], first [N] -> a feature per leaf, "history" [N, D], and "action_mask"."""

    has_seen_masks: Tensor

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        self.register_buffer("has_seen_masks", torch.tensor(False))
        self.images = {leaf.name for leaf in spaces.leaves if settings.cnn and is_image(leaf)}
        steps: dict[str, _Step] = {
            leaf.name: _for_leaf(leaf, leaf.name in self.images, settings.normalize_observations)
            for leaf in spaces.leaves
        }
        self.shapes = {name: step.shape for name, step in steps.items()}
        history = _history_steps(spaces, settings)
        self.history = list(history)
        self.history_size = sum(step.shape[0] for step in history.values())
        self.names = [*steps, *history]
        self.steps = nn.ModuleList([*steps.values(), *history.values()])

    def forward(self, inputs: Tensors, first: Tensor) -> Tensors:
        pairs = zip(self.names, self.steps, strict=True)
        features = {name: step(inputs[name]) for name, step in pairs}
        if self.history:  # nothing of the last episode may come in this way either
            history = torch.cat([features.pop(name) for name in self.history], 1)
            features["history"] = torch.where(first[:, None], 0.0, history)
        if "action_mask" in inputs:
            features["action_mask"] = inputs["action_mask"]
        return features

    def as_features(self, names: list[str]) -> dict[str, Feature]:
        """How the features `names` are made, input by input."""
        steps = dict(self._by_name())
        inputs = [one for name in names for one in (self.history if name == "history" else [name])]
        if any(has_hooks(m) or not is_stock(m, "forward") for m in (self, *steps.values())):
            raise Opaque
        return {name: steps[name].as_feature() for name in inputs}

    def update(self, inputs: Tensors, valid: Tensor) -> None:
        """Takes the `valid` rows of `inputs` [T, B, ...] into the running statistics."""
        if "action_mask" in inputs:
            self.has_seen_masks.fill_(True)
        rows = valid.flatten().nonzero()[:, 0]
        for name, step in self._by_name():
            if isinstance(step, _Standardize):
                step.update(inputs[name].flatten(0, 1), rows)

    def _by_name(self) -> list[tuple[str, "_Step"]]:
        return list(zip(self.names, self.steps, strict=True))  # type: ignore[arg-type]


def is_image(leaf: Leaf) -> bool:
    """A Box [C, H, W] or [H, W, C] of at least 8 x 8, [H, W], or [frames, H, W, C]."""
    shape = leaf.shape if isinstance(leaf.space, Box) else ()
    if len(shape) == 3:
        return min(shape[0], shape[2]) <= 32 and min(shape[1], max(shape[0], shape[2])) >= 8
    if len(shape) == 4:
        return min(shape[1:3]) >= 16 and shape[3] <= 4
    return len(shape) == 2 and min(shape) >= (16 if leaf.dtype.itemsize == 1 else 32)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Which axis of an image holds its channels, if it has one."""
    if len(shape) == 3:
        return 2 if shape[2] < shape[0] else 0
    return 3 if len(shape) == 4 else None


class _Step(nn.Module):
    shape: tuple[int, ...]

    def as_feature(self) -> Feature:
        raise Opaque


class _Cast(_Step):
    def __init__(self, shape: tuple[int, ...], scale: float = 1.0) -> None:
        super().__init__()
        self.shape, self.scale = shape or (1,), scale

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self.shape).float() * self.scale

    def as_feature(self) -> Feature:
        return Feature(SCALED, math.prod(self.shape), divisor=1 / self.scale)


class _Standardize(_Step):
    """(x - mean) / deviation, with statistics for each entry, or shared along `pooled` axes."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, pooled: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.shape, self.pooled = shape or (1,), pooled
        self.moments = Moments(
            tuple(1 if axis in pooled else n for axis, n in enumerate(self.shape))
        )
        # Subtract in the observation's own precision, or a large offset would round the rest away.
        self.dtype = torch.float32 if np.can_cast(dtype, np.float32) else torch.float64
        self.untrained_deviation = 255.0 if pooled and dtype == np.uint8 else 1.0
        self._known: Any = None, None

    def forward(self, x: Tensor) -> Tensor:
        return standardize(x.reshape(-1, *self.shape), *self.constants())

    def update(self, x: Tensor, rows: Tensor) -> None:
        if self.pooled:
            rows = rows[:: 1 + len(rows) * x[0].numel() // _PIXELS_PER_UPDATE]
        axes = tuple(axis + 1 for axis in self.pooled)
        x = x[rows].movedim(axes, tuple(range(len(axes))))
        self.moments.update(x.reshape(-1, *self.moments.mean.shape))

    def as_feature(self) -> Feature:
        constants = (x.numpy() for x in self.constants())
        return Feature(STANDARDIZED, math.prod(self.shape), *constants)

    def constants(self) -> tuple[Tensor, Tensor]:
        """The mean and the deviation, computed again only once the statistics have changed."""
        if is_traced():
            return self._constants()
        key = [buffer.numpy().tobytes() for buffer in self.moments.buffers(recurse=False)]
        if self._known[0] != key:
            self._known = key, tuple(x.expand(self.shape).contiguous() for x in self._constants())
        return self._known[1]

    def _constants(self) -> tuple[Tensor, Tensor]:
        mean, deviation = self.moments.mean, self.moments.deviation(self.untrained_deviation)
        return mean.to(self.dtype, copy=True), deviation.to(self.dtype)


class _OneHot(_Step):
    """Each entry's one-hot code, side by side."""

    def __init__(self, counts: ndarray, start: ndarray) -> None:
        super().__init__()
        self.shape = (int(counts.sum()),)
        self.offsets = counts.cumsum() - counts - start

    def forward(self, x: Tensor) -> Tensor:
        columns = x.reshape(-1, len(self.offsets)).long() + torch.from_numpy(self.offsets)
        return torch.zeros(x.shape[0], *self.shape, dtype=torch.float32).scatter_(1, columns, 1.0)

    def as_feature(self) -> Feature:
        return Feature(ONE_HOT, self.shape[0], -self.offsets)


def _for_leaf(leaf: Leaf, image: bool, normalize: bool) -> _Step:
    if isinstance(leaf.space, MultiBinary):
        return _Cast(leaf.shape)
    if not isinstance(leaf.space, Box):
        return _OneHot(*codes(leaf.space))
    if normalize:
        return _Standardize(leaf.shape, leaf.dtype, _pixel_axes(leaf) if image else ())
    return _Cast(leaf.shape, 1 / 255 if image and leaf.dtype == np.uint8 else 1.0)


def _pixel_axes(image: Leaf) -> tuple[int, ...]:
    """All axes but the channels'; none for a small array of floats, which may well be a table."""
    axes = tuple(axis for axis in range(len(image.shape)) if axis != channel_axis(image.shape))
    is_small = min(image.shape[axis] for axis in axes[-2:]) < 16
    return () if is_small and image.dtype.itemsize > 1 else axes


def _history_steps(spaces: Spaces, settings: Settings) -> dict[str, _Step]:
    steps: dict[str, _Step] = {}
    if settings.prev_action and spaces.choices is None:
        steps["prev_action"] = _Cast((spaces.action_size,))
    elif settings.prev_action and spaces.choices is not None:
        steps["prev_action"] = _OneHot(spaces.choices, np.zeros_like(spaces.choices))
    if settings.prev_reward and settings.normalize_observations:
        steps["prev_reward"] = _Standardize((), np.dtype(np.float32))
    elif settings.prev_reward:
        steps["prev_reward"] = _Cast(())
    if settings.trial_episodes > 1:
        steps["episode_start"] = _Cast(())
    return steps
