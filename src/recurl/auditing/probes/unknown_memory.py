"""Notices an actor that remembers through code which the audit does not know to be a cell."""

from collections import Counter
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from recurl.auditing import sites
from recurl.auditing.probes.operations import Labels
from recurl.auditing.trace import Trace

Kind = Literal["state", "cache"]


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
