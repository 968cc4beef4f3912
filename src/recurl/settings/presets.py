"""The built-in tasks' settings, and `preset="memory"`. Keywords and flags override them."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from recurl.settings import (
    BY_ALGORITHM,
    DRQNSettings,
    OffPolicySettings,
    PPOSettings,
    R2D2Settings,
    SACSettings,
    Settings,
)
from recurl.settings.common import PresetSettings
from recurl.settings.fields import convert, describe
from recurl.settings.off_policy import QLambdaSettings
from recurl.settings.on_policy import LENGTHS, giving_way


class Preset(NamedTuple):
    steps: int
    settings: dict[str, Any]


_CARTPOLE_ROLLOUTS = dict(
    hidden_size=32, head_sizes=(), learning_rate=5e-3, learning_rate_schedule="linear"
)
_CARTPOLE_REPLAY = dict(
    core="gru",
    hidden_size=32,
    prev_action=True,
    num_envs=16,
    rollout_length=32,
    batch_size=32,
    bptt_length=16,
    burn_in=4,
    train_every=64,
    n_step=5,
    gamma=0.97,
    learning_rate=3e-3,
    learning_rate_schedule="linear",
)
_MAILING_REPLAY = dict(core="gru", gamma=0.9, train_every=32, learning_rate_schedule="linear")

_PRESETS: dict[tuple[str, str], Preset] = {
    ("recurl/CartPoleNoVel-v0", "ppo"): Preset(
        150_000,
        dict(
            _CARTPOLE_ROLLOUTS,
            core="gru",
            learning_rate_schedule="auto",
            num_envs=32,
            rollout_length=32,
            minibatches=2,
            gae_lambda=0.95,
            monte_carlo_weight=0.0,
            value_coef=1.0,
            target_kl=0.005,
            advantage_floor=0.1,  # at this rate, less noise is enough to drop the pole
        ),
    ),
    ("recurl/CartPoleNoVel-v0", "a2c"): Preset(
        500_000,
        dict(
            _CARTPOLE_ROLLOUTS,
            rollout_length=16,
            gamma=0.98,
            gae_lambda=0.9,
            normalize_advantages=False,
            entropy_coef=0.0,
            value_coef=0.25,
        ),
    ),
    ("recurl/PendulumNoVel-v0", "ppo"): Preset(
        100_000,
        dict(
            core="gru",
            prev_action=True,
            num_envs=8,
            rollout_length=201,  # a whole episode and its reset, so each update sees a swing-up
            bptt_length=17,
            epochs=10,
            minibatches=6,
            gamma=0.95,
            gae_lambda=0.9,
            monte_carlo_weight=0.0,
            entropy_coef=0.02,
            value_coef=3.0,
            initial_std=0.8,
            learning_rate=2e-3,
            learning_rate_schedule="linear",
        ),
    ),
    ("recurl/Hallway-v0", "ppo"): Preset(500_000, {}),
    ("recurl/Pong-v0", "reinforce"): Preset(
        3_000_000,
        dict(
            core="none",
            cnn=False,
            encoder_sizes=(200,),
            head_sizes=(),
            normalize_observations=False,
            num_envs=1,  # an update after each game; later ones last 5,000 steps
            bptt_length=64,
            pass_rows=512,
            gamma=0.97,
            optimizer="muon",
            learning_rate=3e-3,
            entropy_coef=0.05,  # with less, it may settle for shots that seldom score
            value_coef=0.2,
        ),
    ),
    ("recurl/CartPoleNoVel-v0", "drqn"): Preset(100_000, dict(_CARTPOLE_REPLAY, burn_in=8)),
    ("recurl/CartPoleNoVel-v0", "r2d2"): Preset(
        80_000,
        dict(
            _CARTPOLE_REPLAY,
            batch_size=24,
            bptt_length=24,
            n_step=8,
            gamma=0.99,
            epsilon_base=0.6,
            epsilon_spread=1.5,
        ),
    ),
    ("recurl/CartPoleNoVel-v0", "hybriddqn"): Preset(
        100_000, dict(_CARTPOLE_REPLAY, learning_rate=1e-2)
    ),
    ("recurl/PendulumNoVel-v0", "sac"): Preset(30_000, {}),
    ("recurl/Mailing-v0", "drqn"): Preset(30_000, dict(_MAILING_REPLAY, bptt_length=None)),
    ("recurl/Mailing-v0", "r2d2"): Preset(30_000, _MAILING_REPLAY),
    ("recurl/Mailing-v0", "hybriddqn"): Preset(
        30_000, dict(_MAILING_REPLAY, bptt_length=None, n_step=3, epsilon_end=0.1)
    ),
}
for _name in ("drqn", "r2d2", "hybriddqn"):
    _PRESETS["recurl/Counter-v0", _name] = Preset(5_000, dict(core="gru", gamma=0.5, n_step=1))
    _PRESETS["recurl/TMaze-v0", _name] = Preset(
        20_000, dict(core="gru", learning_rate_schedule="linear")
    )


_MEMORY_REPLAY = dict(core="mixed", prev_action=True)
_SEEN_BY = "core", "encoder_sizes"
_PRESENT_ONLY = dict(prev_action=False, observation_change=False)
_MEMORY_PPO = dict(rollout_growth="always", entropy_coef=0.05)
# For any core but "mixed". Muon's cost grows with the cube of the width, and with the previous
# action even core="none" would have a memory.
_PLAIN_PPO = dict(
    prev_action=False,
    num_envs=16,
    optimizer="adam",
    learning_rate=1e-3,
    adam_epsilon=1e-5,
    epochs=4,
    scale_value_loss=False,
    adaptive_credit=False,
    bootstrap_steps=0,
)
_PLAIN_Q = dict(
    prev_action=False,
    optimizer="adam",
    batch_size=16,
    bptt_length=32,
    train_every=16,
    trace_lambda=None,
    window_growth=False,
    recency=0.0,
    averaging_steps=0,
)
_PLAIN: dict[type[Settings], dict[str, Any]] = {
    PPOSettings: _PLAIN_PPO,
    DRQNSettings: _PLAIN_Q | {"n_step": DRQNSettings.plain_steps},
    R2D2Settings: _PLAIN_Q | {"n_step": R2D2Settings.plain_steps},
}


def family(agent_class: Any) -> str:
    """Whose presets apply: a subclass keeps its algorithm's, and so does a copy of its file."""
    ours = [
        base for base in agent_class.__mro__ if base.__module__.startswith("recurl.algorithms.")
    ]
    if ours:
        return ours[0].__name__.lower()
    names = {settings_class: name for name, settings_class in BY_ALGORITHM.items()}
    return next((names[base] for base in agent_class.settings_class.__mro__ if base in names), "")


