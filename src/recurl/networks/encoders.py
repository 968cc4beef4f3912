"""Encoders: features [N, ...] -> [N, D]. An encoder never sees time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks import images
from recurl.networks.entities import SetEncoder
from recurl.networks.layers import MLP, initialized
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.ops.backend import is_traced
from recurl.ops.fusion import NotFusable, fusable, require, why_hooked, why_not_fusable
from recurl.ops.program import RELU, Program


@fusable("forward", "joined", "as_layers")
class Encoder(nn.Module):
    """A CNN for each image and a `SetEncoder` for each list; with the rest, they enter an MLP."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        make_mlp: Callable[[int], MLP],
        spaces: Spaces | None = None,
        reads_change: bool = False,
    ) -> None:
        """It reads the leaves of `spaces`; by default, all that the preprocessor has.

        If it `reads_change` and all those are vectors, the network adds the feature "change".
        """
        super().__init__()
        shapes = preprocessor.shapes_of(spaces) if spaces else preprocessor.shapes
        self.images = [name for name in shapes if name in preprocessor.images]
        self.lists = [name for name in shapes if name in preprocessor.lists]
        flat = (name for name in shapes if name not in self.images + self.lists)
        self.widths = {name: math.prod(shapes[name]) for name in (*self.images, *self.lists, *flat)}
        has_change = reads_change and not self.images + self.lists
        self.change_size = sum(self.widths.values()) * has_change
        self.widths |= {"history": preprocessor.history_size} if preprocessor.history else {}
        self.vectors = list(self.widths)[len(self.images + self.lists) :]
        read = ((shapes[name], preprocessor.images[name]) for name in self.images)
        cnns = [CNN(shape, image.channel_axis, image.is_large) for shape, image in read]
        sets = [SetEncoder(shapes[name][1]) for name in self.lists]
        self.cnns, self.sets = nn.ModuleList(cnns), nn.ModuleList(sets)
        self.joined_size = sum(self.widths.values())
        width = sum([cnn.output_size for cnn in cnns] + [one.output_size for one in sets])
        width += self.change_size
        self.mlp = make_mlp(width + sum(self.widths[name] for name in self.vectors))
        self.output_size = self.mlp.output_size

    def forward(self, features: Tensors) -> Tensor:
        parts = zip(self.images + self.lists, [*self.cnns, *self.sets], strict=True)
        encoded = {name: part(features[name]) for name, part in parts}
        x = self.joined(features | encoded if encoded else features)
        return self.mlp(torch.cat([x, features["change"]], 1) if self.change_size else x)

    def joined(self, features: Tensors) -> Tensor:
        """The images, the lists and the rest but for the change, [N, joined_size]."""
        parts = [features[name].flatten(1) for name in self.widths]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def as_layers(self, program: Program, x: int) -> int:
        if not self.images + self.lists:
            return program.module(self.mlp, x)
        after, start, parts = sum(self.widths[name] for name in self.vectors), 0, []
        for name, cnn in zip(self.images, self.cnns, strict=True):
            require(why_not_fusable(cnn))
            parts.append(cnn.from_columns(program, x, start, self.widths[name]))  # type: ignore[operator]
            start += self.widths[name]
        for name, one in zip(self.lists, self.sets, strict=True):
            parts.append(program.module(one, self.select(program, x, name)))
        parts += [program.columns(x, self.joined_size - after, after)] if after else []
        return program.module(self.mlp, functools.reduce(program.join, parts))

    def select(self, program: Program, x: int, name: str) -> int:
        """Adds the layer that takes the feature `name` out of x, which is `joined`."""
        widths = list(self.widths.values())[list(self.widths).index(name) :]
        return program.columns(x, self.joined_size - sum(widths), widths[0])


@fusable("forward", "as_layers")
class UserEncoder(nn.Module):
    """The user's module, on features nested as the observation is; then history and an MLP."""

    def __init__(
        self,
        module: nn.Module,
        spaces: Spaces,
        preprocessor: Preprocessor,
        make_mlp: Callable[[int], MLP],
    ) -> None:
        super().__init__()
        self.module, self.spaces = module.eval(), spaces
        like = next(module.parameters(), torch.zeros(()))
        shapes = {name: (2, *shape) for name, shape in preprocessor.shapes_of(spaces).items()}
        try:
            with torch.no_grad():
                zeros = {
                    name: torch.zeros(shape, device=like.device) for name, shape in shapes.items()
                }
                output = module(spaces.nest(zeros)).flatten(1)
            if len(output) != 2:
                raise ValueError(f"it returned shape {list(output.shape)}")
        except Exception as error:
            raise RecurlError(
                f"The encoder must turn float32 observations of shape {spaces.nest(shapes)} into "
                f"a tensor [2, D], for a batch of 2, but: {error}"
            ) from error
        self.joined_size = output.shape[1] + preprocessor.history_size
        self.mlp = make_mlp(self.joined_size)
        self.output_size = self.mlp.output_size

    def forward(self, features: Tensors) -> Tensor:
        return self.mlp(self.joined(features))

    def joined(self, features: Tensors) -> Tensor:
        # Copies, since the module may write to its input, which other networks read too.
        leaves = {leaf.name: features[leaf.name].clone() for leaf in self.spaces.leaves}
        output = self.module(self.spaces.nest(leaves)).flatten(1)
        return torch.cat([output, features["history"]], 1) if "history" in features else output

    def as_layers(self, program: Program, x: int) -> int:
        """From `joined` on."""
        return program.module(self.mlp, x)

    def train(self, mode: bool = True) -> Self:
        """A part whose weights are all frozen keeps its batch statistics, and drops nothing."""
        super().train(mode)
        for part in filter(is_frozen, self.module.modules() if mode else ()):
            part.eval()
        return self


