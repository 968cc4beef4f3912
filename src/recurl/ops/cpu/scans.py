"""The memories that are linear in their state: minGRU's and LRU's. Each outputs its state h."""

from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Floats, floats_on_stack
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
from recurl.ops.cpu.simd import (
    LANES,
    cos_and_sin,
    exp,
    expm1,
    flush,
    fma,
    load,
    load_part,
    sqrt,
    store,
    store_part,
)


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
def _factors(layer: Layer, shard: Shard, factors: Floats) -> None:
    """Writes five rows: l in its two parts, s, and the rate exp(nu) and the angle exp(theta)."""
    nu, theta = layer.weights, layer.weights + 1
    for j in range(0, nu.width, LANES):
        rate = exp(load(shard.job.packed + (nu.forward + j)))
        angle = exp(load(shard.job.packed + (theta.forward + j)))
        size, (cos, sin) = exp(0.0 - rate), cos_and_sin(angle)
        store(factors + j, size * cos)
        store(factors + (nu.pitch + j), size * sin)
        store(factors + (2 * nu.pitch + j), sqrt(0.0 - expm1(rate * -2.0)))
        store(factors + (3 * nu.pitch + j), rate)
        store(factors + (4 * nu.pitch + j), angle)


@Kernel
def rotation_forward(layer: Layer, shard: Shard) -> None:
    """h' = l h + s x, all complex: a row has H real parts, and then H imaginary ones.

    The weights are nu and theta [H]: l = exp(-exp(nu) + i exp(theta)), and s = sqrt(1 - |l|^2).
    """
    n, H, pitch, apart = shard.width, layer.weights.width, layer.output.pitch, layer.weights.pitch
    factors, xs = floats_on_stack(5 * apart), values(shard, layer.inputs)
    _factors(layer, shard, factors)
    hs, outputs = values(shard, layer.states.slot), values(shard, layer.output)
    for t in range(shard.job.steps):
        carry(shard, layer.states, t)
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                at, after = row * pitch + j, (row + n) * pitch + j
                l_re, l_im = load(factors + j), load(factors + (apart + j))
                h_re, h_im = load(hs + at), load_part(hs + (at + H), H - j)
                s, x_im = load(factors + (2 * apart + j)), load_part(xs + (at + H), H - j)
                re = flush(fma(l_re, h_re, s * load(xs + at)) - l_im * h_im)
                im = flush(fma(l_re, h_im, fma(l_im, h_re, s * x_im)))
                store_part(hs + after, H - j, re)
                store_part(hs + (after + H), H - j, im)
                store_part(outputs + at, H - j, re)
                store_part(outputs + (at + H), H - j, im)
    carry(shard, layer.states, shard.job.steps)


@Kernel
def rotation_backward(layer: Layer, shard: Shard) -> None:
    """Nothing else reads its input, so it writes that gradient."""
    n, H, pitch, apart = shard.width, layer.weights.width, layer.output.pitch, layer.weights.pitch
    hs, d_hs = values(shard, layer.states.slot), gradients(shard, layer.states.slot)
    xs, d_xs = values(shard, layer.inputs), gradients(shard, layer.inputs)
    d_outputs, factors = gradients(shard, layer.output), floats_on_stack(5 * apart)
    d_nu, d_theta = shard.sums + layer.weights.gradient, shard.sums + (layer.weights + 1).gradient
    _factors(layer, shard, factors)
    carry_back(shard, layer.states, shard.job.steps)
    for t in range(shard.job.steps - 1, -1, -1):
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                at, after, left = row * pitch + j, (row + n) * pitch + j, H - j
                l_re, l_im = load(factors + j), load(factors + (apart + j))
                s, rate = load(factors + (2 * apart + j)), load(factors + (3 * apart + j))
                h_re, h_im = load(hs + at), load_part(hs + (at + H), left)
                re = load(d_outputs + at) + load(d_hs + after)
                im = load_part(d_outputs + (at + H), left) + load_part(d_hs + (after + H), left)
                store_part(d_xs + at, left, re * s)
                store_part(d_xs + (at + H), left, im * s)
                d_re, d_im = flush(fma(re, l_re, im * l_im)), flush(im * l_re - re * l_im)
                store_part(d_hs + at, left, d_re)
                store_part(d_hs + (at + H), left, d_im)
                # dl/d rate = -l;  dl/d angle = i l;  ds/d rate = |l|^2 / s.
                d_s = fma(re, load(xs + at), im * load_part(xs + (at + H), left))
                d_rate = d_s * fma(l_re, l_re, l_im * l_im) / s - fma(d_re, h_re, d_im * h_im)
                d_angle, angle = d_im * h_re - d_re * h_im, load(factors + (4 * apart + j))
                store(d_nu + j, fma(d_rate, rate, load(d_nu + j)))
                store(d_theta + j, fma(d_angle, angle, load(d_theta + j)))
        carry_back(shard, layer.states, t)


KINDS = {
    "blend": LayerKind(blend_forward, blend_backward),
    "rotation": LayerKind(rotation_forward, rotation_backward),
}
