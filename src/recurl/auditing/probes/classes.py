"""Finds the classes that a program has, and those that it defines later, without disturbing it."""

import builtins
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any


class ClassStatement:
    """Stands in for `builtins.__build_class__`, and calls `after` once a wanted class exists.

    Decorators inside a class body may count frames to find the class statement, so no Python
    function may stand between the two. `__call__` is therefore a property, which has returned
    before the class is built, and `after` runs when the callable that it gave is released.
    """

    def __init__(self, wanted: set[str], after: Callable[[], None]) -> None:
        self._build, self._wanted, self._after = builtins.__build_class__, wanted, after

    @property
    def __call__(self) -> Callable[..., Any]:
        if self._wanted.isdisjoint(_names_in_class_body(sys._getframe(1))):
            return self._build
        build = _Watched(self._build)
        build.after = self._after
        return build


class _Watched(functools.partial[Any]):
    after: Callable[[], None]

    def __del__(self) -> None:
        self.after()


def _names_in_class_body(frame: FrameType) -> list[str]:
    """The name of the class that `frame` is about to build, and the names that its body binds."""
    bodies = [
        code
        for code in frame.f_code.co_consts
        if isinstance(code, CodeType)
        and not code.co_flags & inspect.CO_NEWLOCALS
        and code.co_firstlineno <= frame.f_lineno
    ]
    return [bodies[-1].co_name, *bodies[-1].co_names] if bodies else []


def all_classes() -> dict[int, type]:
    """By id, since a metaclass may make its classes unhashable."""
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for cls in subclasses:
            if id(cls) not in found:
                found[id(cls)] = cls
                pending.append(cls)
    return found


def defines(cls: type, name: str) -> bool:
    """Like `hasattr`, without waking a metaclass's `__getattr__` or a descriptor."""
    return any(name in vars(base) for base in type.__getattribute__(cls, "__mro__"))


def stored(owner: object, name: str) -> Any:
    """An attribute's value if it is plain data, else None. None of the owner's code runs."""
    value = inspect.getattr_static(owner, name, None)
    if inspect.ismemberdescriptor(value) or type(value).__name__ == "_tuplegetter":
        try:
            return value.__get__(owner)
        except AttributeError:  # an empty slot
            return None
    return None if defines(type(value), "__get__") else value
