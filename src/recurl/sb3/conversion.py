"""From a model of sb3-contrib's to an agent of recurl's: its env, its weights and statistics."""

import copy
from collections.abc import Iterator
from typing import Any

import sb3_contrib
import torch
from gymnasium.spaces import Box, MultiBinary
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from recurl.envs.factory import is_recipe
from recurl.envs.layers import layers
from recurl.envs.maker import EnvMaker
from recurl.envs.spaces import Spaces
from recurl.envs.subprocesses import in_subprocesses
from recurl.errors import RecurlError
from recurl.sb3 import statistics, translation
from recurl.sb3.converted import ConvertedPPO, Rescale

_LSTM_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def convert(model: Any, env: Any = None, **settings: Any) -> ConvertedPPO:
    """An agent that acts as the `RecurrentPPO` of either library does. `model` is left as it is.

    It trains on `env`, by default the model's, and takes raw observations: the statistics of
    `VecNormalize` and of Gymnasium's normalising wrappers go into the agent, and the wrappers are
    left out. Frozen weights stay frozen. Other `settings`, such as `learning_rate`, replace those
    taken from the model.

    What would change the actions is refused; what changes only further training is logged.
    """
    if not isinstance(model, sb3_contrib.RecurrentPPO):
        raise RecurlError(
            f"convert takes a RecurrentPPO, not a {type(model).__name__}. "
            "If you trust a file, open it first: RecurrentPPO.load(path)."
        )
    spaces, given = Spaces(model.observation_space, model.action_space), None
    if env is None:
        source: Any = model.get_env()
    else:
        source, given = env, _statistics_of(env, settings)
    if (source := statistics.without_vec_normalize(source)) is not None:
        maker = EnvMaker(source, settings.get("env_kwargs", {}))
        spaces = maker.spaces
        maker.close()
    fixed = translation.network_settings(model, spaces)
    if refused := sorted(fixed.keys() & settings.keys()):
        raise RecurlError(f"The model's weights decide {', '.join(refused)}; leave that out.")
    found = statistics.for_model(model, given, spaces.observation)
    training = translation.training_settings(model, normalize_rewards=found.returns is not None)
    training["frozen"] = tuple(_frozen(model.policy))
    if not (source is None or is_recipe(source)):
        del training["num_envs"]
        source = _apart_from(model, source)
    agent = ConvertedPPO(spaces if source is None else source, **training | fixed | settings)
    with torch.no_grad():
        _copy_weights(model.policy, agent)
        _copy_observation_statistics(model.policy, found, agent)
        if found.returns and agent.settings.normalize_rewards:
            _copy_return_statistics(found.returns, agent)
    agent.steps = model.num_timesteps
    return agent


def _statistics_of(env: Any, settings: dict[str, Any]) -> statistics.Statistics:
    if not is_recipe(env):
        return statistics.of_env(env)
    maker = EnvMaker(env, settings.get("env_kwargs", {}))
    found = statistics.of_env(maker.unopened[0])
    maker.close()
    return found


def _apart_from(model: Any, env: Any) -> Any:
    """An agent switches its envs' normalising wrappers off, which a model may still need."""
    if not statistics.of_env(env).wrappers:
        return env
    cause = "they are in other processes"
    try:
        if in_subprocesses(env) is None:
            return copy.deepcopy(env)
    except Exception as error:
        cause = str(error)
    if env not in layers(model.get_env()):
        return env
    raise RecurlError(
        f"The model's envs normalise, and cannot be copied for the agent: {cause}. Give it envs "
        "of its own, as convert(model, make_env). The statistics are still those of the model's."
    )


def _parts(policy: Any) -> dict[str, list[nn.Module]]:
    """The policy's modules that make up each of `ConvertedPPO.parts`."""
    mlp = policy.mlp_extractor
    parts = {
        "actor_encoder": [policy.pi_features_extractor],
        "actor_lstm": [policy.lstm_actor],
        "action_head": [mlp.policy_net, policy.action_net],
        "value_head": [mlp.value_net, policy.value_net],
    }
    if policy.lstm_critic is not None:
        return parts | {
            "critic_encoder": [policy.vf_features_extractor],
            "critic_lstm": [policy.lstm_critic],
        }
    own = {"critic_encoder": [policy.vf_features_extractor, policy.critic]}
    return parts if policy.shared_lstm else parts | own


