"""From a program's layers to the records that its kernels read: where everything lies."""

import ctypes
import functools
import importlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from recurl.ops import program
from recurl.ops.cpu.matmul import panel_size
from recurl.ops.cpu.records import ADD, SKIP, WRITE, Layer, LayerKind, Slot, State, Weight
from recurl.ops.cpu.simd import LANES

# A kind that is not listed is in the module of its own name.
_MODULES = {"input": "dense", "output": "dense", "norm": "blocks", "gated": "blocks"}
_MODULES |= {"blend": "scans", "rotation": "scans", "squash": "sac_loss"}
_MODULES |= {"constant": "joining", "join": "joining", "delay": "joining"}
_MODULES |= {"arrange": "convolution"}
_MODULES |= {"columns": "joining", "pool": "entities", "point": "entities"}


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


class Layout:
    """The job's tables list the weights, the input, the states before, the initial states, the
    states after, and the outputs."""

    def __init__(self, layers: tuple[program.Layer, ...]) -> None:
        self.layers, self._kept = layers, list[Any]()
        self.states = {part.name: part.size for layer in layers for part in layer.states}
        self.outputs = {layer.name: layer.width for layer in layers if layer.kind == "output"}
        self.multiplies_by_step = any(x.states and _kind(x).multiplies for x in layers)
        self.row_size = 0
        self.work = 0  # about how many multiply-adds a row takes forward
        self.slots = [self._slot(0 if layer.kind == "output" else layer.width) for layer in layers]
        self._place_weights()
        self.input = len(self.weights)
        self._records = [self._record(i, layer) for i, layer in enumerate(layers)]
        self.forward = Layer.array(self._records)
        inner = zip(self._records, layers, strict=True)
        self.trunk = Layer.array([record for record, layer in inner if layer.kind != "output"])

        # What autograd must keep: weights, and whatever backward reads outside the tape.
        reached = [self._upstream(i) for i, layer in enumerate(layers) if layer.kind == "output"]
        shared = set.intersection(*reached)
        self.saved = [w for i in shared for w in self._weights_of[i]]
        self.in_one_head = [w for w in range(self.input) if w not in self.saved]
        counters = [layer.states[i].name for layer in layers for i in _kind(layer).counters]
        self.counters = [list(self.states).index(name) for name in counters]
        self._recomputed = [(size, x) for x in layers if (size := _kind(x).scratch_size)]
        if self._recomputed or not self.states:
            start = self.input + bool(self.states)
            self.saved += range(start, self.input + 1 + 2 * len(self.states))

    def scratch_size(self, steps: int) -> int:
        return padded(max((size(layer, steps) for size, layer in self._recomputed), default=0))

    @functools.cache  # noqa: B019  # layouts are few, and kept anyway
    def backward(
        self, needs: tuple[bool, ...], given: tuple[bool, ...] | None
    ) -> tuple[Any, list[int]]:
        """The layers of a backward pass, and which of the inputs that `needs` one get a gradient.

        `given` says which of the states after and of the outputs have one. With None, the
        outputs' gradients stand in their slots already.
        """
        owned = [self._inputs_of(i) for i in range(len(self.layers))]
        wanted: list[bool] = []
        for layer, own in zip(self.layers, owned, strict=True):
            passes_on = bool(_kind(layer).backward) and any(wanted[i] for i in layer.inputs)
            wanted.append(passes_on or any(needs[i] for i in own))
        flags = given or (False,) * len(self.states) + (True,) * len(self.outputs)
        names = dict(zip(self.outputs, flags[len(self.states) :], strict=True))
        written: set[int] = set()
        records, reached = [], []
        for i, layer in reversed(list(enumerate(self.layers))):
            is_given = layer.kind == "output" and (names[layer.name] or any(flags[: -len(names)]))
            if (kernel := _kind(layer).backward) and wanted[i] and (is_given or i in written):
                passes = [
                    SKIP if not wanted[x] else ADD if x in written else WRITE for x in layer.inputs
                ]
                written.update(layer.inputs)
                record = Layer.from_buffer_copy(self._records[i])
                record.kernel, record.passes = kernel.address, self._keep(passes)
                record.learns = any(needs[w] for w in self._weights_of[i])
                records += [record] if given or layer.kind != "output" else []
                reached += [index for index in owned[i] if needs[index]]
        return Layer.array(records), sorted(set(reached))

    def _slot(self, width: int) -> Slot:
        pitch = padded(width)
        pitch += LANES * (pitch > 64 and pitch % 64 == 0)  # or its columns would share cache sets
        self.row_size += pitch
        return Slot(self.row_size - pitch, pitch, width)

    def _place_weights(self) -> None:
        weights: list[Weight] = []
        self._weights_of: list[range] = []
        for layer in self.layers:
            self._weights_of.append(range(len(weights), len(weights) + len(layer.weights)))
            for shape in layer.weights:
                is_matrix = len(shape) > 1 and _kind(layer).multiplies
                taps = math.prod(shape[2:]) if is_matrix and len(shape) == 4 else 0
                rows = shape[0] if taps else math.prod(shape[:-1])
                width = math.prod(shape) // rows
                weights.append(Weight(len(weights), rows, width, padded(width), is_matrix, taps))
                self.work += rows * padded(width) * (layer.width // rows if taps else 1)
        # What every packing has comes first.
        self.packed_sizes, size, self.sums_size = [], 0, 0
        for packing in range(3):
            for weight in weights:
                if packing == (weight.is_matrix and not weight.taps):
                    weight.forward, padded_size = size, weight.rows * weight.pitch
                    size += _panels(weight.width, weight.rows) if weight.is_matrix else padded_size
                elif packing == 2 and weight.is_matrix:
                    weight.backward, size = size, size + _panels(weight.rows, weight.width)
            self.packed_sizes.append(size + LANES)
        for weight in weights:
            weight.gradient = self.sums_size
            self.sums_size += weight.rows * weight.pitch
        self.sums_size += LANES
        self.weights = Weight.array(weights)

    def _record(self, index: int, layer: program.Layer) -> Layer:
        kind = _kind(layer)
        record = Layer(kind.forward.address, layer.option, layer.epsilon)
        record.inputs = self._keep([self.slots[x] for x in layer.inputs])
        record.output = self._keep([self.slots[index]])
        record.weights = self._keep([self.weights[w] for w in self._weights_of[index]])
        record.table, states = self._keep(kind.table(layer)), []
        for part in layer.states:
            slot = self._slot(0 if kind.scratch_size else part.width)
            states.append(
                State(*self._indices(part.name), part.start, part.size, self._keep([slot]))
            )
        record.states = self._keep(states)
        if width := kind.tape_width(layer):
            record.tape = self._keep([self._slot(width)])
        if layer.kind == "input":
            record.option = self.input
        elif layer.kind == "output":
            record.option = (
                self.input + 1 + 3 * len(self.states) + [*self.outputs].index(layer.name)
            )
        return record

    def _indices(self, state: str) -> list[int]:
        """In the job's tables: a part of the state before, initially, and after."""
        position = list(self.states).index(state)
        return [self.input + 1 + i * len(self.states) + position for i in range(3)]

    def _inputs_of(self, index: int) -> list[int]:
        """The entries of the job's tables that a layer reads."""
        states = (self._indices(part.name)[:2] for part in self.layers[index].states)
        return [*self._weights_of[index], *itertools.chain(*states), *[self.input] * (index == 0)]

    def _upstream(self, index: int) -> set[int]:
        found = {index}
        for i in range(index, 0, -1):
            found.update(self.layers[i].inputs if i in found else ())
        return found

    def _keep(self, items: Sequence[Any]) -> int:
        """The address of an array of `items`, which lives as long as this layout."""
        kind = ctypes.c_int64 if not items or isinstance(items[0], int) else type(items[0])
        self._kept.append((kind * len(items))(*items))
        return ctypes.addressof(self._kept[-1])


lay_out = functools.cache(Layout)


def _panels(depth: int, width: int) -> int:
    return padded(width) // LANES * panel_size(depth)


def _kind(layer: program.Layer) -> LayerKind:
    module = importlib.import_module(f"recurl.ops.cpu.{_MODULES.get(layer.kind, layer.kind)}")
    return module.KINDS[layer.kind]
