"""PPO's loss, compiled together with the network. `PPO.losses` is its definition."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurl.ops import backend, cpu
from recurl.ops.network import Compiled
from recurl.ops.state import State


class Sequences(NamedTuple):
    """All that the loss reads, [T, B, ...]."""

    x: Tensor  # the program's input
    state: State
    first: Tensor
    valid: Tensor
    action: Tensor
    mask: Tensor | None
    log_prob: Tensor
    advantage: Tensor
    target: Tensor


class Gradient(NamedTuple):
    """It stands in for a loss: `backward` hands each tensor the gradient that was found for it."""

    pairs: list[tuple[Tensor, Tensor]]

    @property
    def is_direct(self) -> bool:
        """Whether the gradients simply become the `grad` of their tensors."""
        tensors = [tensor for tensor, _ in self.pairs]
        return all(map(_takes_directly, tensors)) and len(set(map(id, tensors))) == len(tensors)

    def backward(self) -> None:
        by_autograd = []
        for tensor, gradient in self.pairs:
            if _takes_directly(tensor) and tensor.grad is None:
                tensor.grad = gradient
            else:
                by_autograd.append((tensor, gradient))
        if by_autograd:
            tensors, gradients = zip(*by_autograd, strict=True)
            torch.autograd.backward(tensors, gradients)


def _takes_directly(tensor: Tensor) -> bool:
    return tensor.is_leaf and not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def accepts(compiled: Compiled, parameters: int, log_std: Tensor | None) -> bool:
    """Whether the network ends in an "action" head of so many `parameters` and a "value" head."""
    layers = compiled.layout.layers
    ends = {layer.inputs[0] for layer in layers if layer.kind == "output"}
    return (
        compiled.layout.outputs == {"action": parameters, "value": 1}
        and len(ends - {x for layer in layers if layer.kind != "output" for x in layer.inputs}) == 2
        and (log_std is None or (backend.accepts(log_std) and log_std.shape == (parameters,)))
    )


def on(sequences: Sequences, *arguments: Any) -> Any:
    return cpu.minibatches.ClippedLoss(sequences, *arguments)
