"""Where a tensor's values come from: which lines arranged them, and which earlier steps."""

from collections import Counter
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from recurl.auditing import sites
from recurl.auditing.probes.operations import Labels
from recurl.auditing.trace import Move, Trace

KEPT = 12
MASKING = {"where", "masked_fill", "mul", "rmul"}
_ARRANGING = {
    *("tensor", "as_tensor", "zeros", "zeros_like", "clone", "detach", "stack", "cat", "concat"),
    *("view", "reshape", "flatten", "transpose", "permute", "swapaxes", "roll", "flip", "split"),
    *("__getitem__", "__setitem__", "gather", "index_select", "pad_sequence", "T"),
    *("where", "masked_fill", "mul", "__mul__", "__rmul__"),
}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"}
Kind = Literal["state", "cache"]


class Provenance:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._moves: Labels[tuple[Move, ...]] = Labels()

    def of(self, tensors: list[Tensor]) -> tuple[Move, ...]:
        """The latest first."""
        return next(filter(None, self._moves.among(tensors)), ())

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._moves[tensor] = ()

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if not self._trace.recording or name in _RECURRENT or isinstance(out, nn.Parameter):
            return
        # The values come from the largest input; a smaller one is a mask or an index.
        by_size = sorted(inputs, key=Tensor.numel, reverse=True) if len(inputs) > 1 else inputs
        moves = self.of([x for x in by_size[:2] if x.numel() == by_size[0].numel()])
        if name in _ARRANGING:
            picks = name == "__getitem__" and _is_index_array(args[1])
            move = Move("gather" if picks else name.strip("_"), sites.here(), self._trace.ticks)
            if move.operation in MASKING:
                move = move._replace(mask_from=tuple(m.site for m in self.of(by_size[1:][::-1])))
            if all(move[:2] != earlier[:2] for earlier in moves):
                moves = (move, *moves[: KEPT - 1])
        if moves:
            self._moves[out] = moves


def _is_index_array(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)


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
        self.module = ""
        """The class of the user's that is the first, in an env step, to read the old state."""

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
            if last[1] == trace.backwards and (kind == "state" or not self._steps["state"]):
                self.site, self.module = sites.here(), sites.running_module()
        self._last[kind] = trace.ticks, trace.backwards
