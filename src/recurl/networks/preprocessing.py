"""From raw inputs to the float32 features that an encoder reads.

Inputs are a flat dict: the observation's leaves, and "prev_action", "prev_reward",
"episode_start" and "action_mask" where they are in use. It runs where the inputs lie.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from numpy import ndarray
from torch import Tensor, nn

from recurl.envs.leaves import Entities, Leaf, codes
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks.images import Image, as_image
from recurl.networks.normalization import Moments, Pool
from recurl.ops.backend import is_traced
from recurl.ops.fusion import NotFusable, fusable, require, why_not_fusable
from recurl.ops.rollout import ONE_HOT, SCALED, STANDARDIZED, Feature
from recurl.ops.standardize import standardize
from recurl.settings import Settings

Tensors = dict[str, Tensor]

_PIXELS_PER_UPDATE = 1_000_000  # enough to know a channel's mean and deviation


@fusable("forward", "action_mask")
class Preprocessor(nn.Module):
    """inputs [N, ...], first [N] -> a feature per leaf, "history" [N, D], and "action_mask".

    A leaf that is not among the inputs, as the critic's are not in deployment, gives no feature.
    """

    has_seen_masks: Tensor
    mask_columns: Tensor | None = None  # [outputs, K]: the flags that each of a joint head's needs

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        self.register_buffer("has_seen_masks", torch.tensor(False))
        found = {leaf.name: as_image(leaf, settings.space_rules) for leaf in spaces.leaves}
        self.images = {name: image for name, image in found.items() if image and settings.cnn}
        self.lists = [leaf.name for leaf in spaces.leaves if isinstance(leaf.space, Entities)]
        self.selected = _selected(spaces, settings)  # the list that the action is an index into
        self.mask_names = [leaf.name for leaf in spaces.mask_leaves]
        self._choices, self._floats = spaces.choices, spaces.floats
        steps: dict[str, _Step] = {
            leaf.name: _for_leaf(leaf, found[leaf.name] if settings.cnn else None, settings)
            for leaf in spaces.leaves
        }
        self.shapes = {name: step.shape for name, step in steps.items()}
        history = _history_steps(spaces, settings)
        self.history = list(history)
        self.history_size = sum(step.shape[0] for step in history.values())
        self._held: set[str] = set()
        self.names = [*steps, *history]
        self.steps = nn.ModuleList([*steps.values(), *history.values()])

    def forward(self, inputs: Tensors, first: Tensor) -> Tensors:
        pairs = zip(self.names, self.steps, strict=True)
        features = {name: step(inputs[name]) for name, step in pairs if name in inputs}
        if self.history:  # nothing of the last episode may come in this way either
            history = torch.cat([features.pop(name) for name in self.history], 1)
            features["history"] = torch.where(first[:, None].to(history.device), 0.0, history)
        mask = self.action_mask(inputs)
        return features if mask is None else features | {"action_mask": mask}

    def action_mask(self, inputs: Tensors) -> Tensor | None:
        """Which outputs [N, size] of the "action" head count; None for all."""
        mask = self._mask(inputs) if "action_mask" in inputs or self.mask_names else None
        if self.selected in inputs:
            mask = self._only_present(inputs[self.selected], mask)
        if self.mask_columns is not None and mask is not None:
            mask = mask[:, _beside(mask, self.mask_columns)].all(2)
        return mask

    def shapes_of(self, spaces: Spaces) -> dict[str, tuple[int, ...]]:
        """Of the features of these spaces' leaves."""
        return {leaf.name: self.shapes[leaf.name] for leaf in spaces.leaves}

    def as_features(self, names: list[str]) -> dict[str, Feature]:
        """How the features `names` are made, input by input."""
        steps = dict(self._by_name())
        inputs = [one for name in names for one in (self.history if name == "history" else [name])]
        if self._floats and self._choices is not None:
            raise NotFusable("mixed actions have no kernel")
        if self.mask_columns is not None:
            raise NotFusable("a value for each combination of entries has no kernel")
        require(why_not_fusable(self, *(steps[name] for name in inputs)))
        return {name: steps[name].as_feature() for name in inputs}

    def update(self, inputs: Tensors, valid: Tensor, pool: Pool | None = None) -> None:
        """Takes the `valid` rows of `inputs` [T, B, ...] into the running statistics."""
        if "action_mask" in inputs:
            self.has_seen_masks.fill_(True)
        rows = valid.flatten().nonzero()[:, 0]
        for name, step in self._by_name():
            if not (isinstance(step, _Standardize) and name in inputs):
                continue
            if name not in self._held or not step.moments.count:
                step.update(inputs[name].flatten(0, 1), rows, pool)

    def hold(self, spaces: Spaces) -> None:
        """From now on the statistics of these leaves and of history stand, once there are any."""
        self._held = {*(leaf.name for leaf in spaces.leaves), *self.history}

    def _mask(self, inputs: Tensors) -> Tensor:
        """The env's own. The outputs for continuous entries always count."""
        if self.mask_names and self._choices is not None:
            mask = torch.cat([inputs[name].flatten(1) > 0 for name in self.mask_names], 1)
            mask = mask & inputs["action_mask"] if "action_mask" in inputs else mask
            parts = [part.any(1, keepdim=True) for part in mask.split(self._choices.tolist(), 1)]
            mask = mask | ~torch.cat(parts, 1).all(1, keepdim=True)  # as in a final observation
        else:
            mask = inputs["action_mask"]
        if self._floats:
            return torch.cat([mask, mask.new_ones(mask.shape[0], self._floats)], 1)
        return mask

    def _only_present(self, rows: Tensor, own: Tensor | None) -> Tensor:
        """With nothing to choose, the env's own mask stands; without one, the action is 0."""
        actions = int(self._choices[0])  # type: ignore[index]
        flags = rows[:, :actions, 0]
        present = nn.functional.pad(flags, (0, actions - flags.shape[1])) > 0.5
        otherwise = torch.arange(actions, device=rows.device) == 0 if own is None else own
        mask = present if own is None else present & own
        return mask | (otherwise & ~mask.any(1, keepdim=True))

    def _by_name(self) -> list[tuple[str, "_Step"]]:
        return list(zip(self.names, self.steps, strict=True))  # type: ignore[arg-type]


