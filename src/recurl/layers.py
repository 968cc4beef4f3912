"""Feed-forward stacks, and their graph-free form for acting."""

import math
from collections.abc import Callable, Sequence

import torch
from numpy import ndarray
from torch import nn

from recurl import kernels
from recurl.operators.dense import Dense, dense_stack

Frozen = Callable[[ndarray], ndarray]


class MLP(nn.Sequential):
    """Linear + ReLU for each of `sizes`, then a plain Linear if there is an `output_size`."""

    def __init__(
        self,
        input_size: int,
        sizes: Sequence[int],
        output_size: int | None = None,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        for size in sizes:
            self.extend([initialized(nn.Linear(input_size, size)), nn.ReLU()])
            input_size = size
        if output_size is not None:
            self.append(initialized(nn.Linear(input_size, output_size), output_gain))
        self.output_size = output_size or input_size


class Dueling(nn.Module):
    """Q = V + A - mean(A) (Wang et al. 2016): the head `advantage`, and a new one for V."""

    def __init__(self, advantage: nn.Module, input_size: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.advantage, self.value = advantage, MLP(input_size, sizes, 1, 0.01)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        advantage = apply(self.advantage, x)
        return advantage + (apply(self.value, x) - advantage.mean(-1, keepdim=True))

    def frozen(self, device: torch.device) -> Frozen:
        advantages, value = freeze(self.advantage, device), freeze(self.value, device)

        def run(x: ndarray) -> ndarray:
            advantage = advantages(x)
            return advantage + (value(x) - advantage.mean(-1, keepdims=True))

        return run


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """`layer` with orthogonal weights and no offset."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def apply(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """`module(x)`; for an `MLP`, in one compiled operator."""
    layers = None if _has_global_hooks() else _dense_layers(module)
    return dense_stack(x, layers) if layers else module(x)


def freeze(module: nn.Module, device: torch.device) -> Frozen:
    """`module` as a function of arrays [B, ...], valid until its weights change.

    An `MLP` is compiled; a module may bring its own `frozen(device)`; any other runs in PyTorch.
    """
    layers = _dense_layers(module)
    if layers is not None and device.type == "cpu" and kernels.accepts(*module.parameters()):
        return _compile(layers)
    if callable(own := getattr(module, "frozen", None)):
        return own(device)

    @torch.no_grad()
    def run(x: ndarray) -> ndarray:
        return module(torch.as_tensor(x, device=device)).numpy(force=True)

    return run


def _compile(layers: list[Dense]) -> Frozen:
    stages = [
        kernels.matmul.Packed(weight.numpy(force=True).T, bias.numpy(force=True), relu)
        for weight, bias, relu in layers
    ]

    def run(x: ndarray) -> ndarray:
        for stage in stages:
            x = stage(x)
        return x

    return stages[0] if len(stages) == 1 else run


def _dense_layers(module: nn.Module) -> list[Dense] | None:
    """The layers of an `MLP`; None for another module, or if layers or hooks were added."""
    if type(module) is not MLP or _has_hooks(module):
        return None
    layers: list[Dense] = []
    for layer in module:
        if _has_hooks(layer):
            return None
        if type(layer) is nn.Linear and (bias := layer.bias) is not None:
            layers.append(Dense(layer.weight, bias))
        elif type(layer) is nn.ReLU and layers:
            layers[-1] = Dense(*layers[-1][:2], relu=True)
        else:
            return None
    return layers


def _has_global_hooks() -> bool:
    torchs = nn.modules.module
    forward = torchs._global_forward_hooks or torchs._global_forward_pre_hooks
    return bool(forward or torchs._global_backward_hooks or torchs._global_backward_pre_hooks)


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
