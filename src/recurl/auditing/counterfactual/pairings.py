"""Records, in a replay, each operation of a loss that pairs predictions with targets."""

import itertools
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from recurl.auditing import sites
from recurl.auditing.probes.broadcasts import ARITHMETIC, LOSSES
from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Graph, Node
from recurl.auditing.probes.operations import Labels, without_noise
from recurl.auditing.sites import Site

Key = tuple[Any, ...]
"""One operand of one operation in the program's code. It is the same in every replay."""
Shape = tuple[int, ...]
ELEMENTS = 20_000
"""Of a larger operation, a sample is kept."""
STATISTICS_KEPT = 8
LINES_KEPT = 3
_DIFFERENCES = {"sub", "rsub", "subtract"} | LOSSES
_PAIRING = ARITHMETIC | LOSSES | {"dot"}
_WRITING = {"tensor", "as_tensor", "__setitem__", "where", "cumsum", "matmul"}


class Operation(NamedTuple):
    name: str
    stack: tuple[Site, ...]
    target_from: tuple[Site, ...]
    has_constant_target: bool
    """Else both operands have a graph, and either may be the prediction."""
    stretches_prediction: bool
    heads: frozenset[Shape] = frozenset()
    """The shapes of the weights of the last layers behind the prediction."""
    after: frozenset[Key] = frozenset()
    """The pairings between those layers and this one."""


class Pairs(NamedTuple):
    prediction: ndarray  # [n]
    target: ndarray  # [n]
    live: ndarray  # [n]: the loss gives this pair gradient. Only the control replay measures it.


@dataclass
class Pass:
    """One backward pass, and the statistics that were taken since the last."""

    answers_used: int
    pairs: dict[Key, Pairs] = field(default_factory=dict)
    operations: dict[Key, Operation] = field(default_factory=dict)
    statistics: list[tuple[Key, Site, ndarray]] = field(default_factory=list)


Record = list[Pass]
"""All that one replay reports."""


