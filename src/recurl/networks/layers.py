"""Feed-forward stacks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recurl.ops.fusion import NotFusable, fusable
from recurl.ops.network import feed_forward
from recurl.ops.program import Layer, Program

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}


@fusable("forward", "as_layers")
class MLP(nn.Sequential):
    """Linear + activation for each of `sizes`, then a plain Linear if there is an `output_size`.

    With `layer_norm`, a LayerNorm stands before each activation.
    """

    def __init__(
        self,
        input_size: int,
        sizes: Sequence[int],
        output_size: int | None = None,
        output_gain: float = 1.0,
        activation: str = "relu",
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        for size in sizes:
            self.append(initialized(nn.Linear(input_size, size)))
            self.extend([*[nn.LayerNorm(size)] * layer_norm, ACTIVATIONS[activation]()])
            input_size = size
        if output_size is not None:
            self.append(initialized(nn.Linear(input_size, output_size), output_gain))
        self.output_size = output_size or input_size

    def forward(self, input: Tensor) -> Tensor:
        outputs = feed_forward(MLP._alone, self, input) if len(self) else None
        return outputs["y"] if outputs else super().forward(input)

    def as_layers(self, program: Program, x: int) -> int:
        return program.sequence(self, x)

    def _alone(self, program: Program, x: int) -> None:
        program.output("y", program.sequence(self, x))


@fusable("forward")
class Ensemble(nn.ModuleList):
    """Modules of one output size, side by side on the same input."""

    def forward(self, x: Tensor) -> Tensor:
        """[..., D] -> [len(self), ..., size]."""
        outputs = feed_forward(Ensemble._alone, self, x)
        return torch.stack(list(outputs.values()) if outputs else [member(x) for member in self])

    def _alone(self, program: Program, x: int) -> None:
        for index, member in enumerate(self):
            program.output(str(index), program.module(member, x))


@fusable("forward", "as_layers")
class Dueling(nn.Module):
    """Q = V + A - mean(A) (Wang et al. 2016): the head `advantage`, and a new one for V."""

    def __init__(
        self, advantage: nn.Module, input_size: int, sizes: Sequence[int], activation: str = "relu"
    ) -> None:
        super().__init__()
        self.advantage, self.value = advantage, MLP(input_size, sizes, 1, 0.01, activation)

    def forward(self, x: Tensor) -> Tensor:
        advantage = self.advantage(x)
        return advantage + (self.value(x) - advantage.mean(-1, keepdim=True))

    def as_layers(self, program: Program, x: int) -> int:
        inputs = program.module(self.advantage, x), program.module(self.value, x)
        if program.width(inputs[1]) != 1:
            raise NotFusable("the value stream has several outputs")
        return program.add(Layer("dueling", inputs, program.width(inputs[0])))


def initialized(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """`layer` with orthogonal weights and no offset."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
