"""Which lines picked, moved or masked a tensor's values? One of them made a wrong value wrong."""

from typing import Any

from torch import Tensor, nn

from recurl.auditing import sites
from recurl.auditing.probes.operations import Labels
from recurl.auditing.sites import Site
from recurl.auditing.trace import Trace

KEPT = 6
_ARRANGING = {
    *("tensor", "as_tensor", "zeros", "zeros_like", "clone", "detach", "stack", "cat", "concat"),
    *("view", "reshape", "flatten", "transpose", "permute", "swapaxes", "roll", "flip", "split"),
    *("__getitem__", "__setitem__", "gather", "index_select", "pad_sequence"),
    *("where", "masked_fill", "mul", "__mul__", "__rmul__"),
}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"}


class Provenance:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._lines: Labels[tuple[Site, ...]] = Labels()

    def of(self, tensors: list[Tensor]) -> tuple[Site, ...]:
        """The latest lines first."""
        return next(iter(self._lines.among(tensors)), ())

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._lines[tensor] = ()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if not self._trace.recording or name in _RECURRENT or isinstance(out, nn.Parameter):
            return
        # The values come from the largest input; a smaller one is a mask or an index.
        lines = self.of(sorted(inputs, key=Tensor.numel, reverse=True)[:1])
        if name in _ARRANGING and (site := sites.here()) not in lines:
            lines = (site, *lines[: KEPT - 1])
        if lines:
            self._lines[out] = lines
