"""Records, in a replay, each operation of a loss that pairs predictions with targets."""

import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from recurl.auditing import sites
from recurl.auditing.counterfactual.interventions import (
    RECURRENT,
    HeldStatistics,
    Statistics,
    without_memory,
)
from recurl.auditing.probes.broadcasts import ARITHMETIC, LOSSES
from recurl.auditing.probes.gradients import differentiate
from recurl.auditing.probes.graph import Graph, Node
from recurl.auditing.probes.operations import NOISY, Labels, is_discount, without_noise
from recurl.auditing.sites import Site

Key = tuple[Any, ...]
"""One operand of one operation in the program's code. It is the same in every replay."""
Shape = tuple[int, ...]
ELEMENTS = 20_000
"""Of a larger operation, a sample is kept."""
STATISTICS_KEPT = 8
LINES_KEPT = 3
READS_KEPT = 64
_DIFFERENCES = {"sub", "rsub", "subtract"} | LOSSES
_SOFT_TARGETS = {"cross_entropy", "kl_div", "binary_cross_entropy_with_logits"}
_PAIRING = ARITHMETIC | LOSSES | _SOFT_TARGETS | {"dot"}
_REORDERING = {"T", "t", "transpose", "permute", "swapaxes", "roll", "flip"}
_LAYERS = {"linear", "embedding", "conv1d", "conv2d"} | RECURRENT
_OF_INTEREST = _PAIRING | _LAYERS | NOISY | {"mean", "std", "var"}
_WRITING = {"tensor", "as_tensor", "__setitem__", "where", "cumsum", "matmul"}


class History(NamedTuple):
    """The lines that made a tensor."""

    combined: tuple[Site, ...] = ()
    """The latest that combined whole tensors. Others only scale or move one."""
    discounted: Site | None = None
    """The first that multiplied by something like a discount."""
    reordered: Site | None = None


class Operation(NamedTuple):
    name: str
    stack: tuple[Site, ...]
    target: History
    has_clear_target: bool
    """It is a constant, or a bootstrap. Else either operand may be the prediction."""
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
    number: int = 0
    losses: list[float] = field(default_factory=list)
    reads: dict[int, list[ndarray]] = field(default_factory=dict)
    """Before each watched answer, a checksum for each row that each layer read."""
    has_blank_rows: bool = False
    held: Statistics = field(default_factory=dict)
    pairs: dict[Key, Pairs] = field(default_factory=dict)
    operations: dict[Key, Operation] = field(default_factory=dict)
    statistics: list[tuple[Key, Site, ndarray]] = field(default_factory=list)


Record = list[Pass]
"""All that one replay reports."""


@dataclass(frozen=True)
class Setup:
    """What a replay watches and changes inside the program."""

    watched: frozenset[int] = frozenset()
    """The answers before which the layers' results are reported."""
    blank_width: int = 0
    """The width of an observation, if a row of so many zeros can only be padding."""
    fills_blanks: bool = False
    silenced: frozenset[Shape] = frozenset()
    """Layers whose weights have these shapes give zeros."""
    shifted: Key | None = None
    """This statistic is falsified."""
    holds: bool = False
    held: Statistics = field(default_factory=dict, compare=False)


