"""Layers that only move numbers: some columns of a slot, and two slots side by side."""

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.records import Layer, Shard, gradients, pass_on, values
from recurl.ops.cpu.simd import LANES, clear, copy, load


@Kernel
def constant_forward(layer: Layer, shard: Shard) -> None:
    """The input's columns from `option` on. No gradient passes, so there is no backward."""
    x, y = layer.inputs, layer.output
    for row in range(shard.rows):
        clear(values(shard, y) + row * y.pitch, y.width)
        copy(
            values(shard, x) + (row * x.pitch + layer.option),
            values(shard, y) + row * y.pitch,
            y.width,
        )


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
