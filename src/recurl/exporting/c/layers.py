"""A network's `Program` as C: a call into `kernels.c` for each layer, and its weights."""

import copy
import itertools
import textwrap
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import nn

from recurl.errors import RecurlError
from recurl.networks.encoders import Encoder
from recurl.networks.network import Network
from recurl.ops import program as kinds
from recurl.ops.delta import EPSILON
from recurl.ops.fusion import NotFusable, why_hooked
from recurl.ops.program import Layer, Program

_FUSED = {kinds.RELU: "relu", kinds.SIGMOID: "sigmoid", kinds.TANH: "tanh", kinds.ELU: "elu"}
_ACTIVATIONS = {
    repr(module): name
    for name, module in dict(
        relu=nn.ReLU(),
        leaky_relu=nn.LeakyReLU(),
        elu=nn.ELU(),
        gelu=nn.GELU(),
        silu=nn.SiLU(),
        sigmoid=nn.Sigmoid(),
        tanh=nn.Tanh(),
    ).items()
}
_BLOCK = 8  # outputs that `dense` sums at once
_LARGEST = np.finfo(np.float32).max


def unsupported(what: str) -> RecurlError:
    return RecurlError(f"The C export has no code for {what}. Export to a name that ends in .onnx.")


def literal(value: ArrayLike) -> str:
    return f"{np.float32(np.clip(value, -_LARGEST, _LARGEST))!s}f"


class Pointer(NamedTuple):
    array: str
    offset: int = 0

    def plus(self, offset: int) -> "Pointer":
        return Pointer(self.array, self.offset + int(offset))

    def __str__(self) -> str:
        return f"{self.array} + {self.offset}" if self.offset else self.array

    @property
    def entry(self) -> str:
        return f"{self.array}[{self.offset}]"


class Code:
    """The statements of a step and of a reset, with their constants, stack and state."""

    def __init__(self) -> None:
        self.step: list[str] = []
        self.reset: list[str] = []
        self.tables: list[str] = []
        self.work_size = self.memory_size = 0
        self._in_use: dict[int, int] = {}  # of `work`: where each part starts, and its size

    def call(self, function: str, *arguments: object) -> None:
        self.step.append(call(function, *arguments) + ";")

    def table(self, name: str, values: ArrayLike) -> Pointer:
        self.tables.append(table(name := f"{name}_{len(self.tables)}", values))
        return Pointer(name)

    def take(self, size: int) -> Pointer:
        """Floats on the stack, in the first gap that is wide enough."""
        at = 0
        for start, taken in sorted(self._in_use.items()):
            if start - at >= size:
                break
            at = start + taken
        self._in_use[at], self.work_size = size, max(self.work_size, at + size)
        return Pointer("work", at)

    def release(self, pointer: Pointer) -> None:
        if pointer.array == "work":
            del self._in_use[pointer.offset]

    def keep(self, initial: ndarray) -> Pointer:
        """Floats in the state, which a reset sets to `initial`. The zeros at its end are free."""
        pointer = Pointer("state->memory", self.memory_size)
        self.memory_size += initial.size
        if len(values := np.trim_zeros(initial.ravel(), "b")):
            source = self.table("initial", values)
            self.reset.append(call("copy", pointer, source, len(values)) + ";")
        return pointer


def call(function: str, *arguments: object) -> str:
    texts = (literal(x) if isinstance(x, float | np.floating) else str(x) for x in arguments)
    return f"{function}({', '.join(texts)})"


def table(name: str, values: ArrayLike) -> str:
    flat = np.ravel(values).astype(np.float32)
    if not np.isfinite(flat).all():
        raise RecurlError("The agent's weights or statistics are not all finite.")
    texts = ", ".join(f"{text}f" for text in flat.astype(str).tolist())
    lines = textwrap.indent(textwrap.fill(texts, 96, break_on_hyphens=False), "    ")
    return f"static const float {name}[{flat.size}] = {{\n{lines}\n}};"


