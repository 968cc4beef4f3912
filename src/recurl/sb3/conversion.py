"""From a model of sb3-contrib's to an agent of recurl's: its env, its weights and statistics."""

import logging
from typing import Any

import numpy as np
import sb3_contrib
import torch
from gymnasium.spaces import Box, Dict, MultiBinary
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)
from torch import Tensor, nn

from recurl.envs.adapters.sb3 import layers
from recurl.envs.factory import is_recipe
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.sb3 import translation
from recurl.sb3.converted import ConvertedPPO, Rescale

logger = logging.getLogger("recurl")


def convert(model: Any, env: Any = None, **settings: Any) -> ConvertedPPO:
    """An agent that acts as the `RecurrentPPO` of either library does. `model` is left as it is.

    It trains on `env`, by default the model's, and takes raw observations: the statistics of a
    `VecNormalize` go into the agent, and the wrapper is left out. Other `settings`, such as
    `learning_rate`, replace those taken from the model.

    What would change the actions is refused; what changes only further training is logged.
    """
    if not isinstance(model, sb3_contrib.RecurrentPPO):
        raise RecurlError(
            f"convert takes a RecurrentPPO, not a {type(model).__name__}. "
            "If you trust a file, open it first: RecurrentPPO.load(path)."
        )
    own_env, normalizer = _unwrapped(model.get_env())
    env, given_normalizer = (own_env, None) if env is None else _unwrapped(env)
    normalizer = given_normalizer or normalizer
    if normalizer is None and model._last_original_obs is not None:
        logger.warning(
            "The model was trained in a VecNormalize, whose statistics are not in its file. For an "
            "agent that takes raw observations, pass env=VecNormalize.load(path, venv) to convert."
        )
    spaces = Spaces(model.observation_space, model.action_space)
    if env is not None:
        spaces = EnvMaker(env, settings.get("env_kwargs", {})).spaces
    fixed = translation.network_settings(model, spaces)
    if refused := sorted(fixed.keys() & settings.keys()):
        raise RecurlError(f"The model's weights decide {', '.join(refused)}; leave that out.")
    training = translation.training_settings(model, normalizer)
    if not (env is None or is_recipe(env)):
        del training["num_envs"]
    agent = ConvertedPPO(spaces if env is None else env, **training | fixed | settings)
    with torch.no_grad():
        _copy_weights(model.policy, agent)
        _copy_observation_statistics(model.policy, normalizer, agent)
        if normalizer and normalizer.norm_reward:
            _copy_reward_statistics(normalizer, agent)
    agent.steps = model.num_timesteps
    return agent


def _unwrapped(env: Any) -> tuple[Any, VecNormalize | None]:
    """`env` without the wrappers whose work the agent does, and the VecNormalize among them."""
    if not isinstance(env, VecEnv):
        return env, None
    stack = layers(env)
    depths = [depth for depth, layer in enumerate(stack) if isinstance(layer, VecNormalize)]
    if not depths:
        return stack[isinstance(env, VecTransposeImage)], None
    *outer, normalizer = stack[: depths[-1] + 1]
    harmless = (VecCheckNan, VecMonitor, VecTransposeImage)
    if others := [type(layer).__name__ for layer in outer if type(layer) not in harmless]:
        raise translation.refusal(f"a {others[0]} outside its VecNormalize")
    if type(normalizer).normalize_obs is not VecNormalize.normalize_obs:
        raise translation.refusal(f"the normalize_obs of {type(normalizer).__name__}")
    return normalizer.venv, normalizer


def _copy_weights(policy: Any, agent: Any) -> None:
    network, mlp = agent.network, policy.mlp_extractor
    actor, critic = (network, network) if policy.shared_lstm else network.values()
    _copy(actor.encoder, policy.pi_features_extractor)
    _copy_lstm(actor.core.rnn, policy.lstm_actor)
    if policy.lstm_critic is not None:
        _copy(critic.encoder, policy.vf_features_extractor)
        _copy_lstm(critic.core.rnn, policy.lstm_critic)
    elif not policy.shared_lstm:
        _copy(critic.encoder, policy.vf_features_extractor, policy.critic)
    _copy(critic.heads["value"], mlp.value_net, policy.value_net)

    *hidden, last = (layer for layer in actor.heads["action"] if isinstance(layer, nn.Linear))
    _copy(nn.ModuleList(hidden), mlp.policy_net)
    weight, bias = policy.action_net.weight, policy.action_net.bias
    if isinstance(policy.action_space, MultiBinary):  # sigmoid(x) is softmax(0, x)[1]
        weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in (weight, bias))
    elif isinstance(policy.action_space, Box) and not policy.squash_output:
        center, radius = (torch.tensor(x) for x in (agent.spaces.center, agent.spaces.radius))
        radius = torch.where(radius > 0, radius, 1)  # recurl's actions have the bounds -1 and 1
        weight, bias = weight.cpu() / radius[:, None], (bias.cpu() - center) / radius
        if not policy.use_sde:
            agent.distribution.log_std.copy_(policy.log_std.cpu() - radius.log())
    last.load_state_dict({"weight": weight, "bias": bias})


def _copy(target: nn.Module, *sources: nn.Module) -> None:
    """The weights and buffers of `sources`, in their order, whatever their names."""
    values = [value for source in sources for value in source.state_dict().values()]
    target.load_state_dict(dict(zip(target.state_dict(), values, strict=True)))


def _copy_lstm(target: nn.LSTM, source: nn.LSTM) -> None:
    no_bias = {name: torch.zeros_like(value) for name, value in target.state_dict().items()}
    target.load_state_dict(no_bias | source.state_dict())


def _copy_observation_statistics(policy: Any, normalizer: Any, agent: ConvertedPPO) -> None:
    statistics = normalizer.obs_rms if normalizer and normalizer.norm_obs else None
    is_dict = isinstance(policy.observation_space, Dict)
    for leaf, step in zip(agent.spaces.leaves, agent.preprocessor.steps, strict=False):
        if not isinstance(step, Rescale):
            continue
        moments = statistics.get(leaf.path[0]) if is_dict and statistics else statistics
        if moments is not None:
            step.mean.copy_(_tensor(moments.mean))
            step.deviation.copy_(_tensor(moments.var + normalizer.epsilon).sqrt())
            step.limit.clamp_(max=min(normalizer.clip_obs, step.limit.item()))
        if policy.normalize_images and is_image_space(leaf.pick(policy.observation_space)):
            step.deviation *= 255
            step.limit /= 255


def _copy_reward_statistics(normalizer: VecNormalize, agent: Any) -> None:
    """recurl divides by the return's root mean square, not its deviation: so must the critic."""
    theirs, ours = normalizer.ret_rms, agent.reward_scale.moments
    ours.merge(float(theirs.count), _tensor(theirs.mean), _tensor(theirs.var))
    critic = agent.network if agent.settings.shared_core else agent.network["critic"]
    for weight in critic.heads["value"][-1].parameters():
        weight *= float(np.sqrt(theirs.var + normalizer.epsilon)) / ours.size()


def _tensor(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)
