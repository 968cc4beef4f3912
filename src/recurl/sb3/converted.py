"""The agent that `convert` returns. It needs neither Stable-Baselines3 nor sb3-contrib."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from recurl.algorithms.ppo import PPO
from recurl.cores.base import Memoryless
from recurl.cores.build import make_core
from recurl.errors import RecurlError, unknown
from recurl.networks.distributions import policy_distribution
from recurl.networks.encoders import Encoder, UserEncoder
from recurl.networks.layers import MLP
from recurl.networks.network import Network, SideBySide
from recurl.networks.preprocessing import _Step
from recurl.settings import PPOSettings
from recurl.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class ConvertedSettings(PPOSettings):
    critic_sizes: tuple[int, ...] = setting(
        (64, 64), "the value head's hidden layers", least=1, fixed="weights"
    )
    critic_lstm: bool = setting(
        True, "a critic of its own has an LSTM, not a Linear layer", fixed="weights"
    )
    squash_output: bool = setting(
        False, "the mean of continuous actions goes through tanh", fixed="weights"
    )
    image_features: dict[str, Any] = setting(
        {}, "for each image, the width of its CNN's output", fixed="weights"
    )
    channel_axes: dict[str, Any] = setting(
        {}, "for each image, the axis that is moved first", fixed="weights"
    )
    frozen: tuple[str, ...] = setting(
        (), "weights that do not learn, each as PART.INDEX", fixed="agent"
    )


class ConvertedPPO(PPO):
    """recurl's PPO on the network of an sb3-contrib policy. `convert` makes one."""

    settings_class = ConvertedSettings
    settings: ConvertedSettings

    def build(self) -> None:
        settings, preprocessor = self.settings, self.preprocessor
        if settings.has_roles:
            raise RecurlError("A converted policy keeps the inputs and the cores that it had.")
        for index, leaf in enumerate(self.spaces.leaves):
            if isinstance(leaf.space, Box):
                step = Rescale(leaf.shape or (1,), settings.channel_axes.get(leaf.name, 0))
                preprocessor.steps[index], preprocessor.shapes[leaf.name] = step, step.shape
        self.distribution = policy_distribution(self.spaces, settings.initial_std).to(self.device)
        actor = self._trunk(has_lstm=True)
        critic = actor if settings.shared_core else self._trunk(settings.critic_lstm)
        action = self._head(settings.head_sizes, self.distribution.size)
        actor.heads["action"] = action.append(nn.Tanh()) if settings.squash_output else action
        critic.heads["value"] = self._head(settings.critic_sizes, 1)
        self.network = actor if critic is actor else SideBySide({"actor": actor, "critic": critic})
        self.network.to(self.device)
        weights = {
            f"{name}.{index}": weight
            for name, part in self.parts().items()
            for index, weight in enumerate(part.parameters())
        }
        if strangers := [name for name in settings.frozen if name not in weights]:
            raise unknown("weight", strangers[0], weights)
        for name in settings.frozen:
            weights[name].requires_grad_(False)
        self.optimizer = self.make_optimizer(self.parameters(), eps="adam_epsilon")

    def parts(self) -> dict[str, nn.Module]:
        """All that has weights, in the portions in which an sb3-contrib policy has them."""
        parts: dict[str, nn.Module] = {"distribution": self.distribution}
        is_shared = isinstance(self.network, Network)
        trunks: Any = {"actor": self.network} if is_shared else self.network
        for role, trunk in trunks.items():
            parts |= {f"{role}_encoder": trunk.encoder, f"{role}_lstm": trunk.core}
            parts |= {f"{name}_head": head for name, head in trunk.heads.items()}
        return parts

    def _head(self, sizes: tuple[int, ...], outputs: int) -> MLP:
        return MLP(self.settings.hidden_size, sizes, outputs, activation=self.settings.activation)

    def _trunk(self, has_lstm: bool) -> Network:
        settings, preprocessor = self.settings, self.preprocessor

        def last_layers(width: int) -> MLP:
            return MLP(width, (), None if has_lstm else settings.hidden_size)

        module: Any = copy.deepcopy(settings.encoder)
        if settings.image_features:
            module = Extractor(preprocessor.shapes, settings.image_features)
        encoder = (
            Encoder(preprocessor, last_layers)
            if module is None
            else UserEncoder(module, self.spaces, preprocessor, last_layers)
        )
        core = make_core(settings, encoder.output_size, duplicate=True) if has_lstm else None
        return Network(encoder, core or Memoryless(), self.device)


class Rescale(_Step):
    """clip((x - mean) / deviation, -limit, limit), with statistics that training leaves alone."""

    mean: Tensor
    deviation: Tensor
    limit: Tensor

    def __init__(self, shape: tuple[int, ...], channel_axis: int) -> None:
        super().__init__()
        self.raw_shape, self.channel_axis = shape, channel_axis
        self.shape = tuple(torch.empty(shape).movedim(channel_axis, 0).shape)
        # VecNormalize's float64, unless that would double the cost of an image.
        dtype = torch.float64 if len(shape) < 3 else torch.float32
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("deviation", torch.ones(shape, dtype=dtype))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def forward(self, x: Tensor) -> Tensor:
        x = (x.reshape(-1, *self.raw_shape).to(self.mean.dtype) - self.mean) / self.deviation
        return x.float().clamp(-self.limit, self.limit).movedim(self.channel_axis + 1, 1)


class Extractor(nn.Module):
    """Each image through Mnih et al. 2015's network, the rest flat, all in the space's order."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], widths: dict[str, int]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            _nature_cnn(shape, widths[name]) if name in widths else nn.Flatten()
            for name, shape in shapes.items()
        )

    def forward(self, observation: Tensor | dict[str, Tensor]) -> Tensor:
        leaves = observation.values() if isinstance(observation, dict) else [observation]
        return torch.cat([part(x) for part, x in zip(self.parts, leaves, strict=True)], 1)


def _nature_cnn(shape: tuple[int, ...], width: int) -> nn.Module:
    (channels, *sides), layers = shape, nn.Sequential()
    for outputs, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
        layers.extend([nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()])
        channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
    return layers.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), width), nn.ReLU()])
