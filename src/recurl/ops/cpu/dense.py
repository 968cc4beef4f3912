"""The layers that every network has: its input, its outputs and dense layers."""

from numpy import inf

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats
from recurl.ops.cpu.records import (
    ADD,
    Layer,
    LayerKind,
    Shard,
    Slot,
    affine,
    affine_backward,
    affine_gradients,
    gradients,
    place,
    values,
)
from recurl.ops.cpu.simd import (
    LANES,
    clip,
    copy,
    expm1,
    flush,
    load,
    load_part,
    sigmoid,
    store,
    tanh,
    vector,
    zero_unless_above,
)
from recurl.ops.program import ELU, RELU, SIGMOID, TANH


@Kernel
def _gather(shard: Shard, array: Floats, rows: Floats, slot: Slot, add: bool) -> None:
    """The shard's part of `array` [T, B, width], or of zeros if it is null, into `rows`."""
    width = slot.width
    for t in range(shard.job.steps):
        for b in range(shard.width):
            source, row = (
                array + place(shard, t, b) * width,
                rows + (t * shard.width + b) * slot.pitch,
            )
            for j in range(0, width, LANES):
                x = load_part(source + j, width - j) if array else vector(0)
                store(row + j, x + load(row + j) if add else x)


@Kernel
def _scatter(shard: Shard, array: Floats, rows: Floats, slot: Slot) -> None:
    for t in range(shard.job.steps):
        for b in range(shard.width):
            row = rows + (t * shard.width + b) * slot.pitch
            copy(row, array + place(shard, t, b) * slot.width, slot.width)


@Kernel
def input_forward(layer: Layer, shard: Shard) -> None:
    slot = layer.output
    _gather(shard, shard.job.values[layer.option], values(shard, slot), slot, False)


@Kernel
def input_backward(layer: Layer, shard: Shard) -> None:
    _scatter(shard, shard.job.gradients[layer.option], gradients(shard, layer.output), layer.output)


@Kernel
def output_forward(layer: Layer, shard: Shard) -> None:
    _scatter(shard, shard.job.values[layer.option], values(shard, layer.inputs), layer.inputs)


@Kernel
def output_backward(layer: Layer, shard: Shard) -> None:
    slot, add = layer.inputs, layer.passes[0] == ADD
    _gather(shard, shard.job.gradients[layer.option], gradients(shard, slot), slot, add)


@Kernel
def activate(layer: Layer, shard: Shard) -> None:
    """Applies the activation that `option` names to the layer's output, in place."""
    slot, activation = layer.output, layer.option
    for row in range(shard.rows if activation else 0):
        y = values(shard, slot) + row * slot.pitch
        for j in range(0, slot.width, LANES):
            x = load(y + j)
            if activation == RELU:
                store(y + j, clip(x, 0, inf))
            elif activation == ELU:
                store(y + j, clip(x, 0, inf) + expm1(clip(x, -inf, 0)))
            else:
                store(y + j, sigmoid(x) if activation == SIGMOID else tanh(x))


@Kernel
def activate_backward(layer: Layer, shard: Shard) -> None:
    slot, activation = layer.output, layer.option
    for row in range(shard.rows if activation else 0):
        y, d_y = values(shard, slot) + row * slot.pitch, gradients(shard, slot) + row * slot.pitch
        for j in range(0, slot.width, LANES):
            after, d = load(y + j), load(d_y + j)
            if activation == SIGMOID:
                store(d_y + j, flush(d * after * (1.0 - after)))
            elif activation == TANH:
                store(d_y + j, flush(d * (1.0 - after * after)))
            elif activation == ELU:
                store(d_y + j, flush(d * (1.0 + clip(after, -inf, 0))))
            else:
                store(d_y + j, zero_unless_above(d, after, 0))


@Kernel
def dense_forward(layer: Layer, shard: Shard) -> None:
    """y = x @ weight.T + bias, and then the activation."""
    affine(shard, layer.weights, layer.inputs, layer.output, 0, shard.rows, False)
    activate(layer, shard)


@Kernel
def dense_backward(layer: Layer, shard: Shard) -> None:
    slot = layer.output
    activate_backward(layer, shard)
    if layer.learns:
        affine_gradients(shard, layer.weights, layer.inputs, slot)
    how = layer.passes[0]
    if how:
        affine_backward(shard, layer.weights, layer.inputs, slot, 0, shard.rows, how == ADD)


KINDS = {
    "input": LayerKind(input_forward, input_backward),
    "output": LayerKind(output_forward, output_backward),
    "dense": LayerKind(dense_forward, dense_backward, multiplies=True),
}
