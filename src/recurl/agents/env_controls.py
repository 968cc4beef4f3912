"""`call`, `get_attr` and `set_attr` for a user, and the record of them that a checkpoint holds."""

import contextlib
import logging
from collections.abc import Collection
from typing import Any

from recurl import credentials
from recurl.envs.changes import Change
from recurl.envs.vector.base import EnvBatch
from recurl.errors import RecurlError
from recurl.storage import values

logger = logging.getLogger("recurl")

_RECURLS_OWN = ("reset", "step", "close")


class EnvControls:
    """Reaches into envs, wherever they run. A name is looked for through all wrappers."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.lacking: set[str] = set()  # names whose change a checkpoint could not bring back
        self._unsaved: set[str] = set()  # names that were warned of

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute. From another process it is a copy."""
        with self._reached() as batch:
            return tuple(batch.get_attr(name))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute that the envs have, at once.

        A list or a tuple has a value for each env; anything else is for all of them.
        """
        is_for_each = isinstance(values, list | tuple)
        with self._reached() as batch:
            if is_for_each and len(values) != batch.num_envs:
                raise RecurlError(
                    f"A list or tuple holds one value for each of {batch.num_envs} envs, not "
                    f"{len(values)}. To give all of them this one, pass [value] * {batch.num_envs}."
                )
            is_alike = not is_for_each or all(value is values[0] for value in values)
            each = tuple(values) if is_for_each else (values,)
            change = Change(name, each[:1] if is_alike else each)
            batch.apply(change)
            self._record(change)

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Calls a method of each env, and returns the results. A resumed run calls it again."""
        if name in _RECURLS_OWN:
            raise RecurlError(f"Only the agent calls its envs' {name}, as its memory follows them.")
        with self._reached() as batch:
            results = tuple(batch.call(name, *arguments, **keywords))
            if name != "render":
                self._record(Change(name, None, arguments, keywords))
        return results

    def _reached(self) -> contextlib.AbstractContextManager[EnvBatch]:
        raise NotImplementedError

    def _record(self, change: Change) -> None:
        self.changes.append(change)
        self.lacking.discard(change.name)

    def _to_tree(self, changes: list[Change]) -> list[dict[str, Any]]:
        """Of a change that holds a credential or a Python object, only the name is kept."""
        tree: list[dict[str, Any]] = [
            {"name": name, "step": 0, "content": None} for name in sorted(self.lacking)
        ]
        for change in changes:
            content = [change.values, change.arguments, dict(change.keywords)]
            frozen = (
                None if credentials.found_in({change.name: content}) else values.freeze(content)
            )
            tree.append({"name": change.name, "step": change.step, "content": frozen})
            if frozen is None and change.name not in self._unsaved:
                self._unsaved.add(change.name)
                logger.warning(
                    "What the envs' %s was given is not saved, as no credential or Python object "
                    "is. To resume this run, you will have to give it again.",
                    change.name,
                )
        return tree

    def _from_tree(self, tree: list[dict[str, Any]], env_kwargs: Collection[str]) -> list[Change]:
        unsaved = {str(entry["name"]) for entry in tree if entry["content"] is None}
        self.lacking = unsaved - set(env_kwargs)
        return [
            Change._make([str(entry["name"]), *values.thaw(entry["content"]), int(entry["step"])])
            for entry in tree
            if entry["content"] is not None
        ]
