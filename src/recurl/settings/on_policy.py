"""Settings of the algorithms that learn from fresh rollouts."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from recurl.errors import RecurlError
from recurl.settings.common import SCHEDULES, OptimizerSettings, PresetSettings
from recurl.settings.fields import setting
from recurl.settings.roles import FineTuningSettings, RoleSettings

LENGTHS = {"rollout_length", "bptt_length"}  # a user who chooses one turns rollout_growth off


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(FineTuningSettings, OptimizerSettings):
    bptt_length: int | None = setting(
        None, "steps that gradient flows back at most; none: the whole rollout", least=1
    )
    entropy_coef: float = setting(0.01, "weight of the entropy bonus", least=0)
    value_coef: float = setting(0.5, "weight of the critic's squared error", least=0)
    initial_std: float = setting(
        0.6,
        "initial standard deviation of continuous actions, with the bounds scaled to -1 and 1",
        above=0,
        fixed="weights",
    )


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(RoleSettings, PolicyGradientSettings):
    shared_core: bool = setting(
        True, "the critic reads the actor's encoder and core", fixed="weights"
    )
    gae_lambda: float = setting(0.95, "GAE's trade of bias against variance", least=0, most=1)
    monte_carlo_weight: float = setting(
        0.0,
        "share of the advantage at a lambda of 1; 0 if you give gae_lambda",
        least=0,
        most=1,
        when_absent=0.0,
    )
    adaptive_credit: bool = setting(
        False,
        "measure how long actions affect rewards, and credit them with as much; PPO's default "
        "gives way to gae_lambda and monte_carlo_weight",
        when_absent=False,
    )
    myopic_entropy_coef: float = setting(
        0.0,
        "the entropy's weight while only immediate rewards count, if more than entropy_coef; PPO's "
        "default gives way to entropy_coef",
        least=0,
        when_absent=0.0,
    )
    bootstrap_steps: int = setting(
        0,
        "a new critic starts near 0, and learns plain returns; after so many steps its lambda is "
        "half-way to gae_lambda. 0 if you give gae_lambda",
        least=0,
        when_absent=0,
    )
    normalize_advantages: bool = setting(True, "standardise each rollout's advantages")
    advantage_floor: float = setting(
        0.0,
        "advantages are divided by at least this share of a typical return, as less is noise",
        least=0,
        when_absent=0.0,
    )
    scale_value_loss: bool = setting(
        False,
        "divide the value loss as the advantages are; off if you give value_coef",
        when_absent=False,
    )
    exploration_bonus: float = setting(
        0.0,
        "weight of the bonus for novel observations, which ends as rewards are found",
        least=0,
        when_absent=0.0,
    )
    self_play_kl: float = setting(
        0.0,
        "weight of the KL from a trailing copy of the policy; 0.5 for PPO in self-play",
        least=0,
        when_absent=0.0,
    )
    self_play_rate: float = setting(
        0.04, "the share of the way that this copy follows in each update", least=0, most=1
    )
    adam_epsilon: float = setting(1e-5, "epsilon in Adam's denominator", above=0)
    rollout_growth: str = setting(
        "none",
        "when sequences lengthen to span an episode; none if you give their length",
        choices=("none", "sparse", "always"),
        when_absent="none",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_roles:
            object.__setattr__(self, "shared_core", False)

    @property
    def gradient_reach(self) -> int:
        return min(self.bptt_length or self.rollout_length, self.rollout_length)

    @property
    def sequences_per_env(self) -> int:
        return self.rollout_length // self.gradient_reach


@dataclass(frozen=True, kw_only=True)
class PPOSettings(ActorCriticSettings, PresetSettings):
    """The defaults were chosen together, on many tasks. `presets.implied` has the exceptions."""

    core: str | Callable[..., Any] = "mixed"
    prev_action: bool = True
    num_envs: int = 32
    optimizer: str = "muon"
    learning_rate: float = 2e-3
    adam_epsilon: float = 1e-8
    advantage_floor: float = 0.03
    scale_value_loss: bool = True
    exploration_bonus: float = 1.0
    gae_lambda: float = 0.8
    monte_carlo_weight: float = 0.1
    adaptive_credit: bool = True
    myopic_entropy_coef: float = 0.05
    bootstrap_steps: int = 20_000
    rollout_growth: str = "sparse"
    epochs: int = setting(2, "passes over each rollout", least=1)
    minibatches: int = setting(4, "groups of whole sequences in each pass", least=1)
    clip_range: float = setting(0.2, "clips the probability ratio to 1 +/- this", above=0)
    clip_range_schedule: str = setting("constant", "how it decays to 0", choices=SCHEDULES)
    entropy_coef_schedule: str = setting(
        "constant",
        "how it decays: to 0, or if harmonic to a fifth",
        choices=(*SCHEDULES, "harmonic"),
    )
    target_kl: float | None = setting(None, "end an update at 1.5 times this KL", above=0)
    learning_rate_schedule: str = setting(
        "auto",
        "auto slows as the task is solved; adaptive follows the KL; constant if you give the rate",
        choices=(*SCHEDULES, "adaptive", "auto"),
    )
    desired_kl: float = setting(0.01, "the KL that the adaptive schedule aims at", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate_schedule == "adaptive" and self.epochs * self.minibatches == 1:
            raise RecurlError(
                "The adaptive schedule follows the KL between an update's gradient steps, and "
                "there is only one. Raise epochs or minibatches."
            )


def giving_way(chosen: Collection[str], normalizes_rewards: bool) -> dict[str, Any]:
    """PPO's defaults that would make the `chosen` settings mean something else than they say."""
    changes: dict[str, Any] = {}
    if "learning_rate" in chosen:
        changes["learning_rate_schedule"] = "constant"
    if "value_coef" in chosen:
        changes["scale_value_loss"] = False
    if "gae_lambda" in chosen:  # who names a lambda expects plain GAE
        changes |= {"monte_carlo_weight": 0.0, "bootstrap_steps": 0}
    if "gae_lambda" in chosen or "monte_carlo_weight" in chosen:
        changes["adaptive_credit"] = False
    if "entropy_coef" in chosen:
        changes["myopic_entropy_coef"] = 0.0
    if not normalizes_rewards:  # these are in the units of the normalised return
        changes |= {"exploration_bonus": 0.0, "advantage_floor": 0.0}
    return changes


@dataclass(frozen=True, kw_only=True)
class A2CSettings(ActorCriticSettings):
    rollout_length: int = 32
    learning_rate: float = 2e-3


@dataclass(frozen=True, kw_only=True)
class REINFORCESettings(PolicyGradientSettings):
    rollout_length: int = setting(32, "each env plays whole episodes to this many steps", least=1)
    bptt_length: int | None = 1024
    learning_rate: float = 2e-3
    baseline: bool = setting(True, "subtract a learned value from the returns", fixed="weights")
    pass_rows: int = setting(
        8192, "steps whose graph is held at once; it changes memory use, not the gradient", least=1
    )
    max_episode_length: int = setting(100_000, "a longer episode is an error", least=1)

    def _usual_warmup(self) -> int:
        return super()._usual_warmup() if self.baseline else 0
