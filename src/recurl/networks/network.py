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
from recurl.networks.change import KEYS, Change
from recurl.networks.encoders import Encoder, UserEncoder
from recurl.networks.entities import Pointer
from recurl.networks.joining import Joined
from recurl.networks.layers import MLP, Ensemble
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.ops import network
from recurl.ops.backend import is_traced
from recurl.ops.categorical import FORBIDDEN
from recurl.ops.fusion import NotFusable, fusable, require, why_changed, why_hooked, why_not_fusable
from recurl.ops.program import Program
from recurl.ops.state import reset
from recurl.settings import ActorCriticSettings, Settings


@fusable("forward", "step", "remember", "read", "as_layers")
class Network(nn.Module):
    """Each head reads the memory. The one named "action" obeys the action mask.

    The memory is the core's output. With `skip`, the present inputs follow it: vectors as the
    encoder reads them, or else the encoder's output.

    A network of built-in parts runs in one compiled call. Otherwise each part runs by itself, and
    only the user's own are slow.
    """

    def __init__(
        self, encoder: Encoder | UserEncoder, core: Core, device: torch.device, skip: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.core, self.heads = encoder, core, nn.ModuleDict()
        self.device, self.skip = device, skip
        self._has_vectors = isinstance(encoder, Encoder) and not encoder.images + encoder.lists
        changing = encoder.change_size if isinstance(encoder, Encoder) else 0
        self.change = Change(changing) if changing else None
        self.to(device).eval()
        present = encoder.joined_size + changing if self._has_vectors else encoder.output_size
        self.core_size = self._probe()
        self.memory_size = self.core_size + skip * present

    @property
    def parts(self) -> "dict[str, Network]":
        """Each network with a memory of its own, by the prefix of its keys in the state."""
        return {"": self}

    @property
    def program_input(self) -> Encoder | UserEncoder:
        """Its `joined` features are what `as_layers` starts from."""
        return self.encoder

    def initial_state(self, batch: int) -> State:
        state = self._cores_initial(batch)
        return state | self.change.initial_state(batch) if self.change else state

    def remember(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensor, State]:
        """features [T * B, ...], first [T, B] -> the memory [T, B, H] and the last state."""
        if found := self._in_one_call(Network._memory_layers, features, state, first):
            return found[0]["memory"], found[1]
        x, present, state, carried = self._encode(features, state, first)
        memory, state = self._unroll(x.unflatten(0, first.shape), state, first)
        if present:
            memory = torch.cat([memory, *(x.unflatten(0, first.shape) for x in present)], -1)
        return memory, state | carried

    def read(self, memory: Tensor, features: Tensors) -> Tensors:
        """The memory [T, B, H] -> each head's output [T, B, size]."""
        are_apart = torch.is_grad_enabled() and not memory.requires_grad  # as on a frozen trunk
        is_one_call = self.heads and not are_apart
        outputs = (
            network.feed_forward(Network.heads_as_layers, self, memory) if is_one_call else None
        )
        outputs = outputs or {
            name: head(memory, features) if isinstance(head, Pointer) else head(memory)
            for name, head in self.heads.items()
        }
        return _masked(outputs, features)

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        if found := self._in_one_call(Network._whole_layers, features, state, first):
            return _masked(found[0], features), found[1]
        memory, state = self.remember(features, state, first)
        return self.read(memory, features), state

    def step(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        """features [B, ...], first [B] -> each head's output [B, size], and the next state."""
        if found := self._in_one_call(Network._whole_layers, features, state, first[None]):
            outputs, state = _masked(found[0], features), found[1]
        else:
            x, present, state, carried = self._encode(features, state, first[None])
            memory, state = self._step(x, state, first)
            memory = torch.cat([memory, *present], -1) if present else memory
            outputs, state = self.read(memory[None], features), state | carried
        return {name: output[0] for name, output in outputs.items()}, state

    def as_layers(self, program: Program, x: int, heads: Collection[str] | None = None) -> None:
        """From the `program_input` to an output for each of these heads, before the mask."""
        self.heads_as_layers(program, self.memory_as_layers(program, x), heads, x)

    def memory_as_layers(self, program: Program, x: int) -> int:
        x = program.join(x, program.module(self.change, x)) if self.change else x
        memory = program.module(self.core, encoded := program.module(self.encoder, x))
        return program.join(memory, x if self._has_vectors else encoded) if self.skip else memory

    def heads_as_layers(
        self,
        program: Program,
        x: int,
        heads: Collection[str] | None = None,
        joined: int | None = None,
    ) -> None:
        """From the memory x. A `Pointer` reads its list too, from the `program_input`, `joined`."""
        if not (names := [name for name in self.heads if heads is None or name in heads]):
            raise NotFusable("a network has no head")
        for name in names:
            if not isinstance(head := self.heads[name], Pointer):
                program.output(name, program.module(head, x))
                continue
            if joined is None or not isinstance(self.encoder, Encoder):
                raise NotFusable("the action head reads a list beside the memory")
            require(why_not_fusable(head))
            rows = self.encoder.select(program, joined, head.name)
            program.output(name, head.from_list(program, x, rows))

    def _whole_layers(self, program: Program, x: int) -> None:
        require(why_changed(self, but=["forward", "step"]))  # which are calling
        self.as_layers(program, x)

    def _memory_layers(self, program: Program, x: int) -> None:
        program.output("memory", self.memory_as_layers(program, x))

    def _in_one_call(
        self,
        describe: network.Describe,
        features: Tensors,
        state: State,
        first: Tensor,
    ) -> tuple[Tensors, State] | None:
        like = torch.empty(0, getattr(self.encoder, "joined_size", 0), device=self.device)
        compiled = network.compile(describe, [self], like, *state.values())
        if compiled is None or first.ndim != 2 or first.dtype is not torch.bool:
            return None
        lowest = compiled.weights[bool(self.change) :][:1]  # the change's gain is no parameter
        if torch.is_grad_enabled() and not any(x.requires_grad for x in lowest):
            return None  # on a frozen trunk, each head has a graph of its own
        initial = network.held(self.initial_state, first.shape[1])
        if shapes(state) != shapes(initial):
            return None  # and the core will say what is wrong
        return compiled(
            self.encoder.joined(features).unflatten(0, first.shape), state, initial, first
        )

    def _encode(
        self, features: Tensors, state: State, first: Tensor
    ) -> tuple[Tensor, list[Tensor], State, State]:
        """The core's input [T * B, D], what skips the core, the core's state, and the change's."""
        changes, carried = [], State()
        if self.change:
            x = self.encoder.joined(features).unflatten(0, first.shape)
            change, carried = self.change(x, state, first)
            changes = [change.flatten(0, 1)]
            features = {**features, "change": changes[0]}
            state = {name: part for name, part in state.items() if name not in KEYS}
        x, present = self.encoder(features), []
        if self.skip:
            present = [self.encoder.joined(features), *changes] if self._has_vectors else [x]
        return x, present, state, carried

    def _cores_initial(self, batch: int) -> State:
        return to_device(self.core.initial_state(batch), self.device)

    def _unroll(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        """Through the module's call, so that hooks fire, unless `forward` means something else."""
        is_usual = type(self.core).forward is Core.forward and "forward" not in vars(self.core)
        return (self.core if is_usual else self.core.unroll)(x, state, first)

    def _step(self, x: Tensor, state: State, first: Tensor) -> tuple[Tensor, State]:
        is_acting = not (is_traced() or torch.is_grad_enabled())
        if why_hooked(self.core) or (is_acting and x.is_cpu and isinstance(self.core, BuiltIn)):
            memory, state = self._unroll(x[None], state, first[None])  # which may be a kernel
            return memory[0], state
        initial = network.held(self._cores_initial, len(x)) if is_acting else self._cores_initial(1)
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


@fusable("forward", "step", "as_layers")
class SideBySide(nn.ModuleDict):
    """Networks with memories of their own, run as one. State keys are "<network>/<key>"."""

    @property
    def parts(self) -> dict[str, Network]:
        return {f"{name}/": part for name, part in self.items()}  # type: ignore[misc]

    @property
    def program_input(self) -> Joined:
        return Joined(*(part.encoder for part in self.parts.values()))

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device

    def initial_state(self, batch: int) -> State:
        return {
            prefix + key: value
            for prefix, part in self.parts.items()
            for key, value in part.initial_state(batch).items()
        }

    def forward(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        return self._run_all("__call__", features, state, first)

    def step(self, features: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
        return self._run_all("step", features, state, first)

    def as_layers(self, program: Program, x: int, heads: Collection[str] | None = None) -> None:
        require(why_not_fusable(*self.values()))
        joined = self.program_input
        for program.prefix, part in self.parts.items():
            part.as_layers(program, joined.select(program, x, part.encoder), heads)

    def _run_all(
        self, method: str, features: Tensors, state: State, first: Tensor
    ) -> tuple[Tensors, State]:
        outputs: Tensors = {}
        after: State = {}
        for prefix, part in self.parts.items():
            own_outputs, own = getattr(part, method)(features, own_state(state, prefix), first)
            outputs |= own_outputs
            after |= {prefix + key: value for key, value in own.items()}
        return outputs, after


def own_state(state: State, prefix: str) -> State:
    """That of one of a network's `parts`."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def as_one_program(whole: Network | SideBySide) -> network.Compiled:
    """All of `whole` after its `program_input`; or `NotFusable`."""
    like = torch.empty(0, whole.program_input.joined_size, device=whole.device)
    return network.require(_all_layers, [whole], like)


def _all_layers(whole: Network | SideBySide, program: Program, x: int) -> None:
    program.module(whole, x)


def network_backend(whole: Network | SideBySide) -> str:
    """How a pass over sequences runs, in words."""
    try:
        for part in whole.parts.values():
            as_one_program(part)
    except NotFusable as reason:
        return f"part by part, as {reason}"
    encoders = (part.encoder for part in whole.parts.values())
    has_more = any(type(one) is not Encoder for one in encoders)
    return "compiled" + " after your encoder" * has_more


@fusable("forward")
class Critic(nn.Module):
    """Twin heads that read the memory of a `network` beside an action.

    If that network `is_shared`, it is the actor's, and the critic's own `network` is None.
    An action is few inputs among many, so its weights can start `action_gain` times as large.
    """

    def __init__(
        self,
        network: Network,
        action_size: int,
        sizes: tuple[int, ...],
        activation: str = "relu",
        layer_norm: bool = False,
        is_shared: bool = False,
        action_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.network = None if is_shared else network
        width, gain = network.memory_size + action_size, 0.1 if layer_norm else 1.0
        self.twins = Ensemble(MLP(width, sizes, 1, gain, activation, layer_norm) for _ in "12")
        for twin in self.twins:
            next(twin.parameters()).data[:, network.memory_size :] *= action_gain

    def forward(self, memory: Tensor, action: Tensor) -> Tensor:
        """[T, B, H], [T, B, K] -> both values [2, T, B]."""
        return self.twins(torch.cat([memory, action], -1)).squeeze(-1)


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
        reads_change = settings.observation_change and settings.core != "none"  # it is a memory
        encoder = Encoder(preprocessor, make_mlp, spaces, reads_change)
    elif isinstance(settings.encoder, nn.Module):
        module = copy.deepcopy(settings.encoder) if settings.encoder in taken else settings.encoder
        encoder = UserEncoder(module, spaces, preprocessor, make_mlp)
    else:
        raise RecurlError("encoder must be a torch module: pass an instance, not its class.")
    is_taken = settings.core in taken if isinstance(settings.core, nn.Module) else bool(taken)
    core = make_core(settings, encoder.output_size, duplicate=is_taken)
    made = Network(encoder, core, torch.device(settings.device), settings.skip_connection)
    for name, size in heads.items():
        if name == "action" and (selected := preprocessor.selected):
            sizes = preprocessor.shapes[selected][1], made.memory_size, size
            made.heads[name] = Pointer(selected, *sizes, settings.activation)
            continue
        gain = _output_gain(name, settings)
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


def _output_gain(head: str, settings: Settings) -> float:
    """A policy starts out close to uniform. A critic's random values would pass for rewards."""
    if head == "value" and isinstance(settings, ActorCriticSettings) and settings.bootstrap_steps:
        return 0.05
    return 0.01 if head == "action" else 1.0