class _Described(Program):
    """Takes every activation that the settings offer, and names a module that it cannot take."""

    def module(self, module: nn.Module, x: int) -> int:
        if why_hooked(module):
            raise unsupported(f"the hook on {type(module).__name__}")
        if type(module).__module__.startswith("torch.") and repr(module) in _ACTIVATIONS:
            return self.add(
                Layer("activation", (x,), self.width(x), name=_ACTIVATIONS[repr(module)])
            )
        try:
            return super().module(module, x)
        except NotFusable:
            raise unsupported(f"the module {_name(module)}") from None


def _name(module: nn.Module) -> str:
    return type(getattr(module, "module", module)).__name__  # the user's, not its adapter


def encoder_of(network: Network) -> Encoder:
    if type(encoder := network.encoder) is not Encoder:
        raise unsupported(f"the encoder {_name(encoder)}")
    if encoder.images:
        raise unsupported(f"the CNN that reads {encoder.images[0]}")
    return encoder


@torch.no_grad()
def add_network(code: Code, network: Network, x: Pointer) -> Pointer:
    """From the encoder's joined features at `x` to the output of the "action" head."""
    network = copy.deepcopy(network).cpu()
    network.heads = nn.ModuleDict({"action": network.heads["action"]})
    program = _Described(encoder_of(network).joined_size)
    program.module(network, 0)
    initial = {name: x[0].numpy(force=True) for name, x in network.initial_state(1).items()}
    last_use = {source: at for at, layer in enumerate(program.layers) for source in layer.inputs}
    weights, places = (weight.numpy(force=True) for weight in program.weights), [x]
    for at, layer in enumerate(program.layers[1:], 1):
        if layer.kind == "output":
            return places[layer.inputs[0]]
        own = [next(weights) for _ in layer.weights]
        states = [initial[s.name].ravel()[s.start : s.start + s.width] for s in layer.states]
        inputs = [(places[source], program.width(source)) for source in layer.inputs]
        places.append(_add_layer(code, layer, inputs, own, states))
        for source in {source for source in layer.inputs if last_use[source] == at}:
            code.release(places[source])
    raise AssertionError("a network ends in an output")


