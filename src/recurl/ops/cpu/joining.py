"""Layers that only move numbers: some columns of a slot, two slots side by side, or a step back."""

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.records import (
    WRITE,
    Layer,
    LayerKind,
    Shard,
    carry,
    carry_back,
    gradients,
    pass_on,
    values,
)
from recurl.ops.cpu.simd import LANES, add_to, clear, copy, load, store


@Kernel
def columns_forward(layer: Layer, shard: Shard) -> None:
    """The input's columns from `option` on. No gradient passes a "constant" layer."""
    x, y = layer.inputs, layer.output
    for row in range(shard.rows):
        clear(values(shard, y) + row * y.pitch, y.width)
        copy(
            values(shard, x) + (row * x.pitch + layer.option),
            values(shard, y) + row * y.pitch,
            y.width,
        )


@Kernel
def columns_backward(layer: Layer, shard: Shard) -> None:
    x, y = layer.inputs, layer.output
    for row in range(shard.rows):
        d_x = gradients(shard, x) + row * x.pitch
        if layer.passes[0] == WRITE:
            clear(d_x, x.width)
        add_to(gradients(shard, y) + row * y.pitch, d_x + layer.option, y.width)


@Kernel
def join_forward(layer: Layer, shard: Shard) -> None:
    for row in range(shard.rows):
        y = values(shard, layer.output) + row * layer.output.pitch
        clear(y, layer.output.width)
        for i in range(2):
            x = layer.inputs + i
            copy(values(shard, x) + row * x.pitch, y + i * layer.inputs.width, x.width)


@Kernel
def join_backward(layer: Layer, shard: Shard) -> None:
    for row in range(shard.rows):
        for i in range(2):
            x, at = layer.inputs + i, row * layer.output.pitch + i * layer.inputs.width
            for j in range(0, x.width, LANES):
                d_y = load(gradients(shard, layer.output) + (at + j))
                pass_on(gradients(shard, x) + (row * x.pitch + j), d_y, layer.passes[i])


@Kernel
def delay_forward(layer: Layer, shard: Shard) -> None:
    """y[t] = x[t - 1], which is the state."""
    step, held = shard.width * layer.output.pitch, values(shard, layer.states.slot)
    for t in range(shard.job.steps):
        carry(shard, layer.states, t)
        for at in range(t * step, (t + 1) * step, LANES):
            store(values(shard, layer.output) + at, load(held + at))
            store(held + (at + step), load(values(shard, layer.inputs) + at))
    carry(shard, layer.states, shard.job.steps)


@Kernel
def delay_backward(layer: Layer, shard: Shard) -> None:
    step, d_held = shard.width * layer.output.pitch, gradients(shard, layer.states.slot)
    carry_back(shard, layer.states, shard.job.steps)
    for t in range(shard.job.steps - 1, -1, -1):
        for at in range(t * step, (t + 1) * step, LANES):
            pass_on(
                gradients(shard, layer.inputs) + at, load(d_held + (at + step)), layer.passes[0]
            )
            store(d_held + at, load(gradients(shard, layer.output) + at))
        carry_back(shard, layer.states, t)


KINDS = {
    "columns": LayerKind(columns_forward, columns_backward),
    "constant": LayerKind(columns_forward, None),
    "join": LayerKind(join_forward, join_backward),
    "delay": LayerKind(delay_forward, delay_backward),
}
