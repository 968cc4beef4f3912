"""What the built-in cores have in common."""

from torch import Tensor

from recurl.cores.base import Core, State
from recurl.errors import RecurlError
from recurl.ops import network
from recurl.ops.backend import Operator, is_traced
from recurl.ops.fusion import fusable, why_changed
from recurl.ops.program import Program

_ROUND_THE_EQUATIONS = "initial_state", "unroll", "forward", "as_layers"


@fusable(*_ROUND_THE_EQUATIONS)
class BuiltIn(Core):
    """A core of known sizes. Beside `step`, it has its equations over a sequence, and as layers.

    A subclass declares with `fusable` the methods that hold its equations. Whoever overrides one of
    those gets the loop over `step`.
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int) -> None:
        super().__init__()
        if min(input_size, hidden_size, num_layers) < 1:
            raise RecurlError("input_size, hidden_size and num_layers must each be at least 1.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers

    def unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        if is_traced() or why_changed(self, but=_ROUND_THE_EQUATIONS):
            return super().unroll(x, state, first)
        first, initial = self.prepare(x, state, first)
        if compiled := self._compiled(x, *state.values(), *initial.values()):
            outputs, state = compiled(x, state, initial, first)
            return outputs["memory"], state
        return self._over_time(x, state, initial, first)

    def as_layers(self, program: Program, x: int) -> int:
        return self._layers(program, x)

    @property
    def backend(self) -> str:
        if type(self).unroll is not BuiltIn.unroll:
            return super().backend
        if reason := why_changed(self, but=_ROUND_THE_EQUATIONS):
            return f"step loop, as {reason}"
        like = next(self.parameters()).new_empty(0, self.input_size)
        if self._compiled(like):
            return "compiled kernels"
        names = sorted(
            {operator.name for operator in self._operators() if operator.kernel_for(like)}
        )
        return "PyTorch operators" + f", with a kernel for {' and '.join(names)}" * bool(names)

    def _compiled(self, *tensors: Tensor) -> network.Compiled | None:
        return network.compile(BuiltIn._alone, [self], *tensors, even_if_watched=True)

    def _alone(self, program: Program, x: int) -> None:
        program.output("memory", self._layers(program, x))

    def _layers(self, program: Program, x: int) -> int:
        raise NotImplementedError

    def _operators(self) -> list[Operator]:
        """Those that `_over_time` calls."""
        raise NotImplementedError

    def _over_time(
        self, x: Tensor, state: State, initial: State, first: Tensor
    ) -> tuple[Tensor, State]:
        """`unroll` in PyTorch's operators, on checked arguments."""
        raise NotImplementedError
