"""Terms of a loss that a kernel can compute in one go with their gradient."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from numpy import ndarray
from torch import Tensor

from recurl.agents.metrics import Metrics, Tracker
from recurl.errors import RecurlError
from recurl.ops.fusion import NotFusable
from recurl.ops.means import Gradient


class Computed(NamedTuple):
    """What a kernel found. A gradient is that of its terms' sum, averaged over the valid steps."""

    values: Tensor | ndarray  # the terms and then the extras, [N, T, B]
    means: Metrics  # of the terms
    metrics: Metrics
    gradients: dict[frozenset[str], Gradient]
    release: Callable[[], None] | None = None  # lets the kernel use their memory again


class FusedLoss:
    """It waits to be used. `optimize` runs its `kernel`; reading a term runs its `definition`.

    So the terms can be changed, reduced or differentiated like any others, at PyTorch's speed.
    """

    terms: tuple[str, ...]
    extras: tuple[str, ...] = ()

    def __init__(self, valid: Tensor, tracker: Tracker | None) -> None:
        self.valid, self.tracker = valid, tracker or Tracker()
        self.obstacle = "a term of it was read"  # why the kernel was not used, if it was not
        self._has_graph = torch.is_grad_enabled()
        self._defined: dict[str, Tensor] | None = None
        self._computed: Computed | None = None
        self._may_fuse, self._is_spent = self._has_graph, False

    def definition(self) -> dict[str, Tensor]:
        """The terms and the extras in PyTorch. It logs the metrics."""
        raise NotImplementedError

    def kernel(self) -> Computed:
        """The same from a kernel; or `NotFusable`."""
        raise NotImplementedError

    def term(self, name: str) -> Tensor:
        if not self._is_spent:
            return self._define()[name]
        value = self.extra(name).detach().requires_grad_()  # the weights have moved since
        value.register_hook(_refuse_gradient)
        return value

    def extra(self, name: str) -> Tensor:
        if computed := self._compute():
            return torch.as_tensor(computed.values[(self.terms + self.extras).index(name)])
        return self._define()[name]

    def take(
        self, names: frozenset[str], valid: Tensor, weight: float
    ) -> tuple[Gradient, Metrics] | None:
        """The gradient of these terms, and their means; None if autograd must find it."""
        if valid is not self.valid or weight != 1:
            self.obstacle = "it is averaged over other steps than the batch's"
            return None
        if not (computed := self._compute()):
            return None
        parts = [part for part in computed.gradients if part <= names]
        if names != frozenset().union(*parts):
            self.obstacle = "only some of its terms are used"
            return None
        self._is_spent = True
        pairs = [pair for part in parts for pair in computed.gradients.pop(part).pairs]
        if computed.release and not computed.gradients:
            computed.release()
        return Gradient(pairs), {name: computed.means[name] for name in names}

    def _define(self) -> dict[str, Tensor]:
        if self._defined is None:
            self.tracker = Tracker() if self._computed else self.tracker  # log the metrics once
            self._may_fuse, self._computed = False, None
            with torch.set_grad_enabled(self._has_graph):
                self._defined = self.definition()
        return self._defined

    def _compute(self) -> Computed | None:
        if self._may_fuse:
            self._may_fuse = False
            try:
                with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
                    self._computed = self.kernel()
            except NotFusable as reason:
                self.obstacle = str(reason)
            else:
                self.tracker.add_means(self._computed.metrics, self.valid)
        return self._computed


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RecurlError(
        "This term was read after optimize had used its loss, so it has no graph. Read it before "
        "the first call of optimize, or compute the losses again."
    )
