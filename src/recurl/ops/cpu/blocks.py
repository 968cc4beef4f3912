"""What a residual block has round its memory: layer normalisation, and a gated sum."""

import math

from recurl.ops.cpu.dense import activate, activate_backward
from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.records import Layer, LayerKind, Shard, gradients, pass_on, values
from recurl.ops.cpu.simd import LANES, fma, load, load_part, store, total, vector


@Kernel
def norm_forward(layer: Layer, shard: Shard) -> None:
    """y = weight (x - mean) / deviation + bias, activated. The tape: the mean, 1 / deviation."""
    H, pitch, packed = layer.output.width, layer.output.pitch, shard.job.packed
    weight, bias = packed + layer.weights.forward, packed + (layer.weights + 1).forward
    for row in range(shard.rows):
        x, y = values(shard, layer.inputs) + row * pitch, values(shard, layer.output) + row * pitch
        sums, squares = vector(0), vector(0)
        for j in range(0, H, LANES):
            sums += load_part(x + j, H - j)
        mean = total(sums) / H
        for j in range(0, H, LANES):
            store(y + j, load_part(x + j, H - j) - mean)
            centred = load_part(y + j, H - j)
            squares = fma(centred, centred, squares)
        scale = 1 / math.sqrt(total(squares) / H + layer.epsilon)
        for j in range(0, H, LANES):
            store(y + j, fma(load(y + j) * scale, load(weight + j), load(bias + j)))
        tape = values(shard, layer.tape) + row * LANES
        tape[0], tape[1] = mean, scale
    activate(layer, shard)


@Kernel
def norm_backward(layer: Layer, shard: Shard) -> None:
    """d_x = (g - mean(g) - u mean(g u)) / deviation, for the unit rows u and g = weight d_y."""
    activate_backward(layer, shard)
    H, pitch = layer.output.width, layer.output.pitch
    weight = shard.job.packed + layer.weights.forward
    d_weight, d_bias = (
        shard.sums + layer.weights.gradient,
        shard.sums + (layer.weights + 1).gradient,
    )
    for row in range(shard.rows):
        x, d_x = values(shard, layer.inputs), gradients(shard, layer.inputs)
        d_y, tape = gradients(shard, layer.output), values(shard, layer.tape) + row * LANES
        mean, scale, sums, products = tape[0], tape[1], vector(0), vector(0)
        for j in range(0, H, LANES):
            at = row * pitch + j
            unit, d = (load_part(x + at, H - j) - mean) * scale, load_part(d_y + at, H - j)
            sums = fma(d, load(weight + j), sums)
            products = fma(d * load(weight + j), unit, products)
            store(d_weight + j, fma(d, unit, load(d_weight + j)))
            store(d_bias + j, d + load(d_bias + j))
        shift, slope = total(sums) / H, total(products) / H
        for j in range(0, H, LANES):
            at = row * pitch + j
            unit = (load_part(x + at, H - j) - mean) * scale
            d_unit = load_part(d_y + at, H - j) * load(weight + j) - shift - unit * slope
            pass_on(d_x + at, d_unit * scale, layer.passes[0])


@Kernel
def gated_forward(layer: Layer, shard: Shard) -> None:
    """y = x + gate * term."""
    x, y = values(shard, layer.inputs), values(shard, layer.output)
    gate, term = values(shard, layer.inputs + 1), values(shard, layer.inputs + 2)
    for row in range(shard.rows):
        begin = row * layer.output.pitch
        for at in range(begin, begin + layer.output.width, LANES):
            store(y + at, fma(load(gate + at), load(term + at), load(x + at)))


@Kernel
def gated_backward(layer: Layer, shard: Shard) -> None:
    gate, term = layer.inputs + 1, layer.inputs + 2
    for row in range(shard.rows):
        begin = row * layer.output.pitch
        for at in range(begin, begin + layer.output.width, LANES):
            d_y = load(gradients(shard, layer.output) + at)
            pass_on(gradients(shard, layer.inputs) + at, d_y, layer.passes[0])
            pass_on(
                gradients(shard, gate) + at, d_y * load(values(shard, term) + at), layer.passes[1]
            )
            pass_on(
                gradients(shard, term) + at, d_y * load(values(shard, gate) + at), layer.passes[2]
            )


KINDS = {
    "norm": LayerKind(norm_forward, norm_backward, tape_width=lambda layer: 2),
    "gated": LayerKind(gated_forward, gated_backward),
}
