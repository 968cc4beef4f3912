"""Settings that change after an agent was made: each is applied or refused, never ignored."""

import dataclasses
from collections.abc import Collection
from typing import Any

from recurl.agents import attributes
from recurl.agents.configure import keywords_for
from recurl.errors import RecurlError
from recurl.settings import Settings

WITH_WEIGHTS = {  # they decide what the weights are, or only what they start as
    *("core", "hidden_size", "num_layers", "learn_initial_state", "shared_core"),
    *("encoder", "encoder_sizes", "cnn", "head_sizes", "critic_sizes", "dueling", "baseline"),
    *("activation", "attention_heads", "space_rules"),
    *("critic_lstm", "squash_output", "image_features", "channel_axes"),
    *("prev_action", "prev_reward", "normalize_observations", "initial_std", "initial_temperature"),
}
WITH_REPLAY = {"buffer_size", "bptt_length", "burn_in", "stored_state", "action_masks"}
WHILE_LIVE = WITH_WEIGHTS | {
    *("device", "seed", "env_kwargs", "num_envs", "workers", "trial_episodes", "action_masks"),
    *("attention_window", "test_epsilon", "priority_exponent", "log_info"),
}


def between(old: Settings, new: Settings) -> list[str]:
    """The names of the settings that differ."""
    pairs = {name: (value, getattr(new, name, None)) for name, value in vars(old).items()}
    return [name for name, (a, b) in pairs.items() if a is not b and repr(a) != repr(b)]


def check(old: Settings, new: Settings, fixed: Collection[str], when: str) -> None:
    """An error if one of the `fixed` settings differs, or one that a filled replay depends on."""
    has_replay = hasattr(old, "buffer_size") and fixed is not WITH_WEIGHTS
    for name in between(old, new):
        if name in fixed or (has_replay and name in WITH_REPLAY):
            way = "Train a new agent." if name in WITH_WEIGHTS else f"Pass {name} to recurl.load."
            raise RecurlError(
                f"{name} cannot change {when}, where it is {getattr(old, name)!r:.80}. {way}"
            )


def refuse_attribute(agent: Any, name: str, value: Any) -> None:
    """`agent.learning_rate = x` would do nothing."""
    if str(value) != str(getattr(agent.settings, name)):
        raise RecurlError(
            f"{name} is a setting. Pass it to recurl.load, or set "
            f"agent.settings = dataclasses.replace(agent.settings, {name}=...)."
        )


def apply(agent: Any, names: Collection[str]) -> None:
    """Carries the settings `names` into what has a copy of them. The rest is read as it is used."""
    agent.reward_scale.gamma = agent.settings.gamma
    rates = {name: getattr(agent.settings, name) for name in names if _is_for_optimizers(name)}
    if not rates:
        return
    # Only `build` knows which optimiser takes which setting, so ask it with other values too.
    blank, probe = (
        attributes.optimizers(
            type(agent)(agent.spaces, **keywords_for(settings, None, is_own=True))
        )
        for settings in (
            agent.settings,
            dataclasses.replace(agent.settings, **{k: v / 2 + 1e-9 for k, v in rates.items()}),
        )
    )
    for name, optimizer in attributes.optimizers(agent).items():
        if name not in blank:
            raise RecurlError(f"The optimiser {name} is not made in build; edit its param_groups.")
        groups = optimizer.param_groups, blank[name].param_groups, probe[name].param_groups
        for group, new, other in zip(*groups, strict=False):
            for key in new.keys() - {"params"}:
                if new[key] != other[key]:
                    group |= {key: new[key]} | ({"scheduled_lr": None} if key == "lr" else {})


def _is_for_optimizers(name: str) -> bool:
    return name.endswith(("learning_rate", "_lr", "adam_epsilon", "weight_decay"))
