"""The settings that every algorithm has."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from recurl.errors import RecurlError, unknown
from recurl.settings.cores import CORE_INFO
from recurl.settings.fields import convert_fields, setting

CORES = tuple(CORE_INFO)
ACTIVATIONS = ("relu", "tanh", "elu", "gelu", "silu", "leaky_relu")
SCHEDULES = ("constant", "linear", "cosine")

_POLICY: dict[str, Any] = {"fixed": "weights", "inherited": True}  # of what shapes the policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Values are converted and checked on creation, so `"1e6"` and `"LSTM"` are understood."""

    core: str | Callable[..., Any] = setting(
        "gru", "the memory; module:Class, or", choices=CORES, importable=True, **_POLICY
    )
    hidden_size: int = setting(64, "width of the core", least=1, **_POLICY)
    num_layers: int = setting(1, "layers of the core", least=1, most=1024, **_POLICY)
    attention_window: int = setting(
        128,
        "steps that each transformer layer sees, the present one included",
        least=2,
        fixed="agent",
        inherited=True,
    )
    attention_heads: int | None = setting(
        None,
        "heads of each transformer or delta layer; none: up to 4, as fit the width",
        least=1,
        **_POLICY,
    )
    learn_initial_state: bool = setting(
        False, "learn a built-in core's state at episode starts", **_POLICY
    )
    encoder: Callable[..., Any] | None = setting(
        None, "your own module in front of the core", **_POLICY
    )
    encoder_sizes: tuple[int, ...] | None = setting(
        None, "the encoder's dense layers; by default one, as wide as the core", least=1, **_POLICY
    )
    cnn: bool = setting(
        True, "read images with a convolutional network, not as flat vectors", **_POLICY
    )
    max_entities: int | None = setting(
        None, "the most elements of a Sequence space", least=1, most=65536, **_POLICY
    )
    action_selects: str | None = setting(
        None, "the key of the list into which the Discrete action is an index", **_POLICY
    )
    space_rules: int = setting(
        4,
        "how an env's spaces and wrappers are read; older agents keep 1 to 3",
        least=1,
        most=4,
        when_absent=1,
        **_POLICY,
    )
    head_sizes: tuple[int, ...] = setting((64,), "each head's hidden layers", least=1, **_POLICY)
    activation: str = setting(
        "relu", "of the encoder's and heads' layers", choices=ACTIVATIONS, **_POLICY
    )
    prev_action: bool = setting(False, "feed the previous action to the network", **_POLICY)
    prev_reward: bool = setting(False, "feed the previous reward to the network", **_POLICY)
    observation_change: bool = setting(
        False,
        "feed it the change of a vector observation since the last step, too",
        when_absent=False,
        **_POLICY,
    )
    skip_connection: bool = setting(
        False, "the heads read the present inputs beside the memory", when_absent=False, **_POLICY
    )
    agent_ids: bool = setting(
        False, "in a PettingZoo env, feed each agent's id to the network", fixed="weights"
    )
    opponent: str | None = setting(
        None,
        "in a turn-based game, who plays the other agents: an agent, its folder, a function or "
        "random; by default the agent itself",
        refers=True,
        fixed="agent",
    )

    env_kwargs: dict[str, Any] = setting({}, "arguments for the env, as key=value", fixed="agent")
    num_envs: int = setting(16, "number of parallel envs", least=1, most=65536, fixed="agent")
    workers: int | str = setting(
        0,
        "processes that step the envs; auto (recurl train's default) times the env to choose",
        least=0,
        words=("auto",),
        fixed="agent",
    )
    rollout_length: int = setting(64, "steps of each env between updates", least=1)
    trial_episodes: int = setting(
        1, "episodes that make one trial, sharing memory", least=1, fixed="agent", inherited=True
    )
    action_masks: bool = setting(
        True, "obey the env's action mask, if it offers one", fixed="agent"
    )
    log_info: tuple[str, ...] = setting(
        (), "keys of the env's info to log, as info/KEY", fixed="agent"
    )
    normalize_observations: bool = setting(
        True, "standardise by running mean and variance", **_POLICY
    )
    normalize_rewards: bool = setting(
        True, "divide by the running root mean square of the discounted return"
    )

    gamma: float = setting(0.99, "discount factor", least=0, most=1)
    learning_rate: float = setting(1e-3, "step size of the optimiser", least=0)
    core_learning_rate: float | None = setting(
        None, "step size for the core's weights; none: as for the rest", least=0
    )
    learning_rate_schedule: str = setting("constant", "how it decays to 0", choices=SCHEDULES)
    schedule_steps: int | None = setting(
        None, "steps that schedules span; none: each call of learn", least=1
    )
    max_grad_norm: float | None = setting(0.5, "gradients are clipped to this norm", above=0)
    bfloat16: bool = setting(
        False, "work out gradients with bfloat16 products, if the CPU has them", when_absent=False
    )
    seed: int | None = setting(
        None, "none: draw one, and record it", least=0, most=2**32 - 1, fixed="agent"
    )
    device: str = setting("cpu", "a torch device, or auto", fixed="agent")

    def __post_init__(self) -> None:
        convert_fields(self)

    @property
    def has_own_core(self) -> bool:
        """Whether the core is the user's: a module, its factory, or `module:Class`."""
        return self.core not in CORES

    @property
    def gradient_reach(self) -> int | None:
        """The most steps that gradient flows back through; None: a whole episode, or unknown."""
        return getattr(self, "bptt_length", None)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if any(isinstance(value, dataclasses.Field) for value in vars(cls).values()):
            raise RecurlError(f"Put @dataclass(frozen=True, kw_only=True) above {cls.__name__}.")
        for name in values:
            if name not in names:
                raise unknown("setting", name, names, SYNONYMS | _NOT_SETTINGS)
        return cls(**values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PresetSettings(Settings):
    preset: str | None = setting(
        None,
        "defaults for hard memory tasks; your settings override them",
        choices=("memory",),
        fixed="weights",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    optimizer: str = setting(
        "adam",
        "muon steps the larger weight matrices",
        choices=("adam", "muon"),
        fixed="weights",
        when_absent="adam",
    )


_NOT_SETTINGS = dict.fromkeys(
    ("steps", "n_timesteps", "total_timesteps"), "Pass the number of steps to learn."
)
_WRAP = "Wrap the env in a function of yours, and pass that; as ENV it is module:function."

# The names of Stable-Baselines3 and its RL Zoo, only to suggest ours.
SYNONYMS = {
    "activation_fn": "activation",
    "batch_size": "PPO takes the number of groups instead, as minibatches.",
    "clip_range_vf": "The value loss is never clipped.",
    "demonstrations": "data",
    "ent_coef": "entropy_coef",
    "env_wrapper": _WRAP,
    "exploration_final_eps": "epsilon_end",
    "exploration_fraction": "epsilon_fraction",
    "exploration_initial_eps": "epsilon_start",
    "frame_stack": "The core remembers earlier frames, so leave it out.",
    "gradient_length": "bptt_length",
    "gradient_steps": "Set train_every, the env steps for each gradient step.",
    "log_std_init": "PPO, A2C and REINFORCE take initial_std, which is not a logarithm.",
    "lr": "learning_rate",
    "lstm_hidden_size": "hidden_size",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "n_lstm_layers": "num_layers",
    "n_steps": "rollout_length",
    "n_timesteps": "steps",
    "net_arch": "head_sizes",
    "noise_std": "Exploration adds no action noise, so leave it out.",
    "noise_type": "Exploration adds no action noise, so leave it out.",
    "normalize": "There are normalize_observations and normalize_rewards; both are on by default.",
    "obs_groups": "Name each role's keys, as actor_inputs and critic_inputs.",
    "optimizer": "PPO, A2C, REINFORCE, DRQN and R2D2 have a choice of optimiser.",
    "policy": "The network follows from the spaces; core chooses its memory.",
    "policy_kwargs": "Give hidden_size, head_sizes and encoder_sizes as settings of their own.",
    "preset": "There is one for PPO, DRQN, R2D2, HybridDQN and SAC.",
    "replay_buffer_class": "Each algorithm has its own replay, so leave it out.",
    "sde_sample_freq": "There is no gSDE, so leave it out.",
    "stored_state": "The Q-learners have it. SAC stores states unless short_length is none.",
    "target_update_interval": "target_interval",
    "tau": "target_rate",
    "tensorboard_log": "A run writes TensorBoard's events: recurl train --tensorboard.",
    "total_timesteps": "steps",
    "train_freq": "train_every",
    "use_sde": "There is no gSDE, so leave it out.",
    "vec_env_wrapper": _WRAP,
    "verbose": "recurl train prints its progress; in Python, loop over agent.updates(steps).",
    "vf_coef": "value_coef",
    "warm_start": "It carries a policy, so it is for PPO, A2C, REINFORCE, SAC and BC.",
}
