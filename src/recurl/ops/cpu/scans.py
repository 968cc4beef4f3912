"""The memories that are linear in their state: minGRU's and LRU's. Each outputs its state h."""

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
from recurl.ops.cpu.simd import LANES, flush, fma, load, load_part, store, store_part


@Kernel
def blend_forward(layer: Layer, shard: Shard) -> None:
    """h' = f h + (1 - f) c, from the inputs f and c."""
    n, pitch, outputs = shard.width, layer.output.pitch, values(shard, layer.output)
    keep, candidate = values(shard, layer.inputs), values(shard, layer.inputs + 1)
    hs = values(shard, layer.states.slot)
    for t in range(shard.job.steps):
        carry(shard, layer.states, t)
        for row in range(t * n, t * n + n):
            for at in range(row * pitch, row * pitch + layer.output.width, LANES):
                f = load(keep + at)
                h = flush(fma(f, load(hs + at), (1.0 - f) * load(candidate + at)))
                store(hs + (at + n * pitch), h)
                store(outputs + at, h)
    carry(shard, layer.states, shard.job.steps)


@Kernel
def blend_backward(layer: Layer, shard: Shard) -> None:
    n, pitch, d_outputs = shard.width, layer.output.pitch, gradients(shard, layer.output)
    keep, candidate = values(shard, layer.inputs), values(shard, layer.inputs + 1)
    d_keep, d_candidate = gradients(shard, layer.inputs), gradients(shard, layer.inputs + 1)
    hs, d_hs = values(shard, layer.states.slot), gradients(shard, layer.states.slot)
    carry_back(shard, layer.states, shard.job.steps)
    for t in range(shard.job.steps - 1, -1, -1):
        for row in range(t * n, t * n + n):
            for at in range(row * pitch, row * pitch + layer.output.width, LANES):
                f, d_h = load(keep + at), load(d_outputs + at) + load(d_hs + (at + n * pitch))
                pass_on(d_keep + at, d_h * (load(hs + at) - load(candidate + at)), layer.passes[0])
                pass_on(d_candidate + at, d_h * (1.0 - f), layer.passes[1])
                store(d_hs + at, flush(d_h * f))
        carry_back(shard, layer.states, t)


@Kernel
def rotation_forward(layer: Layer, shard: Shard) -> None:
    """h' = l h + x, all complex: a row has H real parts, and then H imaginary ones. l is [2, H]."""
    n, H, pitch = shard.width, layer.weights.width, layer.output.pitch
    decay, xs = shard.job.packed + layer.weights.forward, values(shard, layer.inputs)
    hs, outputs = values(shard, layer.states.slot), values(shard, layer.output)
    for t in range(shard.job.steps):
        carry(shard, layer.states, t)
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                at, after = row * pitch + j, (row + n) * pitch + j
                l_re, l_im = load(decay + j), load(decay + (layer.weights.pitch + j))
                h_re, h_im = load(hs + at), load_part(hs + (at + H), H - j)
                re = flush(fma(l_re, h_re, load(xs + at)) - l_im * h_im)
                im = flush(fma(l_re, h_im, fma(l_im, h_re, load_part(xs + (at + H), H - j))))
                store_part(hs + after, H - j, re)
                store_part(hs + (after + H), H - j, im)
                store_part(outputs + at, H - j, re)
                store_part(outputs + (at + H), H - j, im)
    carry(shard, layer.states, shard.job.steps)


@Kernel
def rotation_backward(layer: Layer, shard: Shard) -> None:
    """Nothing else reads its input, so it writes that gradient."""
    n, H, pitch, weight = shard.width, layer.weights.width, layer.output.pitch, layer.weights
    decay, d_decay = shard.job.packed + weight.forward, shard.sums + weight.gradient
    hs, d_hs = values(shard, layer.states.slot), gradients(shard, layer.states.slot)
    d_xs, d_outputs = gradients(shard, layer.inputs), gradients(shard, layer.output)
    carry_back(shard, layer.states, shard.job.steps)
    for t in range(shard.job.steps - 1, -1, -1):
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                at, after, left = row * pitch + j, (row + n) * pitch + j, H - j
                l_re, l_im = load(decay + j), load(decay + (weight.pitch + j))
                h_re, h_im = load(hs + at), load_part(hs + (at + H), left)
                re = load(d_outputs + at) + load(d_hs + after)
                im = load_part(d_outputs + (at + H), left) + load_part(d_hs + (after + H), left)
                store_part(d_xs + at, left, re)
                store_part(d_xs + (at + H), left, im)
                d_re, d_im = d_decay + j, d_decay + (weight.pitch + j)
                store(d_re, fma(re, h_re, fma(im, h_im, load(d_re))))
                store(d_im, fma(im, h_re, load(d_im)) - re * h_im)
                store_part(d_hs + at, left, flush(fma(re, l_re, im * l_im)))
                store_part(d_hs + (at + H), left, flush(im * l_re - re * l_im))
        carry_back(shard, layer.states, t)


KINDS = {
    "blend": LayerKind(blend_forward, blend_backward),
    "rotation": LayerKind(rotation_forward, rotation_backward),
}
