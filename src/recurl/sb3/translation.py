"""The settings that describe a model of sb3-contrib's, and what no setting can describe."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.torch_layers import (
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from torch import nn

from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks.layers import ACTIVATIONS
from recurl.ops.fusion import why_hooked
from recurl.sb3.recurrent_ppo import overrides, replaces_loop

logger = logging.getLogger("recurl")

_ACTING = ("predict", "_predict", "get_distribution", "_get_action_dist_from_latent")


def refusal(what: str) -> RecurlError:
    return RecurlError(f"convert cannot carry over {what}. Keep the model on RecurrentPPO.")


def network_settings(model: Any, spaces: Spaces) -> dict[str, Any]:
    """Those that shape the weights, for an env with these `spaces`."""
    policy, lstm = model.policy, model.policy.lstm_actor
    _check_policy(policy)
    actor, critic = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
    return dict(
        core="lstm",
        hidden_size=lstm.hidden_size,
        num_layers=lstm.num_layers,
        shared_core=policy.shared_lstm,
        critic_lstm=policy.lstm_critic is not None,
        head_sizes=tuple(layer.out_features for layer in actor[::2]),
        critic_sizes=tuple(layer.out_features for layer in critic[::2]),
        activation=_activation([*actor[1::2], *critic[1::2]]),
        squash_output=policy.squash_output,
        channel_axes=_channel_axes(model, spaces),
        **_encoder(policy.pi_features_extractor, spaces),
        **dict(encoder_sizes=(), cnn=False, normalize_observations=False),
        space_rules=3,  # given, so that no wrapper turns those on; 4 would change Atari's frames
        **dict(prev_action=False, prev_reward=False, trial_episodes=1, learn_initial_state=False),
    )


def training_settings(model: Any, normalize_rewards: bool) -> dict[str, Any]:
    """The nearest to the model's own. What has no counterpart is logged."""
    policy, steps = model.policy, model.n_envs * model.n_steps
    batch_size, group = model.batch_size or steps, policy.optimizer.param_groups[0]
    schedules = {"learning_rate": model.lr_schedule, "clip_range": model.clip_range}
    kinds = {name: _kind_of(schedule) for name, schedule in schedules.items()}
    is_adam = type(policy.optimizer) is torch.optim.Adam and group["betas"] == (0.9, 0.999)
    is_adam = is_adam and not (group["weight_decay"] or group["amsgrad"])
    lost = {
        "gSDE (the noise is Gaussian, with initial_std)": model.use_sde,
        "clip_range_vf": model.clip_range_vf is not None,
        "the LSTM's dropout": policy.lstm_actor.dropout,
        "the optimiser (it is plain Adam)": not is_adam,
        **{f"the schedule of {name} (it is constant)": not kind for name, kind in kinds.items()},
    }
    if names := [name for name, is_lost in lost.items() if is_lost]:
        logger.warning("The converted agent goes without %s.", "; ".join(names))
    return dict(
        num_envs=model.n_envs,
        rollout_length=model.n_steps,
        minibatches=-(-steps // batch_size),
        bptt_length=batch_size if batch_size < model.n_steps else None,
        epochs=model.n_epochs,
        gamma=model.gamma,
        gae_lambda=model.gae_lambda,
        entropy_coef=model.ent_coef,
        value_coef=model.vf_coef,
        max_grad_norm=model.max_grad_norm if np.isfinite(model.max_grad_norm) else None,
        target_kl=model.target_kl,
        normalize_advantages=model.normalize_advantage,
        normalize_rewards=normalize_rewards,
        adam_epsilon=group["eps"] if is_adam else 1e-5,
        advantage_floor=0.0,
        exploration_bonus=0.0,
        action_masks=False,
        seed=model.seed,
        **{name: schedule(1.0) for name, schedule in schedules.items()},
        **{f"{name}_schedule": kind or "constant" for name, kind in kinds.items()},
    )


def _check_policy(policy: Any) -> None:
    own = [name for name in _ACTING if overrides(policy, RecurrentActorCriticPolicy, name)]
    if own or replaces_loop(policy):
        raise refusal(f"the policy's own {[*own, '_process_sequence'][0]}")
    parts = {"lstm_actor": nn.LSTM, "mlp_extractor": MlpExtractor}
    for name, kind in (parts | dict.fromkeys(["action_net", "value_net"], nn.Linear)).items():
        part: Any = getattr(policy, name)
        if type(part) is not kind:
            raise refusal(f"a {type(part).__name__} as {name}")
        if any(map(why_hooked, getattr(policy, name).modules())):
            raise refusal(f"a hook on {name}")
    for option in ("bidirectional", "proj_size", "batch_first"):
        if getattr(policy.lstm_actor, option):
            raise refusal(f"an LSTM with {option}")
    for stack in policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net:
        if len(stack) % 2 or any(type(layer) is not nn.Linear for layer in stack[::2]):
            raise refusal("an edited mlp_extractor")
    if np.any(getattr(policy.action_space, "start", 0)):
        raise refusal("actions that do not start at 0, which sb3-contrib does not shift")


def _activation(modules: list[nn.Module]) -> str:
    names = {(kind, repr(kind())): name for name, kind in ACTIVATIONS.items()}
    found = {names.get((type(module), repr(module))) for module in modules}
    if None in found or len(found) > 1:
        known = ", ".join(kind.__name__ for kind in ACTIVATIONS.values())
        raise refusal(f"the activation {modules[-1]!r}, only one of {known}")
    return next(filter(None, found), "tanh")


def _encoder(extractor: Any, spaces: Spaces) -> dict[str, Any]:
    """Stable-Baselines3's extractors become data; any other stays a module of the user's."""
    parts = [extractor] * len(spaces.leaves)
    if type(extractor) is CombinedExtractor:
        parts = list(extractor.extractors.values())
    if any(type(part) not in (FlattenExtractor, nn.Flatten, NatureCNN) for part in parts):
        return dict(encoder=copy.deepcopy(extractor).cpu(), image_features={})
    pairs = zip(spaces.leaves, parts, strict=True)
    widths = {leaf.name: int(part.features_dim) for leaf, part in pairs if type(part) is NatureCNN}
    return dict(encoder=None, image_features=widths)


def _channel_axes(model: Any, spaces: Spaces) -> dict[str, int]:
    """The images that the env gives channels last, and the model reads channels first."""
    theirs = Spaces(model.observation_space, model.action_space)
    shapes = {leaf.name: leaf.shape for leaf in theirs.leaves}
    axes, parts = {}, {}
    for leaf in spaces.leaves:
        shape, parts[leaf.path] = shapes.get(leaf.name), leaf.space
        if (
            shape != leaf.shape
            and len(leaf.shape) == 3
            and shape == (leaf.shape[2], *leaf.shape[:2])
        ):
            axes[leaf.name], parts[leaf.path] = 2, Box(0, 1, shape)
    seen = parts[()] if () in parts else Dict([(str(k[0]), part) for k, part in parts.items()])
    theirs.check_same(Spaces(seen, spaces.action))
    return axes


def _kind_of(schedule: Callable[[float], float]) -> str | None:
    """recurl's name for a function of the progress that remains, if it has one."""
    remaining = np.linspace(1, 0, 21)
    values = np.array([schedule(left) for left in remaining.tolist()])
    shapes = {"constant": 1, "linear": remaining}
    return next((k for k, v in shapes.items() if np.allclose(values, values[0] * v, atol=0)), None)
