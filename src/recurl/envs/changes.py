"""What has been done to envs from outside, in a form that can be done again to new ones."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from recurl.envs import layers

logger = logging.getLogger("recurl")


class Change(NamedTuple):
    """A `set_attr` of `values`, one for all envs or one for each; without them, a `call`."""

    name: str
    values: tuple[Any, ...] | None
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = {}
    step: int = 0  # of the batch, when it was made

    def values_for(self, count: int) -> tuple[Any, ...]:
        assert self.values is not None
        return self.values * count if len(self.values) == 1 else self.values

    def share(self, envs: slice) -> Self:
        """The part that is about these envs."""
        return self._replace(values=self.values[envs]) if self.values and self.values[1:] else self

    def apply(self, env: Any, index: int) -> None:
        """To the one env that has this `index`."""
        if self.values is not None:
            layers.set_attr(env, self.name, self.values[index % len(self.values)])
        elif callable(method := layers.get_attr(env, self.name)):
            method(*self.arguments, **self.keywords)

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """Around doing it again. A call that only read something may find nothing to read."""
        try:
            yield
        except Exception as error:
            if self.values is not None:
                raise
            logger.warning("Calling the new envs' %s again raised %r.", self.name, error)


def compacted(changes: Iterable[Change]) -> list[Change]:
    """Without each value that was set again, unless a call in between may have read it."""
    kept: list[Change] = []
    latest: dict[str, Change] = {}
    for change in changes:
        if change.values is None:
            kept += [*latest.values(), change]
            latest = {}
        else:
            latest.pop(change.name, None)
            latest[change.name] = change
    return [*kept, *latest.values()]
