"""Temporary changes to other people's classes and modules, and ways to read them undisturbed."""

import builtins
import contextlib
import functools
import inspect
import itertools
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from recurl.auditing.trace import Trace

Around = Callable[..., Any]
"""Called as `around(original, *args, **kwargs)` in place of `original(*args, **kwargs)`."""


class Patches(contextlib.ExitStack):
    """Undoes every patch on exit. Other threads and forked children see the originals."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._home: tuple[int, int] | None = (os.getpid(), threading.get_ident())
        self._classes: dict[int, type] = {}
        self._names: set[str] = set()
        self._class_hooks: list[Callable[[type], None]] = []

    @property
    def active(self) -> bool:
        return self._home == (os.getpid(), threading.get_ident())

    def move_here(self) -> None:
        """Makes the patches active in a forked child."""
        self._home = os.getpid(), threading.get_ident()

    def suspend(self) -> None:
        """From now on a patched method, even a bound one that someone kept, calls through."""
        self._home = None

    def close(self) -> None:
        self.suspend()
        super().close()

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Wraps a module's function, or a method in the class that defines it."""
        if isinstance(owner, type):
            owner = next((base for base in owner.__mro__ if name in vars(base)), object)
        original = vars(owner).get(name)
        if inspect.isfunction(original):
            self.replace(owner, name, _Wrapped(original, around, self))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, value)

    def on_every_class(self, hook: Callable[[type], None], *names: str) -> None:
        """Calls `hook` on each class that exists, and on later ones that have one of `names`.

        That is the name of the class itself, or of something that its body defines.
        """
        if not self._class_hooks:
            self._classes = all_classes()
            statement = ClassStatement(self._names, self._hook_new_classes)
            self.replace(builtins, "__build_class__", statement)
        self._class_hooks.append(hook)
        self._names.update(names)
        for cls in self._classes.values():
            hook(cls)

    @contextlib.contextmanager
    def measuring(self, what: str) -> Iterator[None]:
        """Hides the probe's own tensor operations, and keeps its failure from the script."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self._trace.missed(f"Could not measure {what}: {type(error).__name__}: {first_line}")

    def _hook_new_classes(self) -> None:
        if self.active:
            new = {key: cls for key, cls in all_classes().items() if key not in self._classes}
            self._classes |= new
            for cls, hook in itertools.product(new.values(), self._class_hooks):
                hook(cls)


class _Wrapped:
    """A function or method that runs inside `around`, and is pickled as the original."""

    def __init__(self, original: Callable[..., Any], around: Around, patches: Patches) -> None:
        functools.update_wrapper(self, original)
        self._original, self._around, self._patches = original, around, patches

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._patches.active:
            return self._around(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)  # __code__ and the like

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a script's env class to a worker by value, methods included.
        return operator.itemgetter(0), ((self._original,),)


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
