"""A stack of Linear and ReLU layers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl import kernels
from recurl.operators.fallback import arrays_for_backward, can_use_kernel, plain_backward

_LEAST_ROWS = 32  # for fewer, laying the weights out costs more than using them


class Dense(NamedTuple):
    """y = x @ weight.T + bias, and then max(y, 0) if `relu`."""

    weight: Tensor
    bias: Tensor
    relu: bool = False


def dense_stack(x: Tensor, layers: Sequence[Dense]) -> Tensor:
    """x [..., D] through one or more `layers`."""
    relus = [layer.relu for layer in layers]
    weights = [tensor for layer in layers for tensor in layer[:2]]
    if (
        can_use_kernel(x, *weights)
        and x.layout is torch.strided
        and x.shape[-1] == weights[0].shape[1]  # or PyTorch will say what is wrong
        and x.numel() >= _LEAST_ROWS * x.shape[-1] > 0
        and (not torch.is_grad_enabled() or all(weight.requires_grad for weight in weights))
    ):
        return _Compiled.apply(relus, x, *weights)
    return _plain(relus, x, *weights)


def _plain(relus: list[bool], x: Tensor, *weights: Tensor) -> Tensor:
    for relu, weight, bias in zip(relus, weights[::2], weights[1::2], strict=True):
        x = torch.nn.functional.linear(x, weight, bias)
        x = x.relu() if relu else x
    return x


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relus: list[bool], x: Tensor, *weights: Tensor) -> Tensor:
        *leading, width = x.shape
        rows, values = x.numpy(force=True).reshape(-1, width), [x]
        for relu, weight, bias in zip(relus, weights[::2], weights[1::2], strict=True):
            rows = kernels.dense.forward(rows, weight.numpy(), bias.numpy(), relu)
            values.append(torch.from_numpy(rows.reshape(*leading, -1)))
        ctx.relus = relus
        # An output without a ReLU is not needed again, and so may be changed in place.
        ctx.save_for_backward(*weights, *(values if relus[-1] else values[:-1]))
        return values[-1]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        relus, saved = ctx.relus, ctx.saved_tensors
        weights, values = saved[: 2 * len(relus)], saved[2 * len(relus) :]
        if (arrays := arrays_for_backward([d_output])) is None:
            plain = functools.partial(_plain, relus)
            return None, *plain_backward(plain, [values[0], *weights], [d_output])

        d_y, *rows = (
            array.reshape(-1, array.shape[-1])
            for array in (*arrays, *(value.numpy(force=True) for value in values))
        )
        d_weights: list[Tensor] = []
        for i in reversed(range(len(relus))):
            d_y = kernels.dense.through_relu(d_y, rows[i + 1]) if relus[i] else d_y
            d_weights[:0] = map(torch.from_numpy, kernels.dense.weight_gradients(d_y, rows[i]))
            if i == 0 and not ctx.needs_input_grad[1]:
                return None, None, *d_weights
            d_y = kernels.matmul.Packed(weights[2 * i].numpy())(d_y)
        return None, torch.from_numpy(d_y.reshape(values[0].shape)), *d_weights