def _add_layer(
    code: Code,
    layer: Layer,
    inputs: list[tuple[Pointer, int]],
    weights: list[ndarray],
    states: list[ndarray],
) -> Pointer:
    """Where its output lies. `inputs` have their widths, and `states` are the initial ones."""
    x, n = [pointer for pointer, _ in inputs], layer.width
    if layer.kind in ("recurrent", "blend", "rotation"):  # their output is their state
        kept = [code.keep(state) for state in states]
        if layer.kind == "blend":
            code.call("blend", *kept, *x, n)
        elif layer.kind == "rotation":
            code.call("rotation", *kept, *x, code.table("factors", _factors(*weights)), n // 2)
        else:
            _add_dense(code, from_h := code.take(len(weights[1])), kept[0], *weights)
            cell = {kinds.GRU: "gru", kinds.LSTM: "lstm"}.get(layer.option, "rnn")
            code.call(f"{cell}_cell", *kept, *x, from_h, n)
            if cell == "rnn":
                code.call(
                    "apply_relu" if layer.option == kinds.RNN_RELU else "apply_tanh", *kept, n
                )
            code.release(from_h)
        return kept[0]

    y = code.take(n)
    match layer.kind:
        case "dense":
            _add_dense(code, y, x[0], *weights)
        case "activation":
            code.call("copy", y, *x, n)
            code.call(f"apply_{layer.name}", y, n)
        case "norm":
            code.call("layer_norm", y, *x, code.table("norm", weights), layer.epsilon, n)
        case "gated" | "dueling":
            code.call(layer.kind, y, *x, n)
        case "join":
            code.call("copy", y, *inputs[0])
            code.call("copy", y.plus(inputs[0][1]), *inputs[1])
        case "columns":
            code.call("copy", y, x[0].plus(layer.option), n)
        case "pool" | "point":
            _add_for_elements(code, y, layer, x, weights)
        case "delay":
            code.call("copy", y, before := code.keep(states[0]), n)
            code.call("copy", before, *x, n)
        case "change":
            before, gain = code.keep(np.concatenate(states)), code.table("gain", weights[0])
            code.call("change", y, before, *x, gain, kinds.CHANGE_LIMIT, n)
        case "delta":
            heads, depth = layer.option, n // layer.option
            matrix = code.keep(states[0].reshape(heads, depth, depth).swapaxes(1, 2))
            code.call("delta_rule", y, matrix, *x, EPSILON, heads, depth)
        case "attention":
            steps, length = states[0].reshape(2 * n, -1).T, int(states[1][0])  # the oldest first
            ring = np.roll(steps, length, 0).ravel()
            cache = code.keep(np.concatenate([[length, length % len(steps)], ring]))
            places, heads = code.table("places", weights[0].T[::-1]), layer.option
            code.call("attention", y, cache, *x, places, heads, n // heads, len(steps))
        case _:
            raise unsupported(f"layers of the kind {layer.kind}")
    if layer.option and layer.kind in ("dense", "norm"):
        code.call(f"apply_{_FUSED[layer.option]}", y, n)
    return y


def _factors(nu: ndarray, theta: ndarray) -> ndarray:
    """LRU's l in its two parts, and sqrt(1 - |l|^2)."""
    rate, angle = np.exp(nu), np.exp(theta)
    decay = np.exp(-rate) * [np.cos(angle), np.sin(angle)]
    return np.vstack([decay, np.sqrt(-np.expm1(-2 * rate))])


def _add_for_elements(
    code: Code, y: Pointer, layer: Layer, x: list[Pointer], weights: list[ndarray]
) -> None:
    """A loop over the list `x[0]`, which takes each element through the layer's dense ones."""
    pools, size = layer.kind == "pool", weights[0].shape[1]
    most = layer.elements if pools else min(layer.elements, layer.width)
    slots = [code.take(width) for width in (size, *map(len, weights[1::2]))]
    flag = f"{x[0].offset} + i * {size + 1}"
    code.call("fill", y, 0.0, layer.width)
    loop = len(code.step)
    is_absent = f"if ({x[0].array}[{flag}] <= 0.5f)"
    code.call("copy", slots[0], f"{x[0].array} + {flag} + 1", size)
    code.step.append(f"{is_absent} {'continue' if pools else call('fill', slots[0], 0.0, size)};")
    for k, (before, after) in enumerate(itertools.pairwise(slots)):
        weight, bias = weights[2 * k : 2 * k + 2]
        _add_dense(code, after, before, weight, bias)
        if k == 0 and not pools:
            code.call("add_to", after, x[1], len(bias))
        if k < 2 and layer.option:
            code.call(f"apply_{_FUSED[layer.option]}", after, len(bias))
    if pools:
        code.call("pool_add", y, slots[-1], layer.width // 2)
    else:
        code.step.append(f"{y.array}[{y.offset} + i] = {slots[-1].entry};")
    body = [f"    {line}" for line in code.step[loop:]]
    code.step[loop:] = [f"for (long i = 0; i < {most}; i++) {{", *body, "}"]
    if pools:
        code.call("pool_finish", y, layer.width // 2)
    for slot in slots:
        code.release(slot)


def _add_dense(code: Code, y: Pointer, x: Pointer, weight: ndarray, bias: ndarray) -> None:
    rows = np.column_stack([bias, weight])
    whole = len(rows) - len(rows) % _BLOCK
    blocks = rows[:whole].reshape(-1, _BLOCK, rows.shape[1]).swapaxes(1, 2)
    laid_out = np.concatenate([blocks.ravel(), rows[whole:].ravel()])
    code.call("dense", y, x, code.table("weights", laid_out), *weight.shape)
