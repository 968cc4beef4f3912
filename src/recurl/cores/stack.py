"""What minGRU, LRU, the transformer and the delta rule share: residual blocks round a memory."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from recurl.cores.base import State
from recurl.cores.built_in import BuiltIn
from recurl.ops.backend import Operator
from recurl.ops.fusion import fusable
from recurl.ops.program import Program


class Memory(nn.Module):
    """The part of a block that looks back in time: [..., H] -> [..., size], in three forms."""

    operator: ClassVar[Operator]  # which `unroll` calls
    reads_normalized = True
    needs_mlp = False
    initial: Tensor

    def __init__(self, size: int, initial: Tensor, learn_initial_state: bool) -> None:
        super().__init__()
        self.size = size
        if learn_initial_state:
            self.initial = nn.Parameter(initial)
        else:
            self.register_buffer("initial", initial, persistent=False)

    def initial_state(self, batch: int) -> State:
        raise NotImplementedError

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        raise NotImplementedError

    def unroll(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        raise NotImplementedError

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        """The names of its states end in `suffix`."""
        raise NotImplementedError

    def _initial_rows(self, batch: int) -> Tensor:
        """As `repeat` would give them, in a third of its time."""
        return self.initial.expand(batch, *self.initial.shape).clone()


class Block(nn.Module):
    """Adds to x what the memory recalls, and then, if the memory asks for one, an MLP's output:

        u = norm(x);  x += sigmoid(G u) * R norm(memory(u))
        v = norm(x);  x += sigmoid(G' v) * mlp(v)

    What is recalled is normalised, since a slow unit holds only a faint trace of any one step.
    """

    def __init__(self, memory: Memory, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size) if memory.reads_normalized else nn.Identity()
        self.memory, self.gate = memory, _gate(size)
        self.read = nn.Sequential(nn.LayerNorm(memory.size), linear(memory.size, size))
        if memory.needs_mlp:
            self.mlp_norm, self.mlp_gate = nn.LayerNorm(size), _gate(size)
            self.mlp = nn.Sequential(linear(size, size), nn.ReLU(), linear(size, size))

    def through(
        self, x: Tensor, remember: Callable[..., tuple[Tensor, State]], *state: Any
    ) -> tuple[Tensor, State]:
        """`remember` is the memory's `step` or its `unroll`."""
        u = self.norm(x)
        recalled, after = remember(u, *state)
        x = x + self.gate(u) * self.read(recalled)
        if self.memory.needs_mlp:
            v = self.mlp_norm(x)
            x = x + self.mlp_gate(v) * self.mlp(v)
        return x, after

    def as_layers(self, program: Program, x: int, suffix: str) -> int:
        u = program.module(self.norm, x)
        read = program.module(self.read, self.memory.as_layers(program, u, suffix))
        x = program.elementwise("gated", x, program.module(self.gate, u), read)
        if self.memory.needs_mlp:
            v = program.module(self.mlp_norm, x)
            terms = program.module(self.mlp_gate, v), program.module(self.mlp, v)
            x = program.elementwise("gated", x, *terms)
        return x


@fusable("step")
class Stack(BuiltIn):
    """`num_layers` blocks and a normalisation. State keys end in their layer: "h_0", "h_1"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        memory: Callable[[], Memory],
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers)
        self.embed = nn.Identity() if input_size == hidden_size else linear(input_size, hidden_size)
        self.blocks: Any = nn.ModuleList(Block(memory(), hidden_size) for _ in range(num_layers))
        self.norm = nn.LayerNorm(hidden_size)

    def initial_state(self, batch: int) -> State:
        return _join([block.memory.initial_state(batch) for block in self.blocks])

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        x, layers = self.embed(x), []
        for index, block in enumerate(self.blocks):
            x, after = block.through(x, block.memory.step, _layer(state, index))
            layers.append(after)
        return self.norm(x), _join(layers)

    def _operators(self) -> list[Operator]:
        return [block.memory.operator for block in self.blocks]

    def _over_time(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        x, layers = self.embed(x), []
        for index, block in enumerate(self.blocks):
            states = _layer(state, index), _layer(initial, index)
            x, after = block.through(x, block.memory.unroll, *states, first)
            layers.append(after)
        return self.norm(x), _join(layers)

    def _layers(self, program: Program, x: int) -> int:
        x = program.module(self.embed, x)
        for index, block in enumerate(self.blocks):
            x = block.as_layers(program, x, f"_{index}")
        return program.module(self.norm, x)


def linear(input_size: int, output_size: int) -> nn.Linear:
    """A layer whose outputs start out about as large as its inputs."""
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, max(1, output_size / input_size) ** 0.5)
    nn.init.zeros_(layer.bias)
    return layer


def _gate(size: int) -> nn.Module:
    return nn.Sequential(linear(size, size), nn.Sigmoid())


def _layer(state: State, index: int) -> State:
    suffix = f"_{index}"
    return {name.removesuffix(suffix): v for name, v in state.items() if name.endswith(suffix)}


def _join(layers: list[State]) -> State:
    return {f"{name}_{i}": v for i, layer in enumerate(layers) for name, v in layer.items()}
