"""What does the gradient hold that an update uses? Only what is not cleared in time does harm."""

from collections.abc import Iterable

from torch import Tensor

from recurl.auditing.findings import Finding, fault
from recurl.auditing.sites import Site
from recurl.auditing.trace import Trace

_FIX = "Call zero_grad() for these weights between each step and the next backward."


class Accumulation:
    """Both tables are by a gradient's address, since two weights may share one, as in A3C."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._used: dict[int, tuple[float, Site]] = {}
        """The size of a gradient when an update used it, and the line of that update."""
        self._spoilt: dict[int, tuple[Tensor, Finding]] = {}
        self._kept: dict[int, Tensor] = {}
        """Each weight's last gradient, so that no other gets its address."""
        self.cleared_at: Site | None = None
        """The last call of `zero_grad` since a backward pass or an update."""

    def before_backward(self, leaves: list[Tensor], site: Site) -> None:
        cleared_others, self.cleared_at = self.cleared_at, None
        for gradient in (leaf.grad for leaf in leaves if _has_gradient(leaf)):
            assert gradient is not None
            address, size = gradient.data_ptr(), _size(gradient)
            used = self._used.pop(address, None)
            if not size:
                self._spoilt.pop(address, None)
            elif used is not None and used[0] == size:
                message = (
                    f"This backward adds to gradients that the step at {used[1]} has used already, "
                    "and the next step uses them again."
                )
                lines = [("used at", used[1])]
                finding = fault("gradient-not-cleared", site, message, _FIX, lines, cleared_others)
                self._spoilt.setdefault(address, (gradient, finding))

    def spoil(self, leaves: Iterable[Tensor], finding: Finding) -> None:
        """After a backward pass that gave these weights gradient which no update should use."""
        for leaf in filter(_has_gradient, leaves):
            assert leaf.grad is not None
            self._spoilt.setdefault(leaf.grad.data_ptr(), (leaf.grad, finding))

    def after_update(self, weights: list[Tensor], site: Site) -> None:
        self.cleared_at = None
        for weight in filter(_has_gradient, weights):
            gradient = weight.grad
            assert gradient is not None
            address, size = gradient.data_ptr(), _size(gradient)
            if (spoilt := self._spoilt.pop(address, None)) is not None and size:
                self._trace.found(spoilt[1])
            if (last := self._kept.get(id(weight))) is not None:
                self._used.pop(last.data_ptr(), None)
            self._kept[id(weight)], self._used[address] = gradient.detach(), (size, site)
        while len(self._spoilt) > 4096:
            del self._spoilt[next(iter(self._spoilt))]


def _has_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and not weight.grad.is_sparse


def _size(gradient: Tensor) -> float:
    return float(gradient.detach().abs().sum())
