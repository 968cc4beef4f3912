"""Q = V + A - mean(A), from the inputs A [size] and V [1]."""

from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Floats
from recurl.ops.cpu.records import Layer, LayerKind, Shard, gradients, pass_on, values
from recurl.ops.cpu.simd import LANES, load, load_part, store, total, vector


@inline
def _sum(x: Floats, size: int) -> float:
    sums = vector(0)
    for j in range(0, size, LANES):
        sums += load_part(x + j, size - j)
    return total(sums)


@Kernel
def dueling_forward(layer: Layer, shard: Shard) -> None:
    size, pitch = layer.output.width, layer.output.pitch
    for row in range(shard.rows):
        advantage = values(shard, layer.inputs) + row * pitch
        shift = values(shard, layer.inputs + 1)[row * LANES] - _sum(advantage, size) / size
        for j in range(0, size, LANES):
            store(values(shard, layer.output) + (row * pitch + j), load(advantage + j) + shift)


@Kernel
def dueling_backward(layer: Layer, shard: Shard) -> None:
    size, pitch = layer.output.width, layer.output.pitch
    for row in range(shard.rows):
        d_q = gradients(shard, layer.output) + row * pitch
        d_value = _sum(d_q, size)
        pass_on(gradients(shard, layer.inputs + 1) + row * LANES, vector(d_value), layer.passes[1])
        for j in range(0, size, LANES):
            d_advantage = gradients(shard, layer.inputs) + (row * pitch + j)
            pass_on(d_advantage, load(d_q + j) - d_value / size, layer.passes[0])


KINDS = {"dueling": LayerKind(dueling_forward, dueling_backward)}
