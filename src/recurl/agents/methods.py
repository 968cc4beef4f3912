"""Methods that are objects, so that a kernel can tell what they compute."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class MethodObject(Generic[F]):
    """Decorates `make(agent)`, which returns the callable that stands for the bound method.

    Unlike a property, it can be called through the class and replaced on an instance.
    """

    def __init__(self, make: Callable[[Any], F]) -> None:
        self.make = make

    def __get__(self, agent: Any, owner: type | None = None) -> F:
        if agent is not None:
            return self.make(agent)

        @functools.wraps(self.make)
        def unbound(agent: Any, *args: Any, **kwargs: Any) -> Any:
            return self.make(agent)(*args, **kwargs)

        return unbound  # type: ignore[return-value]
