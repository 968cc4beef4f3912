"""Modules for a list of entities, given as rows [N, most, 1 + F] that begin with 1 if present.

Their weights are shared by all rows, so nothing depends on the list's order or on its padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recurl.errors import RecurlError
from recurl.networks.layers import ACTIVATIONS, MLP, initialized
from recurl.networks.preprocessing import Tensors
from recurl.ops.entities import point, pool
from recurl.ops.fusion import NotFusable, fusable, require, why_not_fusable
from recurl.ops.network import feed_forward
from recurl.ops.program import RELU, Layer, Program

_WIDTH = 32  # each row pays for it, so these layers are narrower than the others


@fusable("forward", "as_layers")
class SetEncoder(nn.Module):
    """With e = MLP(row): the mean of e, the maximum of e, and log(1 + count) (Zaheer et al. 2017).

    An empty list gives zeros.
    """

    def __init__(self, row_size: int) -> None:
        super().__init__()
        self.mlp = MLP(row_size - 1, (_WIDTH, _WIDTH))
        self.row_size, self.output_size = row_size, 2 * _WIDTH + 1

    def forward(self, rows: Tensor) -> Tensor:
        outputs = feed_forward(SetEncoder._alone, self, rows.flatten(1))
        return outputs["y"] if outputs else pool(rows, self.mlp)

    def as_layers(self, program: Program, rows: int) -> int:
        stack = Program(self.row_size - 1)
        stack.module(self.mlp, 0)
        layer = Layer("pool", (rows,), 2 * stack.layers[-1].width + 1, option=RELU)
        return _add(program, layer, stack, [RELU, RELU])

    def _alone(self, program: Program, x: int) -> None:
        program.output("y", self.as_layers(program, x))


@fusable("forward", "from_list")
class Pointer(nn.Module):
    """An "action" head with a score for each row of the feature `name` (Vinyals et al. 2015):

    score[i] = MLP(activation(A row[i] + B memory))
    """

    no_bias: Tensor

    def __init__(
        self, name: str, row_size: int, memory_size: int, actions: int, activation: str
    ) -> None:
        super().__init__()
        self.name, self.actions = name, actions
        self.of_row = initialized(nn.Linear(row_size - 1, _WIDTH, bias=False), 1.0)
        self.of_memory = initialized(nn.Linear(memory_size, _WIDTH), 1.0)
        self.activation = ACTIVATIONS[activation]()
        self.score = MLP(_WIDTH, (_WIDTH,), 1, 0.01, activation)
        # A program is kept only if its modules hold all its weights.
        self.register_buffer("no_bias", torch.zeros(_WIDTH), persistent=False)

    def forward(self, memory: Tensor, features: Tensors | None = None) -> Tensor:
        """memory [T, B, H], features [T * B, ...] -> [T, B, actions]."""
        if features is None:
            raise RecurlError(
                "With action_selects the action head reads the list too: call "
                'network.read(memory, features)["action"].'
            )
        rows = features[self.name].unflatten(0, memory.shape[:2])
        if outputs := feed_forward(Pointer._alone, self, torch.cat([memory, rows.flatten(2)], 2)):
            return outputs["y"]
        return point(rows, self.of_memory(memory), self.of_row, self._score, self.actions)

    def from_list(self, program: Program, memory: int, rows: int) -> int:
        """As `as_layers`, with a second input."""
        require(why_not_fusable(self.score))
        stack = Program(self.of_row.in_features)  # type: ignore[arg-type]
        stack.sequence(nn.Sequential(self.of_row, self.activation, *self.score), 0)
        if self.of_row.bias is None:
            stack.weights[1] = self.no_bias
        inputs, activation = (rows, program.module(self.of_memory, memory)), stack.layers[1].option
        if (program.width(inputs[1]), 1) != (stack.width(1), stack.layers[-1].width):
            raise NotFusable("a point layer's shapes do not fit")
        layer = Layer("point", inputs, self.actions, option=activation)
        return _add(program, layer, stack, [activation, activation, 0])

    def _score(self, joined: Tensor) -> Tensor:
        return self.score(self.activation(joined))

    def _alone(self, program: Program, x: int) -> None:
        size: int = self.of_memory.in_features  # type: ignore[assignment]
        memory, rows = (
            program.columns(x, 0, size),
            program.columns(x, size, program.width(x) - size),
        )
        program.output("y", self.from_list(program, memory, rows))


def _add(program: Program, layer: Layer, stack: Program, activations: Sequence[int]) -> int:
    """Adds `layer`, which takes each element through `stack`: dense layers of those activations."""
    most, rest = divmod(program.width(layer.inputs[0]), stack.width(0) + 1)
    found = [(one.kind, one.option) for one in stack.layers[1:]]
    if rest or found != [("dense", activation) for activation in activations]:
        raise NotFusable(f"the {layer.kind} kernel has other layers")
    shapes = tuple(shape for one in stack.layers for shape in one.weights)
    return program.add(layer._replace(weights=shapes, elements=most), stack.weights)
