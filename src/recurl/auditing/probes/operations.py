"""Sees every tensor operation: which line made each node, and which parameters are used."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recurl.auditing import sites
from recurl.auditing.probes.graph import Node, Origin
from recurl.auditing.probes.patches import Patches
from recurl.auditing.trace import Trace

Label = TypeVar("Label")
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
SEQUENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
NOISY = _DROPOUTS | {"batch_norm"}


class Observer(Protocol):
    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        """Called for each tensor that an operation returns or writes to."""


class Labels(Generic[Label]):
    """A label for each of some tensors. It dies with the tensor, and is never saved with it."""

    def __init__(self) -> None:
        self._labels: dict[int, tuple[weakref.ref[Tensor], Label]] = {}

    def __bool__(self) -> bool:
        return bool(self._labels)

    def __setitem__(self, tensor: Tensor, label: Label) -> None:
        key, labels = id(tensor), self._labels
        labels[key] = weakref.ref(tensor, lambda _: labels.pop(key, None)), label

    def get(self, tensor: Tensor) -> Label | None:
        entry = self._labels.get(id(tensor))
        return None if entry is None else entry[1]

    def among(self, tensors: list[Tensor]) -> list[Label]:
        return [self._labels[id(tensor)][1] for tensor in tensors if id(tensor) in self._labels]


class OperationProbe(TorchFunctionMode):
    """Stamps each new autograd node with its `Origin`, and shows each result to the observers.

    While the trace records, dropout is off and batch norm uses its running statistics: the
    learner's inputs must equal the actor's.
    """

    def __init__(self, trace: Trace, patches: Patches) -> None:
        super().__init__()
        self._trace, self._patches = trace, patches
        self.observers: list[Observer] = []
        self.paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        noise = ""
        if self._trace.recording:
            noise = _noise_in(name, args, kwargs)
            args, kwargs = without_noise(name, args, kwargs)
        result = func(*args, **kwargs)
        if noise and (node := node_of(result[0] if isinstance(result, tuple) else result)):
            node.metadata["noise"] = noise, sites.here()
        written = args[0] if name == "__setitem__" else result
        if isinstance(written, Tensor | tuple) and not self.paused and self._patches.active:
            if name == "__get__":
                name = getattr(func.__self__, "__name__", name)  # type: ignore[attr-defined]
            if not torch._C._are_functorch_transforms_active():
                with self._patches.measuring(f"the operation {name}"):
                    self._observe(name, args, kwargs, written)
        return result

    def _observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = list(_plain_tensors((*args, *kwargs.values())))
        made = None
        for out in _plain_tensors((result,)):
            node = node_of(out)
            if node is not None and "origin" not in node.metadata:
                made = made or Origin(name, sites.stack(2), self._trace.ticks, self._trace.updates)
                node.metadata["origin"] = made
            for observer in self.observers:
                observer.observe(name, (*args, *kwargs.values()), inputs, out)


def without_noise(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An operation's arguments with dropout off, and batch norm on its running statistics."""
    has_statistics = name == "batch_norm" and args[1] is not None
    if (name in _DROPOUTS or has_statistics) and "training" in kwargs:
        return args, {**kwargs, "training": False}
    if name in SEQUENCES:
        return tuple(0.0 if isinstance(arg, float) else arg for arg in args), kwargs
    return args, kwargs


def _noise_in(name: str, args: Any, kwargs: dict[str, Any]) -> str:
    """What `without_noise` is about to turn off, in words."""
    if name in NOISY and kwargs.get("training") and kwargs.get("p", 1):
        return "batch norm" if name == "batch_norm" else "dropout"
    if name in SEQUENCES and (at := next((i for i, x in enumerate(args) if type(x) is float), 0)):
        layers, rate, is_training = args[at - 1 : at + 2]
        return "dropout" if layers > 1 and rate and is_training else ""
    return ""


def is_discount(value: Any) -> bool:
    """Whether a factor looks like gamma, perhaps times a mask."""
    if type(value) is Tensor and not value.requires_grad and value.is_floating_point():
        return value.numel() > 0 and bool(value.min() >= 0) and 0.8 <= float(value.max()) < 1
    return isinstance(value, float) and 0.8 <= value < 1


def node_of(tensor: Tensor) -> Node:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made under no_grad, whose base has changed since
        return None


def _plain_tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (Tensor, nn.Parameter):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | slice):
            yield from _plain_tensors(value)
