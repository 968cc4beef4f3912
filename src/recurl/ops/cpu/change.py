"""The change of the input since the step before. `networks.change` has the definition."""

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.records import (
    Layer,
    LayerKind,
    Shard,
    carry,
    carry_back,
    gradients,
    pass_on,
    values,
)
from recurl.ops.cpu.simd import LANES, load, load_part, store, tanh, vector
from recurl.ops.program import CHANGE_LIMIT


@Kernel
def change_forward(layer: Layer, shard: Shard) -> None:
    """Of the input's first columns. The states: the step before, and 1 if there was one."""
    x, y, previous, known = layer.inputs, layer.output, layer.states, layer.states + 1
    gain = shard.job.packed + layer.weights.forward
    for t in range(shard.job.steps + 1):
        carry(shard, previous, t)
        carry(shard, known, t)
        for row in range(t * shard.width, min(t + 1, shard.job.steps) * shard.width):
            held, flag = values(shard, previous.slot), values(shard, known.slot)
            scale = flag[row * LANES] / CHANGE_LIMIT
            for j in range(0, y.width, LANES):
                now = load_part(values(shard, x) + (row * x.pitch + j), y.width - j)
                at = row * y.pitch + j
                z = (now - load(held + at)) * load(gain + j) * scale
                store(values(shard, y) + at, CHANGE_LIMIT * tanh(z))
                store(held + (at + shard.width * y.pitch), now)
            flag[(row + shard.width) * LANES] = 1


@Kernel
def change_backward(layer: Layer, shard: Shard) -> None:
    x, y, previous = layer.inputs, layer.output, layer.states
    gain, d_held = shard.job.packed + layer.weights.forward, gradients(shard, previous.slot)
    carry_back(shard, previous, shard.job.steps)
    for t in range(shard.job.steps - 1, -1, -1):
        for row in range(t * shard.width, (t + 1) * shard.width):
            flag = values(shard, (layer.states + 1).slot)[row * LANES]
            for j in range(0, x.width, LANES):
                at, d_x = row * y.pitch + j, vector(0)
                if j < y.width:
                    unit = load(values(shard, y) + at) / CHANGE_LIMIT
                    slope = (1.0 - unit * unit) * load(gain + j) * flag
                    d = load_part(gradients(shard, y) + at, y.width - j) * slope
                    store(d_held + at, 0.0 - d)
                    d_x = d + load_part(d_held + (at + shard.width * y.pitch), y.width - j)
                pass_on(gradients(shard, x) + (row * x.pitch + j), d_x, layer.passes[0])
        carry_back(shard, previous, t)


KINDS = {"change": LayerKind(change_forward, change_backward, counters=(1,))}
