"""Whether a kernel may stand in for a module: it must still be the code that the kernel mirrors."""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Class = TypeVar("Class", bound=type)

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_HOLDERS = "_modules", "_parameters", "_buffers"
_MIRRORED = "_mirrored_code"  # a class's attribute: the code of each method that a kernel mirrors


class NotFusable(Exception):
    """Says why something runs in PyTorch, and not in a kernel."""


def fusable(*methods: str) -> Callable[[Class], Class]:
    """Declares that a kernel computes these methods, and its bases', as this class has them."""

    def declare(cls: Class) -> Class:
        names = [*getattr(cls, _MIRRORED, ()), *methods]
        setattr(cls, _MIRRORED, {name: getattr(cls, name).__code__ for name in names})
        return cls

    return declare


def why_changed(thing: object, but: Collection[str] = ()) -> str | None:
    """None if `thing` is of a `fusable` class, and has the very methods that it declared."""
    if (mirrored := getattr(type(thing), _MIRRORED, None)) is None:
        return f"{type(thing).__name__} has no kernel"
    for name, code in mirrored.items():
        if name not in but and getattr(getattr(thing, name), "__code__", None) is not code:
            return f"{type(thing).__name__} has a {name} of its own"
    return None


def why_hooked(module: nn.Module) -> str | None:
    own = vars(module)
    is_hooked = "forward" in own or any(map(own.get, _HOOKS))
    return f"{type(module).__name__} has a hook" if is_hooked else None


def why_not_fusable(*modules: nn.Module) -> str | None:
    """Of these modules themselves, not of their parts."""
    reasons = (why_hooked(module) or why_changed(module) for module in modules)
    return next(filter(None, reasons), None)


def require(reason: str | None) -> None:
    if reason:
        raise NotFusable(reason)


class Watch:
    """Notices cheaply a part, hook, method, option or tensor that is added, replaced or moved."""

    def __init__(self, *modules: nn.Module) -> None:
        parts = [part for module in modules for part in module.modules()]
        self._inner = [part for part in parts if part not in modules]  # it may outlive the others
        owns = [vars(part) for part in parts]
        self._sized = [*owns, *(own["_modules"] for own in owns)]
        self._sized += [own[name] for own in owns for name in _HOOKS + _HOLDERS if own[name]]
        self._holders = [own[name].values() for own in owns for name in _HOLDERS if own[name]]
        self._held = list(itertools.chain(*self._holders))  # so that their ids stay theirs
        self._tensors = [x for x in self._held if isinstance(x, Tensor)]
        self._options = _unzipped(
            (own, name) for own in owns for name, x in own.items() if type(x) in (int, float, str)
        )
        self._methods = _unzipped(
            (kind, name) for kind in set(map(type, parts)) for name in getattr(kind, _MIRRORED, ())
        )
        self._arrays: list[Any] = []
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
        return [
            RemovableHandle.next_id,  # which counts the hooks that were ever registered
            *map(len, self._sized),
            *map(id, itertools.chain(*self._holders)),
            *map(Tensor.data_ptr, self._tensors),
            *map(type, self._inner),
            *map(dict.get, *self._options),
            *map(getattr, *self._methods),
            *map(operator.methodcaller("tobytes"), self._arrays),
        ]


def _unzipped(pairs: Any) -> tuple[Sequence[Any], ...]:
    return tuple(zip(*pairs, strict=True)) or ((), ())