class _Step(nn.Module):
    shape: tuple[int, ...]

    def as_feature(self) -> Feature:
        raise NotFusable(f"{type(self).__name__} has no kernel")


@fusable("forward")
class _Cast(_Step):
    def __init__(self, shape: tuple[int, ...], scale: float = 1.0) -> None:
        super().__init__()
        self.shape, self.scale = shape or (1,), scale

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self.shape).float() * self.scale

    def as_feature(self) -> Feature:
        return Feature(SCALED, math.prod(self.shape), divisor=1 / self.scale)


@fusable("forward")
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
        constants = (_beside(x, constant) for constant in self.constants())
        return standardize(x.reshape(-1, *self.shape), *constants)

    def update(self, x: Tensor, rows: Tensor, pool: Pool | None = None) -> None:
        if self.pooled:
            rows = rows[:: 1 + len(rows) * x[0].numel() // _PIXELS_PER_UPDATE]
        axes = tuple(axis + 1 for axis in self.pooled)
        x = x[rows].movedim(axes, tuple(range(len(axes))))
        self.moments.update(x.reshape(-1, *self.moments.mean.shape), pool)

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


@fusable("forward")
class _StandardizeEntities(_Standardize):
    """All rows share the statistics of those that are present. Flags and padding stay.

    As a kernel's feature it standardises the padding too, which no layer reads.
    """

    def __init__(self, space: Entities) -> None:
        super().__init__(space.shape, space.dtype, pooled=(0,))
        self.is_number = torch.from_numpy(space.is_number)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x[..., :1] > 0.5, super().forward(x), 0.0)

    def update(self, x: Tensor, rows: Tensor, pool: Pool | None = None) -> None:
        x = x[rows].flatten(0, 1)
        self.moments.update(x[x[:, 0] > 0.5, None], pool)

    def _constants(self) -> tuple[Tensor, Tensor]:
        mean, deviation = super()._constants()
        return torch.where(self.is_number, mean, 0.0), torch.where(self.is_number, deviation, 1.0)


class _ScaleRows(_Standardize):
    """Each column over its root mean square. Equal rows stay equal, and padding stays 0."""

    def _constants(self) -> tuple[Tensor, Tensor]:
        size = (self.moments.variance + self.moments.mean.square()).sqrt().to(self.dtype)
        return torch.zeros_like(size), torch.where(size > 0, size, 1.0)