class Pairings(TorchFunctionMode):
    def __init__(self, setup: Setup, is_control: bool) -> None:
        super().__init__()
        self._setup, self._is_control, self._gain = setup, is_control, 1.0
        self._histories: Labels[History] = Labels()
        self._pass = Pass(0)
        self._holder = None
        if is_control or setup.holds:
            self._holder = HeldStatistics(None if is_control else setup.held)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if not self._is_control and name.strip("_") not in _OF_INTEREST:
            return func(*args, **(kwargs or {}))
        args, kwargs = without_noise(name, args, kwargs or {})
        operands = args[:2] if name.strip("_") in _PAIRING and torch.is_grad_enabled() else ()
        if name in _SOFT_TARGETS and len({x.shape for x in operands}) > 1:
            operands = ()
        learned = [isinstance(x, Tensor) and x.grad_fn is not None for x in operands]
        wanted = sum(learned) == 1 or (any(learned) and name.strip("_") in _DIFFERENCES)
        values = [_numbers(x) for x in operands] if wanted else []  # now: it may work in place
        if name in _LAYERS and len(args) > 1:
            return self._layer(name, func, args, kwargs)
        result = func(*args, **kwargs)
        if name in ("mean", "std", "var") and not args[0].requires_grad:
            result = self._statistic(name, args, kwargs, result)
        elif len(values) == 2 and isinstance(result, Tensor) and result.grad_fn is not None:
            self._pair(name.strip("_"), operands, learned, values, result.grad_fn)
        if self._is_control:
            name = getattr(func.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
            self._note_history(name, args, result)
        return result

    def set_moment(self, answers_used: int) -> None:
        """Layers get a gain that differs from one env step to the next, as if they were learning.

        With weights that stand still PPO's ratio is 1 for any observation, and tells no step.
        """
        self._pass.answers_used = answers_used
        self._gain = 1 + 0.05 * (answers_used * 0.618 % 1)

    def read(self, graph: Graph, losses: list[Tensor]) -> Pass:
        found, self._pass = self._pass, Pass(self._pass.answers_used)
        found.reads.pop(found.answers_used, None)  # those were the learner's
        found.losses = [float(loss.detach().sum()) for loss in losses]
        if self._holder is not None:
            found.held, self._holder.recorded = self._holder.recorded, {}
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
                # A prediction that was made before the fork shows no head.
                if self._is_control and not (
                    key in found.operations and found.operations[key].heads
                ):
                    found.operations[key] = _with_origins(operation, node)
        for key, rows in parts.items():
            found.pairs[key] = Pairs(*map(np.concatenate, zip(*rows, strict=True)))
        return found

    def _layer(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        setup, found, x = self._setup, self._pass, args[0]
        looks = self._is_control or setup.fills_blanks
        if looks and x.ndim > 1 and x.shape[-1] == setup.blank_width and x.is_floating_point():
            blank = ~x.any(-1, keepdim=True)
            found.has_blank_rows |= bool(blank.any())
            args = (x + blank, *args[1:]) if setup.fills_blanks else args
        result = without_memory(name, func, args) if name in RECURRENT else func(*args, **kwargs)
        if name in ("linear", "embedding"):
            result = result * (0 if args[1].shape in setup.silenced else self._gain)
            if result.grad_fn is not None:
                result.grad_fn.metadata["layer"] = tuple(args[1].shape)
        if found.answers_used in setup.watched:
            reads = found.reads.setdefault(found.answers_used, [])
            if len(reads) < READS_KEPT and x.ndim and x.numel():
                rows = x.detach().reshape(len(x), -1) if "conv" in name else x.detach()
                rows = rows.reshape(-1, rows.shape[-1]).double()
                reads.append((rows @ torch.linspace(1, 2, rows.shape[1]).double()).numpy())
        return result

    def _pair(self, name: str, operands: Any, learned: Any, values: Any, node: Node) -> None:
        if any(value is None for value in values):
            return
        place, node.metadata["pairs"] = _place(), []
        for side in np.flatnonzero(learned).tolist():
            prediction, target, operation = values[side], values[1 - side], None
            if self._is_control:
                stretches = np.broadcast(prediction, target).size > prediction.size
                made = self._histories.get(operands[1 - side]) or History()
                is_clear = not all(learned) or _is_bootstrap(name, operands[1 - side], made)
                operation = Operation(name, sites.stack(3), made, is_clear, stretches)
            node.metadata["pairs"].append(((*place, name, side), operation, prediction, target))

    def _statistic(self, name: str, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        if self._holder is not None:
            result = self._holder.over_batch(args, kwargs, result)
        if not _is_table(args[0]):
            return result
        key = (*_place(), name)
        if len(taken := self._pass.statistics) < STATISTICS_KEPT:
            taken.append((key, sites.here(), args[0].float().numpy().copy()))
        return 2 * result + 1 if key == self._setup.shifted else result

    def _note_history(self, name: str, args: Any, result: Any) -> None:
        out = args[0] if name == "__setitem__" else result
        if not isinstance(out, Tensor) or not out.is_floating_point():
            return
        flat = [x for arg in args for x in (arg[:1] if isinstance(arg, list | tuple) else [arg])]
        inputs = [x for x in flat if isinstance(x, Tensor) and x.is_floating_point()]
        inputs = [x for x in inputs if x.numel() > 1 or out.numel() == 1 or name == "stack"]
        before = self._histories.among(inputs)
        lines = max((history.combined for history in before), key=len, default=())
        if name in _WRITING or (name.strip("_") in ARITHMETIC and len(inputs) > 1):
            lines = tuple(dict.fromkeys((sites.here(), *lines)))[:LINES_KEPT]
        discounted = next((h.discounted for h in before if h.discounted), None)
        if not discounted and "mul" in name and any(map(is_discount, args)):
            discounted = sites.here()
        reordered = next((h.reordered for h in before if h.reordered), None)
        reordered = sites.here() if name in _REORDERING else reordered
        self._histories[out] = History(lines, discounted, reordered)


def _is_bootstrap(operation: str, operand: Tensor, made: History) -> bool:
    """Whether it is r + gamma V(s') with a graph, as from a target network outside `no_grad`."""
    node: Node = operand.grad_fn
    adds_constant = node.name().startswith("Add") and (None, 0) in node.next_functions
    return made.discounted is not None and (operation in LOSSES or adds_constant)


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
