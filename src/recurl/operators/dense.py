"""Stacks of Linear and ReLU layers that all read one input, as a network's heads do."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl import kernels
from recurl.operators.fallback import can_compile, differentiable_gradients

_LEAST_ROWS = 32  # for fewer, laying the weights out costs more than using them

Plan = list[list[bool]]
"""For each stack and each of its layers, whether a ReLU follows."""


class Dense(NamedTuple):
    """y = x @ weight.T + bias, and then max(y, 0) if `relu`."""

    weight: Tensor
    bias: Tensor
    relu: bool = False


def dense_stacks(x: Tensor, stacks: Sequence[Sequence[Dense]]) -> Sequence[Tensor]:
    """x [..., D] -> each stack's output [..., size]. No stack is empty."""
    plan = [[layer.relu for layer in stack] for stack in stacks]
    weights = [tensor for stack in stacks for layer in stack for tensor in layer[:2]]
    width = x.shape[-1]
    fits = all(stack[0].weight.shape[1] == width for stack in stacks)  # else PyTorch's error
    if fits and x.numel() >= _LEAST_ROWS * width > 0 and can_compile(x, *weights):
        return _Compiled.apply(plan, x, *weights)
    return _plain(plan, x, *weights)


def _plain(plan: Plan, x: Tensor, *weights: Tensor) -> list[Tensor]:
    outputs, unused = [], iter(weights)
    for stack in plan:
        y = x
        for relu in stack:
            y = torch.nn.functional.linear(y, next(unused), next(unused))
            y = y.relu() if relu else y
        outputs.append(y)
    return outputs


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        *leading, width = x.shape
        rows, unused = x.numpy().reshape(-1, width), (weight.numpy() for weight in weights)
        outputs, activations = [], []
        for stack in plan:
            y = rows
            for depth, relu in enumerate(stack, 1):
                y = kernels.dense.forward(y, next(unused), next(unused), relu)
                output = torch.from_numpy(y.reshape(*leading, -1))
                # A plain output is not needed again, and may be changed in place.
                activations.append(output if relu or depth < len(stack) else None)
            outputs.append(output)
        ctx.plan = plan
        ctx.set_materialize_grads(False)  # a head that no loss reads gets no gradient, not zeros
        ctx.save_for_backward(x, *weights, *activations)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        dense, Packed = kernels.dense, kernels.matmul.Packed
        needs_x, *needed = ctx.needs_input_grad[1:]
        x, *saved = ctx.saved_tensors
        weights, activations = saved[: len(needed)], saved[len(needed) :]
        if torch.is_grad_enabled():
            plain = functools.partial(_plain, ctx.plan)
            return None, *differentiable_gradients(plain, [x, *weights], d_outputs)

        rows, *ys = map(_rows, (x, *activations))
        d_weights: list[Tensor | None] = [None] * len(weights)
        d_x, end = None, 0
        for stack, d_output in zip(ctx.plan, d_outputs, strict=True):
            begin, end = end, end + len(stack)
            if d_output is None:
                continue
            d_y = _rows(d_output)
            for i in reversed(range(begin, end)):
                d_y = dense.through_relu(d_y, ys[i]) if stack[i - begin] else d_y
                if needed[2 * i] or needed[2 * i + 1]:
                    gradients = dense.weight_gradients(d_y, ys[i - 1] if i > begin else rows)
                    d_weights[2 * i : 2 * i + 2] = map(torch.from_numpy, gradients)
                if i > begin:
                    d_y = Packed(weights[2 * i].numpy())(d_y)
                elif needs_x:
                    d_x = Packed(weights[2 * i].numpy())(d_y, onto=d_x)
        return None, None if d_x is None else torch.from_numpy(d_x.reshape(x.shape)), *d_weights


def _rows(x: Tensor | None) -> Any:
    return None if x is None else x.numpy().reshape(-1, x.shape[-1])
