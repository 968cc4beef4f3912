"""Runs a `Program` in one compiled call forward, and one backward.

Its definition is the `forward` of the modules that it describes, which runs wherever `compile`
returns None.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recurl.errors import RecurlError
from recurl.ops import backend, cpu, entities
from recurl.ops.fusion import NotFusable, Watch
from recurl.ops.program import ELU, RELU, SIGMOID, TANH, Layer, Program

Tensors = dict[str, Tensor]
Describe = Callable[..., object]
"""(*modules, program, x): adds layers and outputs to a program, from the position of its input."""

_ACTIVATIONS = {
    RELU: torch.relu,
    SIGMOID: torch.sigmoid,
    TANH: torch.tanh,
    ELU: torch.nn.functional.elu,
}
_LEAST_ROWS = 32  # for fewer, PyTorch runs a few dense layers as quickly
_WRONG_TENSORS = "the kernels take plain float32 tensors on the CPU"
_MOST_SPARE = 3
FEW_ROWS = 4  # for no more, laying the weights out costs more than using them

_held: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar("held", default=None)
# For each module: its programs, or why it has none, for as long as their `Watch` sees no change.
_programs: weakref.WeakKeyDictionary[nn.Module, dict[Any, tuple[Watch, "Compiled | str"]]]
_programs = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def holding_weights(cache: dict[Any, Any]) -> Iterator[None]:
    """Promises that no weight has changed since `cache` was empty, so each is laid out once."""
    token = _held.set(cache)
    try:
        yield
    finally:
        _held.reset(token)


def is_holding_weights() -> bool:
    return _held.get() is not None


def held(make: Callable[..., Any], *arguments: Any) -> Any:
    """`make(*arguments)`; within `holding_weights` and without gradient, made only once."""
    cache = None if torch.is_grad_enabled() else _held.get()
    if cache is None:
        return make(*arguments)
    if (key := (make, *arguments)) not in cache:
        cache[key] = make(*arguments)
    return cache[key]


def compile(
    describe: Describe,
    modules: Sequence[nn.Module],
    *tensors: Tensor,
    even_if_watched: bool = False,
) -> "Compiled | None":
    """What `describe` describes, for an input and states like `tensors`; None if no kernel may."""
    found = _found(describe, modules, tensors, even_if_watched)
    return None if isinstance(found, str) else found


def require(describe: Describe, modules: Sequence[nn.Module], *tensors: Tensor) -> "Compiled":
    """`compile`, but `NotFusable` says why not."""
    if isinstance(found := _found(describe, modules, tensors, False), str):
        raise NotFusable(found)
    return found


def feed_forward(describe: Describe, module: nn.Module, x: Tensor) -> dict[str, Tensor] | None:
    """The outputs [..., size] of a module without memory on x [..., D]; None as for `compile`."""
    if (
        backend.is_traced()
        or x.shape[:-1].numel() < _LEAST_ROWS
        or not (compiled := compile(describe, [module], x))
    ):
        return None
    if x.requires_grad and not all(weight.requires_grad for weight in compiled.weights[:1]):
        x = x.clone()  # a frozen layer of PyTorch's keeps no input, so the caller may change it
    return compiled(x, {}, {}, None)[0]


def _found(
    describe: Describe, modules: Sequence[nn.Module], tensors: Sequence[Tensor], if_watched: bool
) -> "Compiled | str":
    if not backend.accepts(*tensors):
        return _WRONG_TENSORS if backend.available() else "kernels cannot be compiled here"
    if not if_watched and backend.is_watched():
        return "the audit, autocast or a global hook is active"
    return held(_recalled, describe, tensors[0].shape[-1], *modules)


def _recalled(describe: Describe, width: int, *modules: nn.Module) -> "Compiled | str":
    known = _programs.setdefault(modules[0], {})
    key = describe, width, *[(type(module), id(vars(module))) for module in modules]
    if (entry := known.get(key)) and entry[0].is_current():
        return entry[1] or _described(describe, width, modules)
    found, watch = _described(describe, width, modules), Watch(*modules)
    # A weight that PyTorch computes, as in a parametrisation, goes stale with each step.
    if isinstance(found, Compiled) and watch.holds(found.weights):
        found.watch = watch
    known[key] = watch, found if isinstance(found, str) or found.watch else ""
    return found


def _described(describe: Describe, width: int, modules: Sequence[nn.Module]) -> "Compiled | str":
    program = Program(width)
    try:
        describe(*modules, program, 0)
    except NotFusable as reason:
        return str(reason)
    return Compiled(program) if width and backend.accepts(*program.weights) else _WRONG_TENSORS


class Compiled:
    """Gradients reach its weights, the input and both states."""

    def __init__(self, program: Program) -> None:
        self.layout = cpu.network.lay_out(tuple(program.layers))
        self.weights = [weight.contiguous() for weight in program.weights]
        self.prefixes = program.prefixes
        self.watch: Watch | None = None  # if it is kept
        self._spare: dict[Any, Any] = {}

    def is_current(self) -> bool:
        """Whether it still is what its modules compute."""
        return self.watch is not None and self.watch.is_current()

    def borrow(self, key: Any, make: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Memory for a kernel to work in, and the function that gives it back for the next call."""
        if len(self._spare) > _MOST_SPARE:
            self._spare.clear()
        work = self._spare.pop(key, None) or make()
        return work, functools.partial(self._spare.__setitem__, key, work)

    def inputs(self, x: Tensor, state: Tensors, initial: Tensors) -> list[Tensor]:
        """As the kernels take them: the weights, x, the states, and the initial ones."""
        parts = [states[name] for states in (state, initial) for name in self.layout.states]
        return [*self.weights, *[part.contiguous() for part in (x, *parts)]]

    def __call__(
        self, x: Tensor, state: Tensors, initial: Tensors, first: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """x [T, B, D], first [T, B] -> each output [T, B, size], and the last state.

        Without memory, x may have any leading axes.
        """
        layout, inputs = self.layout, self.inputs(x, state, initial)
        first = first.contiguous() if layout.states and first is not None else None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            results = _WithGradient.apply(layout, first, *inputs)
        else:
            packing = int(x.shape[:-1].numel() > FEW_ROWS)
            packed = held(self.packed) if packing and is_holding_weights() else None
            results, _ = cpu.network.forward(layout, inputs, first, packing, packed)
        after = dict(zip(layout.states, results, strict=False))
        return dict(zip(layout.outputs, results[len(after) :], strict=True)), after

    def packed(self) -> Tensor:
        return cpu.network.pack(self.layout, self.weights, 1)


class _WithGradient(torch.autograd.Function):
    """Inputs: the weights, x, the states and the initial ones. Outputs: the states, the others."""

    @staticmethod
    def forward(ctx: Any, layout: Any, first: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, tape = cpu.network.forward(layout, inputs, first, 2)
        ctx.layout, ctx.first = layout, None if first is None else first.clone()
        ctx.shapes = [tensor.shape for tensor in inputs]
        # Saved as tensors, so that autograd frees them and notices a change in place. One head's
        # optimiser may step before another head's backward, though: so theirs go unchecked.
        ctx.unchecked = {i: inputs[i] for i in layout.in_one_head}
        ctx.save_for_backward(tape, *[inputs[i] for i in layout.saved])
        if layout.counters:
            ctx.mark_non_differentiable(*[results[i] for i in layout.counters])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        layout, (tape, *saved) = ctx.layout, ctx.saved_tensors
        known = dict(zip(layout.saved, saved, strict=True)) | ctx.unchecked
        inputs = [known.get(i) for i in range(len(ctx.shapes))]
        if (given := backend.gradients_for_kernel(d_results)) is not None:
            arguments = tape, inputs, ctx.shapes, ctx.first, ctx.needs_input_grad[2:], given
            return None, None, *cpu.network.backward(layout, *arguments)
        if layout.states:
            raise RecurlError(
                "The compiled kernels have no second derivative. For create_graph=True, "
                "unroll with the plain loop: recurl.cores.Core.unroll(core, x, state, first). "
                "For a head's alone, apply network.read to the result of network.remember."
            )
        plain = functools.partial(_in_pytorch, layout.layers)
        return None, None, *backend.plain_backward(plain, inputs, d_results)


def _in_pytorch(layers: tuple[Layer, ...], *inputs: Tensor) -> list[Tensor]:
    """The outputs of a program without memory."""
    weights, values = iter(inputs), [inputs[-1]]
    for layer in layers[1:]:
        x, *others = (values[i] for i in layer.inputs)
        own = [next(weights) for _ in layer.weights]
        if layer.kind == "dense":
            x = torch.nn.functional.linear(x, *own)
        elif layer.kind == "norm":
            x = torch.layer_norm(x, x.shape[-1:], own[0], own[1], layer.epsilon)
        elif layer.kind == "columns":
            x = x.narrow(-1, layer.option, layer.width)
        elif layer.kind == "arrange":
            x = torch.nn.functional.pad(x, (0, 1))[..., layer.places[0]]
        elif layer.kind == "convolution":
            patch, pixels = map(torch.tensor, layer.places)
            x = (x[..., pixels[:, None] + patch] @ own[0].flatten(1).T + own[1]).flatten(-2)
        elif layer.kind == "join":
            x = torch.cat([x, *others], -1)
        elif layer.kind == "pool":
            encode = functools.partial(_dense, own, [layer.option] * 2)
            x = entities.pool(x.unflatten(-1, (layer.elements, -1)), encode)
        elif layer.kind == "point":
            x = _point(layer, own, x, *others)
        elif layer.kind == "dueling":
            x = x + (others[0] - x.mean(-1, keepdim=True))
        is_activated = layer.option and layer.kind in ("dense", "norm", "convolution")
        values.append(_ACTIVATIONS[layer.option](x) if is_activated else x)
    return [x for x, layer in zip(values, layers, strict=True) if layer.kind == "output"]


def _dense(weights: Sequence[Tensor], activations: Sequence[int], x: Tensor) -> Tensor:
    """A layer for each of `activations`, which takes a matrix and a bias."""
    for index, activation in enumerate(activations):
        x = torch.nn.functional.linear(x, *weights[2 * index : 2 * index + 2])
        x = _ACTIVATIONS[activation](x) if activation else x
    return x


def _point(layer: Layer, weights: Sequence[Tensor], rows: Tensor, query: Tensor) -> Tensor:
    def score(x: Tensor) -> Tensor:
        x = _ACTIVATIONS[layer.option](x) if layer.option else x
        return _dense(weights[2:], [layer.option, 0], x)

    key = functools.partial(_dense, weights, [0])
    return entities.point(rows.unflatten(-1, (layer.elements, -1)), query, key, score, layer.width)
