"""Settings that give the actor and the critic inputs and cores of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recurl.settings.common import CORES, Settings
from recurl.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class ActorSettings(Settings):
    actor_inputs: tuple[str, ...] | None = setting(
        None, "keys of a Dict observation that the actor reads; by default all"
    )


@dataclass(frozen=True, kw_only=True)
class RoleSettings(ActorSettings):
    critic_inputs: tuple[str, ...] | None = setting(
        None, "keys of a Dict observation that the critic reads; by default all"
    )
    critic_core: str | Callable[..., Any] | None = setting(
        None, "by default as core; module:Class, or", choices=CORES, importable=True
    )
    centralized_critic: bool = setting(
        False, "in a PettingZoo env, the critic reads env.state() too"
    )

    @property
    def has_roles(self) -> bool:
        """Whether the actor and the critic are set apart, and so need a network each."""
        return (self.actor_inputs, self.critic_inputs, self.critic_core) != (None, None, None)