def preset(env: object, algorithm: str) -> Preset:
    """The preset for an env id and algorithm; without one, 100,000 steps at the defaults."""
    known = isinstance(env, str) and (env, algorithm) in _PRESETS
    return _PRESETS[str(env), algorithm] if known else Preset(100_000, {})


def under(
    given: Mapping[str, Any], env: object, algorithm: str, settings_class: type[Settings]
) -> dict[str, Any]:
    """What stands between the defaults and the `given` settings: their preset, or the task's."""
    is_ppo, tuned = issubclass(settings_class, PPOSettings), preset(env, algorithm).settings
    if issubclass(settings_class, PresetSettings) and _read("preset", given, settings_class):
        tuned = _MEMORY_PPO if is_ppo else _MEMORY_REPLAY
    if issubclass(settings_class, OffPolicySettings):
        core, layers = (_read(name, tuned | dict(given), settings_class) for name in _SEEN_BY)
        # Without a memory the past is no input; without layers the core reads just the observation.
        tuned = (_PRESENT_ONLY if core == "none" or layers == () else {}) | tuned
    if issubclass(settings_class, SACSettings):
        tuned = _for_sac(given, settings_class) | tuned
    if (base := _base_of(settings_class)) is None:
        return tuned
    # A subclass's own defaults count as given, and are never overruled.
    own = _own_defaults(settings_class, base)
    follows = implied(own | tuned | dict(given), settings_class)
    tuned = {name: value for name, value in follows.items() if name not in own} | tuned
    if is_ppo and LENGTHS & {*given, *tuned}:
        tuned = tuned | {"rollout_growth": "none"}
    return tuned


def implied(chosen: Mapping[str, Any], settings_class: type[Settings]) -> dict[str, Any]:
    """The defaults of PPO, DRQN or R2D2 that give way to the `chosen` settings."""
    changes: dict[str, Any] = {}
    base = _base_of(settings_class)
    is_plain = _read("core", chosen, settings_class) != "mixed" or chosen.get("warm_start")
    if base and is_plain and not _read("preset", chosen, settings_class):
        changes |= _PLAIN[base]
    if issubclass(settings_class, QLambdaSettings):
        has_trace = _read("trace_lambda", chosen, settings_class) is not None
        return changes | settings_class.giving_way(chosen, has_trace)
    if chosen.get("warm_start"):  # that policy is to be kept
        changes["exploration_bonus"] = 0.0
    return changes | giving_way(chosen, _read("normalize_rewards", chosen, settings_class))


def _base_of(settings_class: type[Settings]) -> type[Settings] | None:
    return next((base for base in _PLAIN if issubclass(settings_class, base)), None)


def _own_defaults(settings_class: type[Settings], base: type[Settings]) -> dict[str, Any]:
    """Those of `base`'s settings that subclasses of it declare anew."""
    subclasses = (cls for cls in settings_class.__mro__ if cls not in base.__mro__)
    declared = (name for cls in subclasses for name in inspect.get_annotations(cls))
    return {name: getattr(settings_class, name) for name in declared if hasattr(base, name)}


def _for_sac(given: Mapping[str, Any], settings_class: type[Settings]) -> dict[str, Any]:
    """Its defaults that give way: a given rate is taken as it is, and each worker needs an env."""
    own = _own_defaults(settings_class, SACSettings)
    changes = {k: v for k, v in SACSettings.giving_way({*given, *own}).items() if k not in own}
    workers = _read("workers", given, settings_class)
    if isinstance(workers, int) and workers > settings_class.num_envs:
        changes["num_envs"] = workers
    return changes


def _read(name: str, given: Mapping[str, Any], settings_class: type[Settings]) -> Any:
    value = given.get(name, getattr(settings_class, name))
    return convert(name, value, *describe(settings_class)[name])
