"""Which env an agent has, so that every place that makes it again makes the same one."""

import functools
import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from recurl import credentials
from recurl.envs.factory import EnvLike, resolved
from recurl.envs.registry import are_same, trusted
from recurl.errors import RecurlError
from recurl.storage import values

logger = logging.getLogger("recurl")


@dataclass(frozen=True, eq=False)
class EnvDescription:
    """An id or the name of a function, with its arguments; neither for an env given ready-made."""

    id: str | None = None
    function: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    lacking: tuple[str, ...] = ()  # arguments that could not be saved, and were not given again
    # Once an env has been made from it:
    name: str | None = None  # the id, or else the class
    fingerprint: str | None = None  # the same in any process, if it is the same env

    @classmethod
    def of(cls, env: object, kwargs: Mapping[str, Any] | None = None) -> Self:
        env = resolved(env)
        while isinstance(env, functools.partial):
            env = env.func
        name = getattr(env, "__qualname__", type(env).__qualname__) if callable(env) else None
        return cls(env if isinstance(env, str) else None, name, dict(kwargs or {}))

    def is_of(self, env: object) -> bool:
        other = self.of(env)
        if self.id and other.id:
            return are_same(self.id, other.id)
        return self.function is not None and self.function == other.function

    def with_kwargs(self, given: Mapping[str, Any]) -> Self:
        """With these arguments replaced, or given again."""
        lacking = tuple(name for name in self.lacking if name not in given)
        return replace(self, kwargs={**self.kwargs, **given}, lacking=lacking)

    def usable_id(self) -> str:
        """The id, if the same env can be made from it, and nothing is imported for that."""
        if self.id is None:
            raise RecurlError("The agent was not trained on an env id; pass the env (--env, env=).")
        self._require_arguments(self.id)
        return trusted(self.id)

    def kwargs_for(self, env: EnvLike, given: Mapping[str, Any]) -> dict[str, Any]:
        """The `given` arguments; if `env` is this id or function, over its own."""
        if not self.is_of(env := resolved(env)):
            return dict(given)
        self.with_kwargs(given)._require_arguments(env)
        return {k: v for k, v in self.kwargs.items() if _takes(env, k)} | dict(given)

    def carried_over(self, env: EnvLike, given: Mapping[str, Any]) -> dict[str, Any]:
        """The `env_kwargs` of a saved agent that moves to `env`; it warns of those left behind."""
        kept = self.kwargs_for(env := resolved(env), given)
        names = [name for name in (*self.kwargs, *self.lacking) if _takes(env, name)]
        if callable(env) and self.id is None:  # one function for another: as far as they fit
            plain = {k: v for k, v in self.kwargs.items() if k in names and values.is_plain(v)}
            kept = plain | kept
        if left := [name for name in names if name not in kept]:
            logger.warning(
                "The env is made without the env_kwargs %s that the agent was trained with. "
                "If it needs them, pass them as env_kwargs.",
                ", ".join(left),
            )
        return kept

    def to_tree(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments that are plain values, and a record of all else.

        Of an argument that holds a credential, only the name is kept.
        """
        withheld = credentials.among(self.kwargs)
        kwargs = {name: value for name, value in self.kwargs.items() if name not in withheld}
        plain = {
            k: v for k, v in kwargs.items() if values.is_plain(v) and not isinstance(v, np.generic)
        }
        frozen = {name: values.freeze(value) for name, value in kwargs.items() if name not in plain}
        return plain, {
            "id": self.id,
            "function": self.function,
            "values": {name: value for name, value in frozen.items() if value},
            "lacking": [*self.lacking, *withheld, *(k for k, value in frozen.items() if not value)],
        }

    @classmethod
    def from_tree(cls, plain: Mapping[str, Any], record: Mapping[str, Any]) -> Self:
        kwargs, lacking = dict(plain), list(map(str, record.get("lacking", ())))
        for name, frozen in record.get("values", {}).items():
            try:
                kwargs[name] = values.thaw(frozen)
            except ImportError as error:
                logger.warning("The env's argument %s cannot be read: %s.", name, error)
                lacking.append(name)
        if not all(isinstance(record.get(key), str | None) for key in ("id", "function")):
            raise TypeError("env is not an id")
        return cls(record.get("id"), record.get("function"), kwargs, tuple(lacking))

    @classmethod
    def of_saved(cls, saved: Mapping[str, Any]) -> Self:
        """That of a saved agent."""
        record = dict(saved.get("env_origin") or {})
        record["id"] = saved["env"] if saved["env"] is not None else record.get("id")
        return cls.from_tree(saved["settings"].get("env_kwargs", {}), record)

    def _require_arguments(self, env: object) -> None:
        if names := [name for name in self.lacking if _takes(env, name)]:
            raise RecurlError(
                f"The env_kwargs {', '.join(names)} of {self.id or self.function} are not saved, "
                "as no credential or Python object is. Give them again, with --env-kwargs or as "
                "env_kwargs= of load or resume; or pass another function, which supplies them."
            )


def _takes(env: Any, name: str) -> bool:
    """Whether `env` can be given the argument `name`, and has not been given it already."""
    if not callable(env):
        return isinstance(env, str)
    try:
        inspect.signature(env).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # it has no signature to read
        pass
    return name not in getattr(env, "keywords", ())
