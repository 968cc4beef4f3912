"""Terms of a loss that a kernel can compute in one go with their gradient."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch
from numpy import ndarray
from torch import Tensor

from recurl.agents.metrics import Metrics, Tracker
from recurl.errors import RecurlError
from recurl.ops.fusion import NotFusable, require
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
        self._is_spent, self._has_graph = False, torch.is_grad_enabled()

    def definition(self) -> dict[str, Tensor]:
        """The terms and the extras in PyTorch. It logs the metrics."""
        raise NotImplementedError

    def kernel(self) -> Computed:
        """The same from a kernel; or `NotFusable`."""
        raise NotImplementedError

    def term(self, name: str) -> Tensor:
        if self._is_spent and self._computed:  # the weights have moved, so these are the values
            value = (
                torch.as_tensor(self._computed.values[self.terms.index(name)])
                .detach()
                .requires_grad_()
            )
            value.register_hook(_refuse_gradient)
            return value
        return self._defined[name]

    def extra(self, name: str) -> Tensor:
        if "_defined" in vars(self) or not self._computed:
            return self._defined[name]
        return torch.as_tensor(self._computed.values[(self.terms + self.extras).index(name)])

    def take(
        self, names: frozenset[str], valid: Tensor, weight: float
    ) -> tuple[Gradient, Metrics] | None:
        """The gradient of these terms, and their means; None if autograd must find it."""
        if valid is not self.valid or weight != 1:
            self.obstacle = "it is averaged over other steps than the batch's"
            return None
        if "_defined" in vars(self) or not (computed := self._computed):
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

    @cached_property
    def _defined(self) -> dict[str, Tensor]:
        with torch.set_grad_enabled(self._has_graph):
            return self.definition()

    @cached_property
    def _computed(self) -> Computed | None:
        try:
            require(None if self._has_graph else "it was made under no_grad")
            with torch.enable_grad():
                computed = self.kernel()
        except NotFusable as reason:
            self.obstacle = str(reason)
            return None
        self.tracker.add_means(computed.metrics, self.valid)
        self.tracker = Tracker()  # so that they are logged once
        return computed


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RecurlError(
        "This term was read after optimize had used its loss, so it has no graph. Read it before "
        "the first call of optimize, or compute the losses again."
    )
