"""A network as data: a list of layers and their weights, which one kernel can run.

A `fusable` module has a method `as_layers(program, x) -> y`, where x and y are positions
in the list. Whatever is not exactly what the kernels compute raises `NotFusable`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from recurl.ops.fusion import NotFusable, require, why_changed, why_hooked

RELU, SIGMOID, TANH, ELU = 1, 2, 3, 4  # a dense or norm layer's option
LSTM, GRU, RNN_TANH, RNN_RELU = range(4)  # a recurrent layer's
CHANGE_LIMIT = 4.0  # of a change layer's output

_ACTIVATIONS: dict[type, int] = {nn.ReLU: RELU, nn.Sigmoid: SIGMOID, nn.Tanh: TANH, nn.ELU: ELU}


class Carried(NamedTuple):
    """The floats `start : start + width` of each row of the part `name` [B, size] of the state."""

    name: str
    size: int
    start: int
    width: int


class Layer(NamedTuple):
    kind: str  # its kernels are <kind>_forward and <kind>_backward
    inputs: tuple[int, ...]
    width: int  # of its output
    weights: tuple[tuple[int, ...], ...] = ()  # their shapes
    states: tuple[Carried, ...] = ()
    option: int = 0
    epsilon: float = 0.0
    name: str = ""  # of an output
    elements: int = 0  # the most, of a list that it reads
    # In its input's row: a convolution's patch and pixels; each number that is arranged, or -1.
    places: tuple[tuple[int, ...], ...] = ()


class Program:
    """Layer 0 is the input, `width` wide. `weights` are in the order of the layers."""

    def __init__(self, width: int) -> None:
        self.layers = [Layer("input", (), width)]
        self.weights: list[Tensor] = []
        self.prefix = ""  # of the names of the states that are added
        self.prefixes: list[str] = []  # under which each weight was added

    def width(self, x: int) -> int:
        return self.layers[x].width

    def add(self, layer: Layer, weights: Sequence[Tensor] = ()) -> int:
        if tuple(weight.shape for weight in weights) != layer.weights or not layer.width:
            raise NotFusable(f"a {layer.kind} layer's shapes do not fit")  # PyTorch will say how
        if layer.states and self.prefix:
            states = tuple(part._replace(name=self.prefix + part.name) for part in layer.states)
            layer = layer._replace(states=states)
        self.layers.append(layer)
        self.weights += weights
        self.prefixes += [self.prefix] * len(weights)
        return len(self.layers) - 1

    def dense(self, x: int, weight: Tensor, bias: Tensor | None) -> int:
        """x @ weight.T + bias."""
        size = weight.shape[0]
        layer = Layer("dense", (x,), size, ((size, self.width(x)), (size,)))
        return self.add(layer, (weight, weight.new_zeros(size) if bias is None else bias))

    def elementwise(self, kind: str, *inputs: int, states: tuple[Carried, ...] = ()) -> int:
        """A layer with no weights, whose inputs are as wide as its output."""
        if len(widths := {*map(self.width, inputs), *(part.width for part in states)}) > 1:
            raise NotFusable(f"a {kind} layer's widths differ")
        return self.add(Layer(kind, inputs, widths.pop(), states=states))

    def columns(self, x: int, start: int, width: int) -> int:
        """x[..., start : start + width]."""
        if not 0 <= start <= self.width(x) - width:
            raise NotFusable("a layer lacks the columns that are read")
        return (
            x if width == self.width(x) else self.add(Layer("columns", (x,), width, option=start))
        )

    def join(self, a: int, b: int) -> int:
        """Side by side."""
        return self.add(Layer("join", (a, b), self.width(a) + self.width(b)))

    def convolution(self, x: int, places: ndarray, layer: nn.Conv2d, option: int) -> int:
        """Of the image whose entries [C, H, W] lie evenly at these `places`. It gives [H, W, C]."""
        weight, bias = _weight_and_bias(layer)
        windows = np.lib.stride_tricks.sliding_window_view(places, weight.shape[1:])
        windows = windows[0, :: layer.stride[0], :: layer.stride[1]]
        patch, pixels = windows[0, 0] - places[0, 0, 0], windows[..., 0, 0, 0]
        shapes = (len(weight), len(places), *weight.shape[2:]), (len(weight),)
        made = Layer("convolution", (x,), pixels.size * len(weight), shapes, option=option)
        return self.add(made._replace(places=(_flat(patch), _flat(pixels))), (weight, bias))

    def arrange(self, x: int, places: ndarray) -> int:
        """The numbers at these `places` of x, each at most once; 0 for -1."""
        return self.add(Layer("arrange", (x,), places.size, places=(_flat(places),)))

    def output(self, name: str, x: int) -> None:
        self.add(Layer("output", (x,), self.width(x), name=name))

    def module(self, module: nn.Module, x: int) -> int:
        """Adds the layers of `module(x)`."""
        require(why_hooked(module))
        kind = type(module)
        if kind is nn.Linear:
            return self.dense(x, *_weight_and_bias(module))
        if kind is nn.Sequential:
            return self.sequence(module, x)  # type: ignore[arg-type]
        if kind is nn.Identity:
            return x
        if type(module) is nn.LayerNorm and module.bias is not None:
            layer = Layer("norm", (x,), self.width(x), ((self.width(x),),) * 2, epsilon=module.eps)
            return self.add(layer, (module.weight, module.bias))
        require(why_changed(module))
        if not hasattr(module, "as_layers"):
            raise NotFusable(f"{kind.__name__} has no kernel in this place")
        return module.as_layers(self, x)  # type: ignore[operator]

    def sequence(self, modules: nn.Sequential, x: int) -> int:
        """An activation becomes part of the dense or norm layer before it."""
        before = None
        for module in modules:
            is_known = type(module) in _ACTIVATIONS and vars(module).get("alpha", 1) == 1
            if is_known and before in (nn.Linear, nn.LayerNorm) and not why_hooked(module):
                self.layers[x] = self.layers[x]._replace(option=_ACTIVATIONS[type(module)])
            else:
                x = self.module(module, x)
            before = type(module)
        return x


def _flat(places: ndarray) -> tuple[int, ...]:
    return tuple(places.ravel().tolist())


def _weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """Through its attributes only if need be, which is slow."""
    own = module._parameters
    return (
        (own["weight"], own["bias"])
        if own.keys() == {"weight", "bias"}
        else (module.weight, module.bias)
    )
