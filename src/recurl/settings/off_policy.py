"""Settings of the algorithms that learn from replay."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from recurl.settings.common import SCHEDULES, OptimizerSettings, PresetSettings
from recurl.settings.fields import setting
from recurl.settings.imitation import DataSettings
from recurl.settings.roles import RoleSettings

WINDOW_LENGTHS = {"bptt_length", "n_step", "trace_lambda"}  # choosing one turns window_growth off


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(PresetSettings, DataSettings):
    num_envs: int = 8
    rollout_length: int = 16
    learning_rate: float = 2e-3
    max_grad_norm: float | None = 1.0

    action_masks: bool = setting(
        True, "obey the env's action mask, if it offers one", fixed="replay"
    )
    buffer_size: int = setting(
        100_000, "steps that the replay holds, over all envs", least=1, fixed="replay"
    )
    batch_size: int = setting(16, "sequences in a gradient step", least=1)
    bptt_length: int | None = setting(
        32,
        "steps of a sequence that are learned from; none: whole episodes",
        least=1,
        fixed="replay",
    )
    burn_in: int = setting(
        0, "steps before a window that only warm up the memory", least=0, fixed="replay"
    )
    recency: float = setting(
        0.0,
        "how much the replay favours new steps; at 1, half its draws are from the newest quarter",
        least=0,
        fixed="agent",
        when_absent=0.0,
    )
    train_every: int = setting(16, "steps, over all envs, for each gradient step", least=1)
    learning_starts: int = setting(256, "steps in the replay before learning starts", least=0)
    n_step: int = setting(1, "rewards in a target before it bootstraps", least=1)
    trace_lambda: float | None = setting(
        None,
        "the most weight of each further reward against bootstrapping; none: plain n-step targets",
        least=0,
        most=1,
        when_absent=None,
    )
    target_interval: int = setting(1, "gradient steps between moves of the target", least=1)
    target_rate: float = setting(0.05, "how far the target moves; 1: a copy", above=0, most=1)
    averaging_steps: int = setting(
        0, "the most steps over which the acting weights are averaged", least=0, when_absent=0
    )


@dataclass(frozen=True, kw_only=True)
class QLearningSettings(OffPolicySettings):
    stored_state: bool = setting(
        False, "start windows from the actor's state, not the initial", fixed="replay"
    )
    window_growth: bool = setting(
        False,
        "windows and traces lengthen to span episodes that pay at the end; off if you give "
        "bptt_length, n_step or trace_lambda",
        when_absent=False,
    )
    joint_actions: int = setting(
        256,
        "up to so many combinations of an action's entries get a value each",
        least=0,
        fixed="weights",
        when_absent=0,
    )
    double_q: bool = setting(True, "the learning network picks the action that the target values")
    test_epsilon: float = setting(
        0.01,
        "chance of a random action when predict is not deterministic",
        least=0,
        most=1,
        fixed="agent",
    )


@dataclass(frozen=True, kw_only=True)
class QLambdaSettings(QLearningSettings, OptimizerSettings):
    """The defaults of DRQN and R2D2 were chosen together. `presets.implied` has the exceptions."""

    core: str | Callable[..., Any] = "mixed"
    prev_action: bool = True
    optimizer: str = "muon"
    batch_size: int = 8
    bptt_length: int | None = 64
    train_every: int = 32
    n_step: int = 128
    trace_lambda: float | None = 0.8
    window_growth: bool = True
    recency: float = 1.0
    averaging_steps: int = 4_000

    plain_steps: ClassVar[int] = 1  # `n_step` without a trace

    @classmethod
    def giving_way(cls, chosen: Collection[str], has_trace: bool) -> dict[str, Any]:
        """Who names `n_step` alone expects plain targets. A trace needs steps to run over.

        Windows and traces keep the lengths that are named.
        """
        changes: dict[str, Any] = {}
        if "trace_lambda" in chosen:
            changes["n_step"] = QLambdaSettings.n_step if has_trace else cls.plain_steps
        elif "n_step" in chosen:
            changes["trace_lambda"] = None
        if WINDOW_LENGTHS.intersection(chosen):
            changes["window_growth"] = False
        return changes


@dataclass(frozen=True, kw_only=True)
class EpsilonSettings(QLearningSettings):
    epsilon_start: float = setting(1.0, "first chance of a random action", least=0, most=1)
    epsilon_end: float = setting(0.02, "last chance of a random action", least=0, most=1)
    epsilon_fraction: float = setting(
        0.25, "the share of the schedule over which epsilon falls", above=0, most=1
    )

    def epsilon_at(self, progress: float) -> float:
        fallen = min(1.0, progress / self.epsilon_fraction)
        return self.epsilon_start + fallen * (self.epsilon_end - self.epsilon_start)


@dataclass(frozen=True, kw_only=True)
class DRQNSettings(QLambdaSettings, EpsilonSettings):  # of two bases, the first gives the defaults
    pass


@dataclass(frozen=True, kw_only=True)
class R2D2Settings(QLambdaSettings):
    bptt_length: int = setting(64, "steps of a sequence that are learned from", least=1)
    plain_steps: ClassVar[int] = 3
    burn_in: int = 8
    stored_state: bool = True

    dueling: bool = setting(
        True, "separate streams for the state's value and the advantages", fixed="weights"
    )
    value_rescaling: bool = setting(True, "learn a signed square root of the values")
    priority_exponent: float = setting(
        0.9, "0 draws all windows alike", least=0, most=1, fixed="agent"
    )
    priority_mix: float = setting(0.9, "weight of the largest error in a priority", least=0, most=1)
    importance_exponent: float = setting(0.6, "1 undoes the priorities' bias", least=0, most=1)
    epsilon_base: float = setting(0.4, "the first env's chance of a random action", least=0, most=1)
    epsilon_spread: float = setting(3.0, "the last env's is epsilon_base ^ (1 + this)", least=0)


@dataclass(frozen=True, kw_only=True)
class HybridDQNSettings(EpsilonSettings):
    learning_rate: float = setting(1e-2, "step size of the Q-network's Adamax", least=0)
    stored_state: bool = True

    model_learning_rate: float = setting(2e-3, "step size of the model's RMSprop", least=0)
    observation_coef: float = setting(1.0, "weight of predicting the next observation", least=0)


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings, RoleSettings):
    core: str | Callable[..., Any] = "lstm"  # some of its cells keep a cue before any training
    head_sizes: tuple[int, ...] = (128, 128)
    prev_action: bool = True
    observation_change: bool = True
    skip_connection: bool = True
    num_envs: int = 2  # more would all be in the same few episodes for a long time
    rollout_length: int = 64
    core_learning_rate: float | None = setting(
        1e-3,
        "step size for the core's weights; none, or if you give learning_rate: as for the rest",
        least=0,
        when_absent=None,
    )
    learning_rate_schedule: str = setting(
        "auto",
        "auto: 1 / sqrt(1 + steps / 10,000) of it; constant if you give the rate",
        choices=(*SCHEDULES, "auto"),
    )
    buffer_size: int = 1_000_000
    batch_size: int = 8
    burn_in: int = 8
    recency: float = 1.0
    train_every: int = 3
    learning_starts: int = 1_000
    n_step: int = 8
    trace_lambda: float | None = 0.9
    averaging_steps: int = 4_000

    shared_core: bool = setting(
        True,
        "the actor reads the critic's encoder and core, and does not train them",
        fixed="weights",
        when_absent=False,
    )
    short_length: int | None = setting(
        8,
        "steps of a short window, which starts from the actor's state; none: only long ones",
        least=1,
        fixed="replay",
        when_absent=None,
    )
    long_interval: int = setting(4, "every so many gradient steps take long windows", least=1)
    actor_interval: int = setting(
        2, "gradient steps of the critic for each of the actor", least=1, when_absent=1
    )
    critic_sizes: tuple[int, ...] = setting(
        (128, 128), "each critic's hidden layers", least=1, fixed="weights"
    )
    critic_layer_norm: bool = setting(
        True, "normalise those layers", fixed="weights", when_absent=False
    )
    action_gain: float = setting(
        3.0,
        "the critics' first weights on the action are so many times larger",
        above=0,
        fixed="weights",
        when_absent=1.0,
    )
    pessimism: float | str = setting(
        "auto",
        "1: values are the lower twin's; 0: the twins' mean; auto: 0, but 1 once an episode has "
        "terminated, with data, or without critic_layer_norm",
        least=0,
        most=1,
        words=("auto",),
        when_absent=1.0,
    )
    horizon_growth: bool = setting(
        True,
        "where episodes are long and some terminate, the default gamma rises, to at most 0.9967; "
        "a gamma that you give is constant",
        when_absent=False,
    )
    backup_entropy: bool = setting(
        True, "the critics' targets count the policy's entropy", when_absent=True
    )
    center_entropy: bool = setting(
        True, "backup_entropy counts only the entropy above target_entropy", when_absent=False
    )
    adam_epsilon: float = setting(
        1e-8, "Adam's; the actor's gradients are small", above=0, when_absent=1e-5
    )
    initial_temperature: float = setting(
        0.01, "first weight of the entropy", above=0, fixed="weights"
    )
    temperature_learning_rate: float = setting(1.5e-3, "step size of its logarithm", least=0)
    target_entropy: float = setting(
        -0.5, "for each entry of the action, with the bounds scaled to -1 and 1", most=0.69
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_roles:
            object.__setattr__(self, "shared_core", False)

    @classmethod
    def giving_way(cls, chosen: Collection[str]) -> dict[str, Any]:
        """A rate or a discount that is named holds for the whole run; the rate, for all weights."""
        changes: dict[str, Any] = {}
        if "learning_rate" in chosen:
            changes |= {"core_learning_rate": None, "learning_rate_schedule": "constant"}
        if "gamma" in chosen:
            changes["horizon_growth"] = False
        return changes

    def _usual_warmup(self) -> int:
        return self.learning_starts + 500 * self.train_every