def _frozen(policy: Any) -> Iterator[str]:
    """The weights that the model does not train, as `ConvertedSettings.frozen` names them."""
    groups = policy.optimizer.param_groups
    trained = {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}
    for name, modules in _parts(policy).items():
        weights: list[Any] = [weight for module in modules for weight in module.parameters()]
        if isinstance(lstm := modules[0], nn.LSTM):  # the biases that it lacks stay at zero
            names = (f"{w}_l{layer}" for layer in range(lstm.num_layers) for w in _LSTM_WEIGHTS)
            weights = [getattr(lstm, weight, None) for weight in names]
        yield from (
            f"{name}.{at}" for at, weight in enumerate(weights) if id(weight) not in trained
        )
    if hasattr(policy, "log_std") and id(policy.log_std) not in trained:
        yield "distribution.0"


def _copy_weights(policy: Any, agent: ConvertedPPO) -> None:
    ours = agent.parts()
    for name, sources in _parts(policy).items():
        if isinstance(sources[0], nn.LSTM):
            _copy_lstm(ours[name].get_submodule("rnn"), sources[0])
        elif name != "action_head":
            _copy(ours[name], *sources)

    *hidden, last = (
        layer for layer in ours["action_head"].children() if isinstance(layer, nn.Linear)
    )
    _copy(nn.ModuleList(hidden), policy.mlp_extractor.policy_net)
    weight, bias = policy.action_net.weight, policy.action_net.bias
    if isinstance(policy.action_space, MultiBinary):  # sigmoid(x) is softmax(0, x)[1]
        weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in (weight, bias))
    elif isinstance(policy.action_space, Box) and not policy.squash_output:
        center, radius = (torch.tensor(x) for x in (agent.spaces.center, agent.spaces.radius))
        radius = torch.where(radius > 0, radius, 1)  # recurl's actions have the bounds -1 and 1
        weight, bias = weight.cpu() / radius[:, None], (bias.cpu() - center) / radius
        if not policy.use_sde:
            agent.distribution.load_state_dict({"log_std": policy.log_std.cpu() - radius.log()})
    last.load_state_dict({"weight": weight, "bias": bias})


def _copy(target: nn.Module, *sources: nn.Module) -> None:
    """The weights and buffers of `sources`, in their order, whatever their names."""
    values = [value for source in sources for value in source.state_dict().values()]
    target.load_state_dict(dict(zip(target.state_dict(), values, strict=True)))


def _copy_lstm(target: nn.Module, source: nn.LSTM) -> None:
    no_bias = {name: torch.zeros_like(value) for name, value in target.state_dict().items()}
    target.load_state_dict(no_bias | source.state_dict())


def _copy_observation_statistics(
    policy: Any, found: statistics.Statistics, agent: ConvertedPPO
) -> None:
    for leaf, step in zip(agent.spaces.leaves, agent.preprocessor.steps, strict=False):
        if not isinstance(step, Rescale):
            continue
        if moments := found.observations.get(leaf.path):
            step.mean.copy_(torch.tensor(moments.mean))
            step.deviation.copy_(torch.tensor(moments.deviation))
            step.limit.clamp_(max=min(moments.limit, step.limit.item()))
        if policy.normalize_images and is_image_space(leaf.pick(policy.observation_space)):
            step.deviation *= 255
            step.limit /= 255


def _copy_return_statistics(theirs: statistics.Moments, agent: ConvertedPPO) -> None:
    """recurl divides by the return's root mean square, not its deviation: so must the critic."""
    ours = agent.reward_scale.moments
    ours.merge(theirs.samples, torch.tensor(theirs.mean), torch.tensor(theirs.variance))
    *_, last = agent.parts()["value_head"].children()
    for weight in last.parameters():
        weight.mul_(float(theirs.deviation) / ours.size())
