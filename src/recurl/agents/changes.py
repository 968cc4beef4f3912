"""Settings that change after an agent was made: each is applied or refused, never ignored."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

from torch import nn

from recurl.agents import attributes
from recurl.agents.configure import keywords_for
from recurl.agents.core_rate import set_core_rate
from recurl.errors import RecurlError
from recurl.networks.normalization import RewardScale
from recurl.settings import Settings
from recurl.settings.on_policy import LENGTHS

WITH_WEIGHTS = {  # they decide what the weights are, or only what they start as
    *("core", "hidden_size", "num_layers", "learn_initial_state", "shared_core"),
    *("encoder", "encoder_sizes", "cnn", "head_sizes", "critic_sizes", "dueling", "baseline"),
    *("actor_inputs", "critic_inputs", "critic_core", "agent_ids", "centralized_critic"),
    *("activation", "attention_heads", "space_rules", "warm_start", "preset", "optimizer"),
    *("critic_lstm", "squash_output", "image_features", "channel_axes"),
    *("prev_action", "prev_reward", "normalize_observations", "initial_std", "initial_temperature"),
}
WITH_REPLAY = {"buffer_size", "bptt_length", "burn_in", "stored_state", "action_masks"}
WHILE_LIVE = WITH_WEIGHTS | {
    *("device", "seed", "env_kwargs", "num_envs", "workers", "trial_episodes", "action_masks"),
    *("attention_window", "test_epsilon", "priority_exponent", "log_info"),
    *("data", "teacher", "teacher_input", "validation_share"),
}
_RATES = "learning_rate", "_lr", "adam_epsilon", "weight_decay"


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


def implied(old: Settings, new: Settings) -> dict[str, Any]:
    """A length that is chosen later stops the growth, as one given at the start does."""
    names = set(between(old, new))
    is_chosen = names & LENGTHS and "rollout_growth" not in names
    return {"rollout_growth": "none"} if is_chosen and hasattr(new, "rollout_growth") else {}


def refuse_attribute(agent: Any, name: str, value: Any) -> None:
    """`agent.learning_rate = x` would do nothing."""
    if str(value) != str(getattr(agent.settings, name)):
        raise RecurlError(
            f"{name} is a setting. Pass it to recurl.load, or set "
            f"agent.settings = dataclasses.replace(agent.settings, {name}=...)."
        )


def apply(agent: Any, old: Settings, new: Settings, names: Collection[str]) -> None:
    """Carries the settings `names` into what has a copy of them. The rest is read as it is used."""
    if "rollout_growth" in between(old, new):
        vars(agent).update(_span=None, _lead_in=None)
    if "core_learning_rate" in names:
        set_core_rate(agent, new.core_learning_rate)
    others = [name for name in names if name != "core_learning_rate"]
    for group, options in _options_for_groups(agent, old, new, others):
        group |= options | ({"scheduled_lr": None} if "lr" in options else {})
    if old.normalize_rewards and not new.normalize_rewards:
        agent.reward_scale = RewardScale(new.gamma)
    agent.reward_scale.gamma = new.gamma


def _options_for_groups(
    agent: Any, old: Settings, new: Settings, names: Collection[str]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Only `build` knows which optimiser takes which setting, so ask it with other values too."""
    rates = {name: getattr(new, name) / 2 + 1e-9 for name in names if name.endswith(_RATES)}
    ours = next(cls for cls in type(new).__mro__ if cls.__module__.startswith("recurl."))
    own = set(names) & set(between(old, new)) - vars(ours)["__dataclass_fields__"].keys()
    if not (others := {name: getattr(old, name) for name in own} | rates):
        return []
    try:
        blank, probe = (_built(agent, s) for s in (new, dataclasses.replace(new, **others)))
    except TypeError:  # its class takes arguments of its own
        blank = probe = {}
    edits = []
    for name, optimizer in attributes.optimizers(agent).items():
        if name in blank and name in probe:
            groups = optimizer.param_groups, blank[name].param_groups, probe[name].param_groups
            for group, wanted, other in zip(*groups, strict=False):
                keys = wanted.keys() - {"params"}
                edits.append((group, {k: wanted[k] for k in keys if wanted[k] != other[k]}))
        elif rates:
            raise RecurlError(
                f"The optimiser {name} is not made by build from the settings alone. "
                "Edit its param_groups."
            )
    return edits


def _built(agent: Any, settings: Settings) -> dict[str, Any]:
    """The optimisers of another such agent, which leaves the user's modules untouched."""
    keywords = keywords_for(settings, None, is_own=True)
    modules = {name: value for name, value in keywords.items() if isinstance(value, nn.Module)}
    return attributes.optimizers(type(agent)(agent.spaces, **keywords | copy.deepcopy(modules)))
