"""encoder -> core -> heads: over whole sequences for learning, one step at a time for acting."""

import copy
import functools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from recurl.cores.base import Core, State, checked_initial_state, shapes, to_device
from recurl.cores.build import input_size_of, make_core
from recurl.cores.built_in import BuiltIn
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.networks.encoders import Encoder, UserEncoder
from recurl.networks.joining import Joined
from recurl.networks.layers import MLP
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.ops import network
from recurl.ops.backend import is_traced
from recurl.ops.categorical import FORBIDDEN
from recurl.ops.program import Opaque, Program, has_hooks, is_stock
from recurl.ops.state import reset
from recurl.settings import Settings


class Network(nn.Module):
    """Each head reads the core's output. The one named "action" obeys the action mask.

    A network of stock parts runs in one compiled call. Otherwise each part runs by itself, and
    only the user's own are slow.
    """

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
        if found := self._in_one_call(self._memory_layers, features, state, first):
            return found[0]["memory"], found[1]
        return self._unroll(self.encoder(features).unflatten(0, first.shape), state, first)

    def read(self, memory: Tensor, features: Tensors) -> Tensors:
        """The core's output [T, B, H] -> each head's output [T, B, size]."""
        are_apart = torch.is_grad_enabled() and not memory.requires_grad  # as on a frozen trunk
        is_one_call = self.heads and not are_apart
        outputs = network.feed_forward(self._head_layers, memory) if is_one_call else None
        return _masked(
            outputs or {name: head(memory) for name, head in self.heads.items()}, features
        )

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        if found := self._in_one_call(self.as_layers, features, state, first):
            return _masked(found[0], features), found[1]
        memory, state = self.remember(features, state, first)
        return self.read(memory, features), state

    def step(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        """features [B, ...], first [B] -> each head's output [B, size], and the next state."""
        if found := self._in_one_call(self.as_layers, features, state, first[None]):
            outputs, state = _masked(found[0], features), found[1]
        else:
            memory, state = self._step(self.encoder(features), state, first)
            outputs = self.read(memory[None], features)
        return {name: output[0] for name, output in outputs.items()}, state

    def as_layers(self, program: Program, x: int) -> None:
        """From the encoder's `joined` features to an output for each head, before the mask."""
        if not (self.heads and is_stock(self, "remember", "read")):
            raise Opaque
        self._head_layers(program, self.memory_as_layers(program, x))

    def memory_as_layers(self, program: Program, x: int) -> int:
        if has_hooks(self.encoder) or not is_stock(self.encoder, "forward"):
            raise Opaque
        return program.module(self.core, program.module(self.encoder.mlp, x))

    def _memory_layers(self, program: Program, x: int) -> None:
        program.output("memory", self.memory_as_layers(program, x))

    def _head_layers(self, program: Program, x: int) -> None:
        for name, head in self.heads.items():
            program.output(name, program.module(head, x))

    def _in_one_call(
        self,
        describe: network.Describe,
        features: Tensors,
        state: State,
        first: Tensor,
    ) -> tuple[Tensors, State] | None:
        like = torch.empty(0, getattr(self.encoder, "joined_size", 0), device=self.device)
        compiled = network.recall(describe, like, *state.values())
        if compiled is None or first.ndim != 2 or first.dtype is not torch.bool:
            return None
        if torch.is_grad_enabled() and not compiled.weights[0].requires_grad:
            return None  # on a frozen trunk, each head has a graph of its own
        initial = network.held(self.initial_state, first.shape[1])
        if shapes(state) != shapes(initial):
            return None  # and the core will say what is wrong
        return compiled(
            self.encoder.joined(features).unflatten(0, first.shape), state, initial, first
        )

    def _unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        """Through the module's call, so that hooks fire, unless `forward` means something else."""
        return (self.core if is_stock(self.core, "forward") else self.core.unroll)(x, state, first)

    def _step(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        is_acting = not (is_traced() or torch.is_grad_enabled())
        if has_hooks(self.core) or (is_acting and x.is_cpu and isinstance(self.core, BuiltIn)):
            memory, state = self._unroll(x[None], state, first[None])  # which may be a kernel
            return memory[0], state
        initial = network.held(self.initial_state, len(x)) if is_acting else self.initial_state(1)
        return self.core.step(x, reset(state, initial, first))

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


def _masked(outputs: Tensors, features: Tensors) -> Tensors:
    return (
        outputs | {"action": forbid(outputs["action"], features)}
        if "action" in outputs
        else outputs
    )


class SideBySide(nn.ModuleDict):
    """Networks with memories of their own, run as one. State keys are "<network>/<key>"."""

    @property
    def device(self) -> torch.device:
        return self._networks()[0][1].device

    def initial_state(self, batch: int) -> State:
        return {
            f"{name}/{key}": value
            for name, part in self._networks()
            for key, value in part.initial_state(batch).items()
        }

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        return self._run_all("__call__", features, state, first)

    def step(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        return self._run_all("step", features, state, first)

    def as_layers(self, program: Program, x: int) -> None:
        """From the features of all the networks, `Joined`."""
        if not (joined := Joined.of(*self.values())):
            raise Opaque
        for name, part in self._networks():
            program.prefix = f"{name}/"
            program.module(part, joined.select(program, x, part.encoder))

    def _run_all(
        self, method: str, features: Tensors, state: State, first: Tensor
    ) -> tuple[Tensors, State]:
        outputs: Tensors = {}
        after: State = {}
        for name, part in self.items():
            prefix = f"{name}/"
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            own_outputs, own = getattr(part, method)(features, own, first)
            outputs |= own_outputs
            after |= {prefix + key: value for key, value in own.items()}
        return outputs, after

    def _networks(self) -> list[tuple[str, Network]]:
        return list(self.items())  # type: ignore[arg-type]


def as_one_program(whole: Network | SideBySide) -> tuple[Joined, network.Compiled] | None:
    """All of `whole` as data, and what joins the features that are its input.

    None unless it has only stock parts, and no weight before that input.
    """
    parts = list(whole.values()) if isinstance(whole, SideBySide) else [whole]
    if not ((joined := Joined.of(*parts)) and is_stock(whole, "step")):
        return None
    like = torch.empty(0, joined.joined_size, device=whole.device)
    compiled = network.compile(lambda program, x: program.module(whole, x), like)
    return (joined, compiled) if compiled else None


def make_network(
    spaces: Spaces,
    preprocessor: Preprocessor,
    settings: Settings,
    heads: Mapping[str, int],
    taken: Collection[object],
) -> Network:
    """A network on the leaves of `spaces`. It copies the user's modules if they are `taken`."""
    _check_float32(settings)
    make_mlp = functools.partial(_encoder_layers, settings)
    encoder: Encoder | UserEncoder
    if settings.encoder is None:
        encoder = Encoder(preprocessor, make_mlp, spaces)
    elif isinstance(settings.encoder, nn.Module):
        module = copy.deepcopy(settings.encoder) if settings.encoder in taken else settings.encoder
        encoder = UserEncoder(module, spaces, preprocessor, make_mlp)
    else:
        raise RecurlError("encoder must be a torch module: pass an instance, not its class.")
    is_taken = settings.core in taken if isinstance(settings.core, nn.Module) else bool(taken)
    core = make_core(settings, encoder.output_size, duplicate=is_taken)
    made = Network(encoder, core, torch.device(settings.device))
    for name, size in heads.items():
        gain = 0.01 if name == "action" else 1.0  # a policy starts out close to uniform
        made.heads[name] = MLP(
            made.memory_size, settings.head_sizes, size, gain, settings.activation
        )
    return made.to(made.device)


def _encoder_layers(settings: Settings, width: int) -> MLP:
    """The encoder's last layers, on `width` features. Left open, they suit the user's modules."""
    mlp = functools.partial(MLP, width, activation=settings.activation)
    if settings.encoder_sizes is not None:
        return mlp(settings.encoder_sizes)
    hidden = (settings.hidden_size,) if settings.encoder is None else ()
    wanted = input_size_of(settings.core) if isinstance(settings.core, nn.Module) else None
    if wanted is None:
        return mlp(hidden)
    # No ReLU as narrow as the core's input, which may be a single number.
    return mlp(()) if wanted == width else mlp(hidden, wanted)


def _check_float32(settings: Settings) -> None:
    modules = [part for part in (settings.encoder, settings.core) if isinstance(part, nn.Module)]
    dtypes = {p.dtype for module in modules for p in module.parameters() if p.is_floating_point()}
    if others := (dtypes | {torch.get_default_dtype()}) - {torch.float32}:
        raise RecurlError(
            f"Agents train in float32, not {others.pop()}. Call .float() on your modules, and "
            "leave torch's default dtype as it is."
        )
