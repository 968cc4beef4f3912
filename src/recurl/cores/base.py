"""What a memory core is."""

import torch
from torch import Tensor, nn

from recurl.errors import RecurlError
from recurl.ops.fusion import fusable, why_changed
from recurl.ops.program import Program
from recurl.ops.state import State as State
from recurl.ops.state import reset


class Core(nn.Module):
    """A memory. Subclass it with `initial_state` and `step`; keep no state on the module."""

    def initial_state(self, batch: int) -> State:
        """The state at an episode's start. Its tensors are [batch, ...], and may be learned."""
        raise NotImplementedError(f"{type(self).__name__} must define initial_state(batch).")

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """x [B, D] -> output [B, H] and the next state. Leaves `state` as it is."""
        raise NotImplementedError(f"{type(self).__name__} must define step(x, state).")

    def unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        """x [T, B, D] -> outputs [T, B, H] and the last state.

        Where `first[t]` ([T, B]) is set, the initial state replaces the state before step t is
        read. This loop is the specification: an override must equal it, gradients included.
        """
        first, initial = self.prepare(x, state, first)
        outputs = []
        for x_t, first_t in zip(x, first, strict=True):
            output, state = self.step(x_t, reset(state, initial, first_t))
            outputs.append(output)
        return torch.stack(outputs), state

    def forward(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        return self.unroll(x, state, first)

    def prepare(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        """Checks the arguments of `unroll`; returns `first` as booleans, and the initial state."""
        size = getattr(self, "input_size", None)
        if x.ndim != 3 or 0 in x.shape[:2] or size not in (None, x.shape[2]):
            raise RecurlError(
                f"x must be [T, B, {size or 'D'}], time first and not empty; got {list(x.shape)}."
            )
        first = torch.as_tensor(first, dtype=torch.bool, device=x.device)
        if first.shape != x.shape[:2]:
            raise RecurlError(
                f"first must be [T, B] = {list(x.shape[:2])}, like x; got {list(first.shape)}."
            )
        initial = self.initial_state(x.shape[1])
        if shapes(state) != shapes(initial):
            raise RecurlError(
                f"The state must be shaped like initial_state({x.shape[1]}), {shapes(initial)}; "
                f"got {shapes(state)}."
            )
        return first, to_device(initial, x.device)

    @property
    def backend(self) -> str:
        """How `unroll` runs, in words."""
        return "step loop" if type(self).unroll is Core.unroll else "its own unroll"


@fusable("initial_state", "step", "unroll", "forward", "as_layers")
class Memoryless(Core):
    """No memory: the output is the input, and the state is empty."""

    def initial_state(self, batch: int) -> State:
        return {}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return x, state

    def unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        if why_changed(self, but=["unroll"]):
            return super().unroll(x, state, first)
        self.prepare(x, state, first)
        return x, state

    def as_layers(self, program: Program, x: int) -> int:
        return x

    @property
    def backend(self) -> str:
        return "nothing to unroll"


def checked_initial_state(core: Core, batch: int, device: torch.device) -> State:
    """`core.initial_state(batch)`; an error unless it is a flat dict with the batch first."""
    for rows in (batch + 1, batch):
        state = core.initial_state(rows)
        if any(shape[:1] != [rows] for shape in shapes(state).values()):
            raise RecurlError(f"initial_state({rows}) must put the batch first: {shapes(state)}.")
    return to_device(state, device)


def to_device(state: State, device: torch.device) -> State:
    return {name: value.to(device) for name, value in state.items()}


def shapes(state: object) -> dict[str, list[int]]:
    """The shape of each part of a state; an error if it is not a flat dict of tensors."""
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise RecurlError(
            "A core's state must be a flat dict of batch-first tensors, such as "
            f"{{'h': torch.zeros(batch, 8)}}; got {type(state).__name__} {state!r:.80}."
        )
    return {name: list(value.shape) for name, value in state.items()}
