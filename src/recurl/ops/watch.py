"""Tells cheaply whether modules are still what they were when they were described."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_HOLDERS = "_modules", "_parameters", "_buffers"


class Watch:
    """Notices a part, hook, method or tensor that is added, replaced or moved in memory."""

    def __init__(self, *modules: nn.Module) -> None:
        parts = [vars(part) for module in modules for part in module.modules()]
        self._sized = [*parts, *(part[name] for part in parts for name in _HOOKS + _HOLDERS)]
        self._holders = [part[name].values() for part in parts for name in _HOLDERS if part[name]]
        self._held = list(itertools.chain(*self._holders))  # so that their ids stay theirs
        self._tensors = [x for x in self._held if isinstance(x, Tensor)]
        self._arrays: list = []
        self._marks = self._mark()

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return set(map(id, tensors)) <= set(map(id, self._tensors))

    def also_values(self, but: Sequence[Tensor]) -> None:
        """From now on notices a change in the values of any tensor on the CPU `but` these."""
        exempt = set(map(id, but))
        self._arrays = [x.detach().numpy() for x in self._tensors if id(x) not in exempt]
        self._marks = self._mark()

    def is_current(self) -> bool:
        return self._mark() == self._marks

    def _mark(self) -> list[object]:
        parts, addresses = itertools.chain(*self._holders), map(Tensor.data_ptr, self._tensors)
        values = [array.tobytes() for array in self._arrays]
        return [*map(len, self._sized), *map(id, parts), *addresses, *values]
