"""Settings of the actor and the critic: what each reads, and where the actor starts from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from recurl.settings.common import CORES, Settings
from recurl.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class ActorSettings(Settings):
    actor_inputs: tuple[str, ...] | None = setting(
        None, "keys of a Dict observation that the actor reads; by default all", fixed="weights"
    )
    warm_start: str | None = setting(
        None,
        "an agent, or its folder, whose policy and normalisers to start from",
        refers=True,
        fixed="weights",
    )


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings(ActorSettings):
    critic_warmup: int | None = setting(
        None, "initial steps with a frozen actor; none: automatic if warm-started, else 0", least=0
    )
    max_kl: float | None = setting(
        None, "the actor's update is scaled back to at most this KL; 0.02 if warm-started", above=0
    )

    @property
    def warmup_steps(self) -> int:
        if self.critic_warmup is not None or not self.warm_start:
            return self.critic_warmup or 0
        return self._usual_warmup()

    def _usual_warmup(self) -> int:
        return 20 * self.num_envs * self.rollout_length


@dataclass(frozen=True, kw_only=True)
class RoleSettings(FineTuningSettings):
    critic_inputs: tuple[str, ...] | None = setting(
        None, "keys of a Dict observation that the critic reads; by default all", fixed="weights"
    )
    critic_core: str | Callable[..., Any] | None = setting(
        None,
        "by default as core; module:Class, or",
        choices=CORES,
        importable=True,
        fixed="weights",
    )
    centralized_critic: bool = setting(
        False, "in a PettingZoo env, the critic reads env.state() too", fixed="weights"
    )

    @property
    def has_roles(self) -> bool:
        """Whether the actor and the critic are set apart, and so need a network each."""
        return (self.actor_inputs, self.critic_inputs, self.critic_core) != (None, None, None)
