"""encoder -> core -> heads: over whole sequences for learning, one step at a time for acting."""

import copy
import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recurl.cores.base import Core, State, checked_initial_state, shapes, to_device
from recurl.cores.build import input_size_of, make_core
from recurl.envs.spaces import Arrays, Spaces
from recurl.errors import RecurlError
from recurl.layers import MLP, apply, freeze
from recurl.networks.encoders import Encoder, UserEncoder
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.operators.categorical import FORBIDDEN
from recurl.settings import Settings

FrozenNetwork = Callable[[Arrays, State, ndarray], tuple[Arrays, State]]
"""(features [B, ...], state, first [B]) -> (each head's output [B, size], next state)."""


class Network(nn.Module):
    """Each head reads the core's output. The one named "action" obeys the action mask."""

    def __init__(self, encoder: Encoder | UserEncoder, core: Core, device: torch.device) -> None:
        super().__init__()
        self.encoder, self.core, self.heads = encoder, core, nn.ModuleDict()
        self.device = device
        self.to(device).eval()
        self.memory_size = self._probe()

    def initial_state(self, batch: int) -> State:
        return to_device(self.core.initial_state(batch), self.device)

    def remember(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensor, State]:
        """features [T * B, ...], first [T, B] -> the core's output [T, B, H] and last state."""
        return self.core.unroll(self.encoder(features).unflatten(0, first.shape), state, first)

    def read(self, memory: Tensor, features: Tensors) -> Tensors:
        """The core's output [T, B, H] -> each head's output [T, B, size]."""
        outputs = {name: apply(head, memory) for name, head in self.heads.items()}
        if "action" in outputs:
            outputs["action"] = forbid(outputs["action"], features)
        return outputs

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        memory, state = self.remember(features, state, first)
        return self.read(memory, features), state

    def freeze(self) -> FrozenNetwork:
        """One graph-free step, valid until the weights change. A slow part slows only itself."""
        encoder, core = self.encoder.freeze(self.device), self.core.freeze(self.device)
        heads = {name: freeze(head, self.device) for name, head in self.heads.items()}

        def step(features: Arrays, state: State, first: ndarray) -> tuple[Arrays, State]:
            memory, state = core(encoder(features), state, first)
            outputs = {name: head(memory) for name, head in heads.items()}
            if "action_mask" in features and "action" in outputs:
                forbidden = np.float32(FORBIDDEN)
                outputs["action"] = np.where(features["action_mask"], outputs["action"], forbidden)
            return outputs, state

        return step

    @torch.no_grad()
    def _probe(self) -> int:
        """The width of the core's output, found by one step; a misfit is refused here."""
        state = checked_initial_state(self.core, 2, self.device)
        x = torch.zeros(2, self.encoder.output_size)
        try:
            output, after = self.core.step(
                x.to(self.device), {k: v.clone() for k, v in state.items()}
            )
        except RuntimeError as error:
            raise RecurlError(
                f"The core cannot read the encoder's {x.shape[1]} features: {error}. "
                "End encoder_sizes with the core's input size."
            ) from error
        if output.ndim != 2 or len(output) != 2 or shapes(after) != shapes(state):
            raise RecurlError(
                f"For a batch of 2 the core's step must return an output [2, H] and a state like "
                f"{shapes(state)}, not {list(output.shape)} and {shapes(after)}."
            )
        return output.shape[1]


def forbid(output: Tensor, features: Tensors) -> Tensor:
    """An "action" head's output [T, B, size], with what the action mask rules out forbidden."""
    if "action_mask" not in features:
        return output
    return torch.where(features["action_mask"].unflatten(0, output.shape[:2]), output, FORBIDDEN)


class SideBySide(nn.ModuleDict):
    """Networks with memories of their own, run as one. State keys are "<network>/<key>"."""

    def initial_state(self, batch: int) -> State:
        return {
            f"{name}/{key}": value
            for name, network in self._networks()
            for key, value in network.initial_state(batch).items()
        }

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        return _run_all(dict(self._networks()), features, state, first)

    def freeze(self) -> FrozenNetwork:
        steps = {name: network.freeze() for name, network in self._networks()}
        return lambda features, state, first: _run_all(steps, features, state, first)

    def _networks(self) -> list[tuple[str, Network]]:
        return list(self.items())  # type: ignore[arg-type]


def _run_all(
    networks: Mapping[str, Callable[..., tuple[dict, State]]],
    features: object,
    state: State,
    first: object,
) -> tuple[dict, State]:
    outputs: dict = {}
    after: State = {}
    for name, network in networks.items():
        prefix = f"{name}/"
        own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        own_outputs, own = network(features, own, first)
        outputs |= own_outputs
        after |= {prefix + key: value for key, value in own.items()}
    return outputs, after


def make_network(
    spaces: Spaces,
    preprocessor: Preprocessor,
    settings: Settings,
    heads: Mapping[str, int],
    duplicate: bool,
) -> Network:
    """A network as `settings` describe it. With `duplicate`, of copies of the user's modules."""
    _check_float32(settings)
    make_mlp = functools.partial(_encoder_layers, settings)
    encoder: Encoder | UserEncoder
    if settings.encoder is None:
        encoder = Encoder(preprocessor, make_mlp)
    elif isinstance(settings.encoder, nn.Module):
        module = copy.deepcopy(settings.encoder) if duplicate else settings.encoder
        encoder = UserEncoder(module, spaces, preprocessor, make_mlp)
    else:
        raise RecurlError("encoder must be a torch module: pass an instance, not its class.")
    core = make_core(settings, encoder.output_size, duplicate=duplicate)
    network = Network(encoder, core, torch.device(settings.device))
    for name, size in heads.items():
        gain = 0.01 if name == "action" else 1.0  # a policy starts out close to uniform
        network.heads[name] = MLP(network.memory_size, settings.head_sizes, size, gain)
    return network.to(network.device)


def _encoder_layers(settings: Settings, width: int) -> MLP:
    """The encoder's last layers, on `width` features. Left open, they suit the user's modules."""
    if settings.encoder_sizes is not None:
        return MLP(width, settings.encoder_sizes)
    hidden = (settings.hidden_size,) if settings.encoder is None else ()
    wanted = input_size_of(settings.core) if isinstance(settings.core, nn.Module) else None
    if wanted is None:
        return MLP(width, hidden)
    # No ReLU as narrow as the core's input, which may be a single number.
    return MLP(width, ()) if wanted == width else MLP(width, hidden, wanted)


def _check_float32(settings: Settings) -> None:
    modules = [part for part in (settings.encoder, settings.core) if isinstance(part, nn.Module)]
    dtypes = {p.dtype for module in modules for p in module.parameters() if p.is_floating_point()}
    if others := (dtypes | {torch.get_default_dtype()}) - {torch.float32}:
        raise RecurlError(
            f"Agents train in float32, not {others.pop()}. Call .float() on your modules, and "
            "leave torch's default dtype as it is."
        )
