"""What an agent's env was made from, so that every place that makes it again makes the same."""

import functools
import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from recurl import credentials
from recurl.envs.maker import EnvLike, saved_id
from recurl.errors import RecurlError
from recurl.storage import values

logger = logging.getLogger("recurl")


@dataclass(frozen=True)
class Origin:
    id: str | None = None
    function: str | None = None  # its name, if the env came from a function or a class
    lacking: tuple[str, ...] = ()  # arguments that could not be saved, and were not given again

    @classmethod
    def of(cls, env: object) -> Self:
        while isinstance(env, functools.partial):
            env = env.func
        name = getattr(env, "__qualname__", type(env).__qualname__) if callable(env) else None
        return cls(env if isinstance(env, str) else None, name)

    def is_of(self, env: object) -> bool:
        other = self.of(env)
        if self.id and other.id:  # with its module or without
            return self.id == other.id or (
                self.id.rpartition(":")[2] == other.id or other.id.rpartition(":")[2] == self.id
            )
        return self.function is not None and self.function == other.function

    def arguments(self, env: EnvLike, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the `kwargs` that `env` gets: none, unless it is the same id or function."""
        return {k: v for k, v in kwargs.items() if self.is_of(env) and takes(env, k)}

    def supplied(self, kwargs: Mapping[str, Any]) -> Self:
        """No longer lacking these."""
        return replace(self, lacking=tuple(name for name in self.lacking if name not in kwargs))

    def usable_id(self) -> str:
        """The id, if the same env can be made from it, and nothing is imported for that."""
        if self.lacking and self.id:
            raise RecurlError(
                f"The env_kwargs {', '.join(self.lacking)} of {self.id} are not saved, as no "
                "credential or Python object is. Give them again, with --env-kwargs or as "
                "env_kwargs= of load or resume; or pass the env."
            )
        return saved_id(self.id)


def takes(env: Any, name: str) -> bool:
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


def to_tree(origin: Origin, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `kwargs` that are plain values, and a record of `origin` and of the others.

    Of an argument that holds a credential, only the name is kept.
    """
    withheld = credentials.among(kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in withheld}
    plain = {
        k: v for k, v in kwargs.items() if values.is_plain(v) and not isinstance(v, np.generic)
    }
    frozen = {name: values.freeze(value) for name, value in kwargs.items() if name not in plain}
    return plain, {
        "id": origin.id,
        "function": origin.function,
        "values": {name: value for name, value in frozen.items() if value},
        "lacking": [*origin.lacking, *withheld, *(k for k, value in frozen.items() if not value)],
    }


def from_tree(plain: Mapping[str, Any], record: Mapping[str, Any]) -> tuple[Origin, dict[str, Any]]:
    kwargs, lacking = dict(plain), list(map(str, record.get("lacking", ())))
    for name, frozen in record.get("values", {}).items():
        try:
            kwargs[name] = values.thaw(frozen)
        except ImportError as error:
            logger.warning("The env's argument %s cannot be read: %s.", name, error)
            lacking.append(name)
    if not all(isinstance(record.get(key), str | None) for key in ("id", "function")):
        raise TypeError("env is not an id")
    return Origin(record.get("id"), record.get("function"), tuple(lacking)), kwargs


def of_saved(saved: Mapping[str, Any]) -> tuple[Origin, dict[str, Any]]:
    """A saved agent's origin and `env_kwargs`."""
    record = dict(saved.get("env_origin") or {})
    record["id"] = saved["env"] if saved["env"] is not None else record.get("id")
    return from_tree(saved["settings"].get("env_kwargs", {}), record)


def carried_over(
    origin: Origin, kwargs: Mapping[str, Any], env: EnvLike, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The `env_kwargs` of a saved agent that moves to `env`; it warns of those left behind."""
    kept = origin.arguments(env, kwargs)
    if callable(env) and origin.id is None:  # one function for another: as far as they fit
        kept |= {k: v for k, v in kwargs.items() if values.is_plain(v) and takes(env, k)}
    names = [k for k in (*kwargs, *origin.lacking) if k not in kept | dict(given) and takes(env, k)]
    if names:
        logger.warning(
            "The env is made without the env_kwargs %s that the agent was trained with. "
            "If it needs them, pass them as env_kwargs.",
            ", ".join(names),
        )
    return kept | dict(given)
