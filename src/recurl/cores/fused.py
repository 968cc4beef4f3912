"""The compiled back end: the kernels of `kernels.recurrent`, joined to autograd and to acting."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recurl.cores.base import FrozenStep, State
from recurl.cores.first_order import first_order_only
from recurl.kernels.recurrent import Layer, Tape

_SAVED = 1 + len(Tape._fields)  # tensors that a layer keeps for backward: its input, and the tape


def unroll(
    rnn: nn.RNNBase, x: Tensor, state: State, initial: State, first: Tensor
) -> tuple[Tensor, State]:
    """`Core.unroll` with one kernel call a layer. States are [B, layers, H]."""
    parts = [*(state[name] for name in initial), *initial.values()]
    weights = [weight for layer in rnn.all_weights for weight in layer]
    outputs, *after = _Unroll.apply(rnn.mode, len(initial), first, x, *parts, *weights)
    return outputs, dict(zip(initial, after, strict=True))


def freeze(rnn: nn.RNNBase, initial_state: Callable[[int], State]) -> FrozenStep:
    """`Core.freeze`: the same kernels on one step, with the weights laid out once."""
    layers = [Layer(rnn.mode, *map(_array, weights)) for weights in rnn.all_weights]

    @functools.cache
    def prepare(batch: int) -> tuple[list[str], list[Callable[..., ndarray]]]:
        initial = initial_state(batch)
        fresh = _join(initial.values())
        return list(initial), [layer.stepper(fresh[:, i]) for i, layer in enumerate(layers)]

    def step(x: ndarray, state: State, first: ndarray) -> tuple[ndarray, State]:
        names, steppers = prepare(len(x))
        joined = _join([state[name] for name in names])
        for index, stepper in enumerate(steppers):
            x = stepper(x, first, joined[:, index])
        return x, dict(zip(names, _split(joined, len(names)), strict=True))

    return step


def _array(tensor: Tensor) -> ndarray:
    return tensor.numpy(force=True)


def _tensor(array: ndarray | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)


def _join(parts: Iterable[Tensor]) -> ndarray:
    """A state's parts [B, layers, H] as one new array, in the order that the kernels keep."""
    return np.ascontiguousarray(np.concatenate([part.numpy(force=True) for part in parts], -1))


def _split(joined: ndarray, parts: int) -> list[Tensor]:
    H = joined.shape[-1] // parts
    return [torch.from_numpy(joined[..., i * H : (i + 1) * H]) for i in range(parts)]


def _group(flat: Sequence[Any], parts: int, depth: int) -> tuple[Any, Any, list[Any]]:
    """`_Unroll`'s `tensors` -> the state's parts, the initial state's, each layer's weights."""
    each = (len(flat) - 2 * parts) // depth
    weights = [flat[at : at + each] for at in range(2 * parts, len(flat), each)]
    return flat[:parts], flat[parts : 2 * parts], weights


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mode: str, parts: int, first: Tensor, x: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        before, fresh, weights = _group(tensors, parts, depth=tensors[0].shape[1])
        state, initial, saved = _join(before), _join(fresh), []
        ctx.layers = [Layer(mode, *map(_array, own)) for own in weights]
        for index, layer in enumerate(ctx.layers):
            outputs, state[:, index], tape = layer.forward(
                _array(x), _array(first), state[:, index], initial[:, index]
            )
            saved += [x, *map(torch.from_numpy, tape)]
            x = torch.from_numpy(outputs)
        # Saved as tensors, so that autograd frees them and notices an in-place change.
        ctx.save_for_backward(*saved, *tensors[2 * parts :])
        return x, *_split(state, parts)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_outputs: Tensor, *d_after: Tensor) -> tuple[Tensor | None, ...]:
        saved, parts, needs_x = ctx.saved_tensors, len(d_after), ctx.needs_input_grad[3]
        *needs_states, needs_weights = _group(ctx.needs_input_grad[4:], parts, len(ctx.layers))
        d_x, d_state = _array(d_outputs), _join(d_after)
        d_initial = np.empty_like(d_state)
        d_weights: list[ndarray | None] = []
        for index, layer in reversed(list(enumerate(ctx.layers))):
            x, *tape = map(_array, saved[index * _SAVED : (index + 1) * _SAVED])
            needed = (needs_x or index > 0, True, True, *needs_weights[index])
            d_x, d_state[:, index], d_initial[:, index], *own = layer.backward(
                x, Tape(*tape), d_x, d_state[:, index], needed
            )
            d_weights[:0] = own
        d_states: list[Any] = [None] * (2 * parts)
        if any(map(any, needs_states)):
            d_states = _split(d_state, parts) + _split(d_initial, parts)
        return None, None, None, _tensor(d_x), *d_states, *map(_tensor, d_weights)
