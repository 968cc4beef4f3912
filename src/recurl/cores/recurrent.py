"""The classic cores. Equations and weights are those of `torch.nn.GRU`, `LSTM` and `RNN`."""

import copy
import math
from typing import ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from recurl.cores.base import State
from recurl.cores.built_in import BuiltIn
from recurl.errors import RecurlError
from recurl.ops import program
from recurl.ops.backend import Operator
from recurl.ops.fusion import fusable
from recurl.ops.noise import Initializing
from recurl.ops.program import Carried, Layer, Program
from recurl.ops.rnn import rnn_scan

# By the `mode` of PyTorch's module: the kernel's cell, and its gates.
_CELLS = {
    "LSTM": (program.LSTM, 4),
    "GRU": (program.GRU, 3),
    "RNN_TANH": (program.RNN_TANH, 1),
    "RNN_RELU": (program.RNN_RELU, 1),
}


@fusable("step")
class Recurrent(BuiltIn):
    """A stack of one cell. Each part of the state is [B, num_layers, hidden_size]."""

    torch_class: ClassVar[type[nn.GRU | nn.LSTM | nn.RNN]]
    parts: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        learn_initial_state: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers)
        initial = torch.zeros(len(self.parts), 1, num_layers, hidden_size)
        self.initial = nn.Parameter(initial) if learn_initial_state else None
        self.rnn: nn.RNNBase = self.torch_class(input_size, hidden_size, num_layers)
        with torch.no_grad():
            for weights in self.rnn.all_weights:
                self._initialize(*weights)

    @classmethod
    def from_torch(cls, module: nn.RNNBase) -> Self:
        """A core with a copy of `module`'s weights. It is time-major, whatever `module` is."""
        name = f"nn.{cls.torch_class.__name__}"
        if not isinstance(module, cls.torch_class):
            raise RecurlError(f"from_torch needs an {name}, not {type(module).__name__}.")
        if module.bidirectional or module.proj_size or (module.dropout and module.num_layers > 1):
            raise RecurlError(
                f"from_torch needs an {name} without bidirectional, proj_size and dropout. "
                "For those, subclass recurl.cores.Core."
            )
        with Initializing(0):
            core = cls(module.input_size, module.hidden_size, module.num_layers)
        core.rnn = copy.deepcopy(module).train()
        core.rnn.batch_first = False
        return core

    def initial_state(self, batch: int) -> State:
        if self.initial is not None:
            return {name: self.initial[i].repeat(batch, 1, 1) for i, name in enumerate(self.parts)}
        shape = (batch, self.num_layers, self.hidden_size)
        return {name: cast(Tensor, self.rnn.weight_hh_l0).new_zeros(shape) for name in self.parts}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        layers = []
        for index, (w_ih, w_hh, *biases) in enumerate(self.rnn.all_weights):
            b_ih, b_hh = biases or (None, None)
            before = [state[name][:, index] for name in self.parts]
            layers.append(self._cell(linear(x, w_ih, b_ih), linear(before[0], w_hh, b_hh), *before))
            x = layers[-1][0]
        after = (torch.stack(part, 1) for part in zip(*layers, strict=True))
        return x, dict(zip(self.parts, after, strict=True))

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # `rnn` has no dropout, and cuDNN refuses backward in eval mode
        return self

    def _operators(self) -> list[Operator]:
        return [rnn_scan]

    def _over_time(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        return rnn_scan(self.rnn, x, state, initial, first)

    def _layers(self, program: Program, x: int) -> int:
        (cell, gates), H = _CELLS[self.rnn.mode], self.hidden_size
        for index, (w_ih, w_hh, *biases) in enumerate(self.rnn.all_weights):
            b_ih, b_hh = biases or (w_hh.new_zeros(gates * H),) * 2
            states = tuple(Carried(name, self.num_layers * H, index * H, H) for name in self.parts)
            from_x = Layer("dense", (x,), gates * H, ((gates * H, program.width(x)), (gates * H,)))
            x = program.add(from_x, (w_ih, b_ih))
            layer = Layer("recurrent", (x,), H, ((gates * H, H), (gates * H,)), states, cell)
            x = program.add(layer, (w_hh, b_hh))
        return x

    def _initialize(self, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> None:
        for block in (*w_ih.split(self.hidden_size), *w_hh.split(self.hidden_size)):
            nn.init.orthogonal_(block)
        b_ih.zero_()
        b_hh.zero_()

    def _cell(self, from_x: Tensor, from_h: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError


@fusable("_cell")
class GRU(Recurrent):
    """PyTorch's GRU, with resets:

        r, z = sigmoid(x_r + h_r, x_z + h_z);  n = tanh(x_n + r h_n);  h' = (1 - z) n + z h

    Its state is "h".
    """

    torch_class = nn.GRU

    def _cell(self, from_x: Tensor, from_h: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        n = torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n)
        return (n + torch.sigmoid(x_z + h_z) * (state[0] - n),)


@fusable("_cell")
class LSTM(Recurrent):
    """PyTorch's LSTM, with resets:

        c' = sigmoid(f) c + sigmoid(i) tanh(g);  h' = sigmoid(o) tanh(c')

    Its state is "h" and "c".
    """

    torch_class = nn.LSTM
    parts = ("h", "c")

    def _initialize(self, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> None:
        """A quarter of the cells start out keeping their contents for 2 to 1,000 steps."""
        super()._initialize(w_ih, w_hh, b_ih, b_hh)
        i, f, _, _ = b_ih.view(4, -1)[:, : self.hidden_size // 4]
        f += torch.linspace(0, math.log(1000), len(f))
        i -= f

    def _cell(self, from_x: Tensor, from_h: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = torch.sigmoid(f) * state[1] + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


@fusable("_cell")
class RNN(Recurrent):
    """PyTorch's RNN, with resets:

        h' = tanh(W x + U h + b)

    `from_torch` also takes the ReLU form.
    """

    torch_class = nn.RNN

    def _cell(self, from_x: Tensor, from_h: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        activation = torch.relu if self.rnn.mode == "RNN_RELU" else torch.tanh
        return (activation(from_x + from_h),)
