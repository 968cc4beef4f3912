"""Where a tensor's values come from: which lines arranged them, and which earlier steps."""

from collections import Counter
from typing import Any, Literal, NamedTuple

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
Kind = Literal["state", "cache"]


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


class Computed(NamedTuple):
    tick: int
    """The earliest env step at which weights computed a part of it."""
    weights: frozenset[int]


class UnknownMemory:
    """Weights that meet what weights computed before the last env step are remembering.

    They carry a *state* if they meet their own results, and read a *cache* if they meet others'.
    """

    def __init__(self, trace: Trace, known: dict[Any, Any]) -> None:
        self._trace, self._known = trace, known
        self._computed: Labels[Computed] = Labels()
        self._last: dict[Kind, tuple[int, int]] = {}
        self._steps: Counter[Kind] = Counter()
        self.site = sites.NOWHERE

    @property
    def kind(self) -> Kind | None:
        often = max(4, self._trace.ticks / 64)
        kinds: tuple[Kind, ...] = () if self._known else ("state", "cache")
        return next((kind for kind in kinds if self._steps[kind] >= often), None)

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if self._known or not out.is_floating_point() or isinstance(out, nn.Parameter):
            return
        parts, now = self._computed.among(inputs), self._trace.ticks
        tick = min((part.tick for part in parts), default=now)
        before = frozenset().union(*(part.weights for part in parts))
        weights = {id(tensor) for tensor in inputs if isinstance(tensor, nn.Parameter)}
        if weights and len(inputs) > 1:
            if tick < now:
                old = (part.weights for part in parts if part.tick < now)
                self._remembered("state" if any(weights & used for used in old) else "cache")
            self._computed[out] = Computed(now, before | weights)
        elif parts:
            self._computed[out] = Computed(tick, before)

    def _remembered(self, kind: Kind) -> None:
        """Counts an env step unless a backward pass followed: a learner may read old outputs."""
        trace, last = self._trace, self._last.get(kind)
        if last is not None and last[0] < trace.ticks:
            self._steps[kind] += last[1] == trace.backwards
        self._last[kind], self.site = (trace.ticks, trace.backwards), sites.here()