def is_frozen(module: nn.Module) -> bool:
    """Whether it has weights, and none of them learns."""
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


@fusable("forward", "_channels_first", "from_columns")
class CNN(nn.Module):
    """Mnih et al. 2015's three convolutions if the image `is_large`, or else the two of 2013.

    Under 36 pixels a side, it has two of 3 x 3.
    """

    def __init__(
        self, shape: tuple[int, ...], channel_axis: int | None = None, is_large: bool = True
    ) -> None:
        super().__init__()
        self.shape = shape
        self.channel_axis = images.channel_axis(shape) if channel_axis is None else channel_axis
        image = self._channels_first(torch.zeros(1, *shape))
        channels, *sides = image.shape[1:]
        if min(sides) < 36:
            plan = [(16, 3, 2 if min(sides) >= 16 else 1, 1), (32, 3, 2, 1)]
        elif is_large:
            plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        else:
            plan = [(16, 8, 4, 0), (32, 4, 2, 0)]
        self.layers = nn.Sequential()
        if min(sides) >= 36 and any(spare := [(36 - side) % 8 for side in sides]):
            self.layers.append(nn.ZeroPad2d((0, spare[1], 0, spare[0])))  # or the edges go unseen
        for width, kernel, stride, padding in plan:
            self.layers.append(initialized(nn.Conv2d(channels, width, kernel, stride, padding)))
            self.layers.append(nn.ReLU())
            channels = width
        self.output_size = self.layers(image).numel()

    def forward(self, image: Tensor) -> Tensor:
        image = self._channels_first(image)
        if image.is_cpu and not is_traced():  # oneDNN would reorder any other layout at each layer
            pixels = image.permute(0, 2, 3, 1)
            image = pixels.flatten().view(pixels.shape).permute(0, 3, 1, 2)
        return self.layers(image).flatten(1)

    def from_columns(self, program: Program, x: int, start: int, width: int) -> int:
        """Adds its layers, on the image that is these columns of x."""
        if math.prod(self.shape) != width or type(self.layers) is not nn.Sequential:
            raise NotFusable("the CNN was replaced")
        image = torch.arange(start, start + width, device="cpu").view(1, *self.shape)
        places, layers = self._channels_first(image)[0].numpy(), list(self.layers)
        require(next(filter(None, map(why_hooked, self.layers.modules())), None))
        while layers:
            layer = layers.pop(0)
            if type(layer) is nn.ZeroPad2d and min(layer.padding) >= 0:
                x, places = _padded(program, x, places, layer.padding[2:], layer.padding[:2])
            elif type(layer) is nn.Conv2d and _has_kernel(layer, places):
                x, places = _padded(
                    program, x, places, *zip(layer.padding, layer.padding, strict=True)
                )
                is_relu = bool(layers) and type(layers[0]) is nn.ReLU and layers.pop(0)
                x = program.convolution(x, places, layer, RELU if is_relu else 0)
                rows = (places.shape[1] - layer.weight.shape[2]) // layer.stride[0] + 1
                places = np.arange(program.width(x)).reshape(rows, -1, len(layer.weight))
                places = places.transpose(2, 0, 1)
            else:
                raise NotFusable(f"this {type(layer).__name__} in the CNN has no kernel")
        return program.arrange(x, places)

    def _channels_first(self, image: Tensor) -> Tensor:
        if len(self.shape) == 2:
            return image[:, None]
        if len(self.shape) == 4:
            return image.permute(0, 1, 4, 2, 3).flatten(1, 2)
        return image.permute(0, 3, 1, 2) if self.channel_axis == 2 else image


def _has_kernel(layer: nn.Conv2d, places: np.ndarray) -> bool:
    channels, *sides = layer.weight.shape
    is_plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
    if not is_plain or isinstance(layer.padding, str) or layer.bias is None or channels % 16:
        return False  # its output channels must fill whole vectors
    return bool((np.add(places.shape, [0, *np.multiply(layer.padding, 2)]) >= sides).all())


def _padded(
    program: Program, x: int, places: np.ndarray, *margins: Sequence[Any]
) -> tuple[int, np.ndarray]:
    """The image at the `places` [C, H, W] of x, with zeros round it; and its new places."""
    if not np.any(margins):
        return x, places
    # Its channels stay where they are, first or last, so that whole lines can be copied.
    order = (1, 2, 0) if places[0, 0, 0] + 1 in places[:, 0, 0] else (0, 1, 2)
    padded = np.pad(places, [(0, 0), *margins], constant_values=-1).transpose(order)
    places = np.arange(padded.size).reshape(padded.shape).transpose(np.argsort(order))
    return program.arrange(x, padded), places