class Pairings(TorchFunctionMode):
    """Layers with `silenced` weight shapes give zeros, and the `shifted` statistic is falsified."""

    def __init__(self, is_control: bool, silenced: Collection[Shape], shifted: Key | None) -> None:
        super().__init__()
        self._is_control, self._silenced, self._shifted = is_control, silenced, shifted
        self._gain = 1.0
        self._written_at: Labels[tuple[Site, ...]] = Labels()
        self._statistics: list[tuple[Key, Site, ndarray]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        args, kwargs = without_noise(name, args, kwargs or {})
        operands = args[:2] if name.strip("_") in _PAIRING and torch.is_grad_enabled() else ()
        learned = [isinstance(x, Tensor) and x.grad_fn is not None for x in operands]
        wanted = sum(learned) == 1 or (any(learned) and name.strip("_") in _DIFFERENCES)
        values = [_numbers(x) for x in operands] if wanted else []  # now: it may work in place
        result = func(*args, **kwargs)
        if name in ("linear", "embedding") and len(args) > 1:
            result = result * (0 if args[1].shape in self._silenced else self._gain)
            if result.grad_fn is not None:
                result.grad_fn.metadata["layer"] = tuple(args[1].shape)
        elif name in ("mean", "std", "var") and _is_table(args[0]):
            result = self._statistic(name, args[0], result)
        elif len(values) == 2 and isinstance(result, Tensor) and result.grad_fn is not None:
            self._pair(name.strip("_"), operands, learned, values, result.grad_fn)
        if self._is_control:
            self._trace_writing(name, args, result)
        return result

    def set_moment(self, answers_used: int) -> None:
        """Layers get a gain that differs from one env step to the next, as if they were learning.

        With weights that stand still PPO's ratio is 1 for any observation, and tells no step.
        """
        self._gain = 1 + 0.05 * (answers_used * 0.618 % 1)

    def read(self, graph: Graph, losses: list[Tensor], answers_used: int) -> Pass:
        found = Pass(answers_used, statistics=self._statistics[:STATISTICS_KEPT])
        self._statistics = []
        nodes = [node for node in graph.nodes if "pairs" in node.metadata]
        gradients: Any = [None] * len(nodes)
        if self._is_control:
            edges = [GradientEdge(node, 0) for node in nodes]
            gradients = differentiate(losses, edges, [torch.ones_like(loss) for loss in losses])
        parts: dict[Key, list[list[ndarray]]] = {}
        for node, gradient in zip(nodes, gradients, strict=True):
            live = np.False_ if gradient is None else (gradient != 0).numpy()
            for key, operation, prediction, target in node.metadata["pairs"]:
                arrays = np.broadcast_arrays(prediction, target, live)
                kept = slice(None) if arrays[0].size <= ELEMENTS else _sample(arrays[0].size)
                parts.setdefault(key, []).append([array.flat[kept] for array in arrays])
                if self._is_control and key not in found.operations:
                    found.operations[key] = _with_origins(operation, node)
        for key, rows in parts.items():
            found.pairs[key] = Pairs(*map(np.concatenate, zip(*rows, strict=True)))
        return found

    def _pair(self, name: str, operands: Any, learned: Any, values: Any, node: Node) -> None:
        if any(value is None for value in values):
            return
        place, node.metadata["pairs"] = _place(), []
        for side in np.flatnonzero(learned).tolist():
            prediction, target, operation = values[side], values[1 - side], None
            if self._is_control:
                stretches = np.broadcast(prediction, target).size > prediction.size
                made = self._written_at.get(operands[1 - side]) or ()
                operation = Operation(name, sites.stack(3), made, not all(learned), stretches)
            node.metadata["pairs"].append(((*place, name, side), operation, prediction, target))

    def _statistic(self, name: str, values: Tensor, result: Tensor) -> Tensor:
        key = (*_place(), name)
        self._statistics.append((key, sites.here(), values.float().numpy().copy()))
        return 2 * result + 1 if key == self._shifted else result

    def _trace_writing(self, name: str, args: Any, result: Any) -> None:
        """Lines that combine whole tensors make a target. Others only scale or move it."""
        out = args[0] if name == "__setitem__" else result
        if not isinstance(out, Tensor) or not out.is_floating_point():
            return
        flat = [x for arg in args for x in (arg[:1] if isinstance(arg, list | tuple) else [arg])]
        inputs = [x for x in flat if isinstance(x, Tensor) and x.is_floating_point()]
        inputs = [x for x in inputs if x.numel() > 1 or out.numel() == 1 or name == "stack"]
        lines = max(self._written_at.among(inputs), key=len, default=())
        if name in _WRITING or (name.strip("_") in ARITHMETIC and len(inputs) > 1):
            lines = tuple(dict.fromkeys((sites.here(), *lines)))[:LINES_KEPT]
        self._written_at[out] = lines


def _numbers(operand: Any) -> ndarray | None:
    if type(operand) in (Tensor, torch.nn.Parameter):
        return operand.detach().cpu().double().numpy().copy()
    return np.array(operand, float) if isinstance(operand, int | float | np.number) else None


def _is_table(values: Any) -> bool:
    plain = type(values) is Tensor and not values.requires_grad and values.is_floating_point()
    return plain and sum(size > 1 for size in values.shape) == 2 and values.numel() <= ELEMENTS


def _place() -> Key:
    """The instructions that are running in the nearest frames, as one helper may serve several."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(3)), 4)
    return tuple((frame.f_code.co_filename, line, frame.f_lasti) for frame, line in frames)


def _sample(size: int) -> Any:
    return np.random.default_rng(0).integers(size, size=ELEMENTS)


def _with_origins(operation: Operation, own: Node) -> Operation:
    shapes, pending, seen = set(), [own], {own}
    while pending:
        if "layer" in (node := pending.pop()).metadata:
            shapes.add(node.metadata["layer"])
        else:
            sources = {source for source, _ in node.next_functions if source is not None} - seen
            pending += sources
            seen |= sources
    keys = (key for node in seen - {own} for key, *_ in node.metadata.get("pairs", ()))
    return operation._replace(heads=frozenset(shapes), after=frozenset(keys))