@fusable("forward")
class _OneHot(_Step):
    """Each entry's one-hot code, side by side."""

    def __init__(self, counts: ndarray, start: ndarray) -> None:
        super().__init__()
        self.shape = (int(counts.sum()),)
        self.offsets = counts.cumsum() - counts - start

    def forward(self, x: Tensor) -> Tensor:
        columns = x.reshape(-1, len(self.offsets)).long()
        hot = torch.zeros(x.shape[0], *self.shape, dtype=torch.float32, device=x.device)
        return hot.scatter_(1, columns + _beside(x, torch.from_numpy(self.offsets)), 1.0)

    def as_feature(self) -> Feature:
        return Feature(ONE_HOT, self.shape[0], -self.offsets)


class _Action(_Step):
    """Choices one-hot, and then the floats, clipped as they were for the env."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        counts = np.zeros(0, np.int64) if spaces.choices is None else spaces.choices
        self.one_hot, self.chosen = _OneHot(counts, np.zeros_like(counts)), len(counts)
        self.shape = (self.one_hot.shape[0] + spaces.floats,)
        self.low, self.high = (
            torch.tensor(np.where(spaces.is_open, bound - spaces.center, unit)).float()
            for bound, unit in ((spaces.low, -1), (spaces.high, 1))
        )

    def forward(self, x: Tensor) -> Tensor:
        floats = x[:, self.chosen :].maximum(_beside(x, self.low)).minimum(_beside(x, self.high))
        return torch.cat([self.one_hot(x[:, : self.chosen]), floats], 1) if self.chosen else floats


def _beside(x: Tensor, constant: Tensor) -> Tensor:
    """A small constant on the device of `x`. The copy is queued, so the host does not wait."""
    return constant if x.is_cpu else constant.to(x.device, non_blocking=True)


def _for_leaf(leaf: Leaf, image: Image | None, settings: Settings) -> _Step:
    if isinstance(leaf.space, MultiBinary):
        return _Cast(leaf.shape)
    if not isinstance(leaf.space, Box):
        return _OneHot(*codes(leaf.space))
    if settings.normalize_observations:
        if isinstance(leaf.space, Entities):
            return _StandardizeEntities(leaf.space)
        if not image and _is_read_by_rows(leaf, settings):
            return _ScaleRows(leaf.shape, leaf.dtype, pooled=(0,))
        return _Standardize(leaf.shape, leaf.dtype, image.pooled if image else ())
    return _Cast(leaf.shape, 1 / 255 if image and leaf.dtype == np.uint8 else 1.0)


def _is_read_by_rows(leaf: Leaf, settings: Settings) -> bool:
    """Whether `leaf` is a table of like rows, and the user's encoder has a layer for one row."""
    encoder, space = settings.encoder, leaf.space
    if settings.space_rules < 3 or len(leaf.shape) != 2 or not isinstance(encoder, nn.Module):
        return False
    assert isinstance(space, Box)
    are_alike = all((bound == bound[0]).all() for bound in (space.low, space.high))
    layers = (layer for layer in encoder.modules() if isinstance(layer, nn.Linear))
    return are_alike and any(layer.in_features == leaf.shape[1] for layer in layers)


def _selected(spaces: Spaces, settings: Settings) -> str | None:
    lists = {
        str(leaf.path[0]) if len(leaf.path) == 1 else leaf.name: leaf.name
        for leaf in spaces.leaves
        if isinstance(leaf.space, Entities)
    }
    if settings.max_entities and not lists:
        raise RecurlError(f"max_entities is for a Sequence space; {spaces.observation} has none.")
    if (key := settings.action_selects) is None:
        return None
    if key not in lists:
        raise RecurlError(f"action_selects is {key!r}, but the lists are {list(lists)}.")
    if not isinstance(spaces.action, Discrete):
        raise RecurlError(f"action_selects needs a Discrete action, not {spaces.action}.")
    if key not in (getattr(settings, "actor_inputs", None) or [key]):
        raise RecurlError(f"The actor must read the list that it selects from: add {key!r}.")
    return lists[key]


def _history_steps(spaces: Spaces, settings: Settings) -> dict[str, _Step]:
    steps: dict[str, _Step] = {}
    if settings.prev_action and spaces.is_unit_box:
        steps["prev_action"] = _Cast((spaces.action_size,))
    elif settings.prev_action and spaces.floats:
        steps["prev_action"] = _Action(spaces)
    elif settings.prev_action and spaces.choices is not None:
        steps["prev_action"] = _OneHot(spaces.choices, np.zeros_like(spaces.choices))
    if settings.prev_reward and settings.normalize_observations:
        steps["prev_reward"] = _Standardize((), np.dtype(np.float32))
    elif settings.prev_reward:
        steps["prev_reward"] = _Cast(())
    if settings.trial_episodes > 1:
        steps["episode_start"] = _Cast(())
    return steps
