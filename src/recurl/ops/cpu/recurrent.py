"""One layer of an LSTM, GRU or RNN over a shard's steps, with resets inside the loop.

The layer's input is a dense layer's product of x, in PyTorch's order of gates, which nothing else
reads: forward leaves the gates' activations there. The state's product is added to it, except in
the GRU, which keeps that apart, on its tape. The states are h, and the LSTM's c.
"""

from numpy import inf

from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Floats
from recurl.ops.cpu.records import (
    Layer,
    LayerKind,
    Shard,
    affine,
    affine_backward,
    affine_gradients,
    carry,
    carry_back,
    gradients,
    values,
)
from recurl.ops.cpu.simd import (
    LANES,
    Vector,
    clip,
    flush,
    fma,
    load,
    load_part,
    sigmoid,
    store,
    store_part,
    tanh,
    zero_unless_above,
)
from recurl.ops.program import GRU, LSTM, RNN_TANH


@inline
def _lstm(gates: Floats, H: int, count: int, c: Floats, next_c: Floats) -> Vector:
    """c' = f c + i g;  h' = o tanh(c')."""
    i, f = sigmoid(load(gates)), sigmoid(load(gates + H))
    g, o = tanh(load(gates + 2 * H)), sigmoid(load(gates + 3 * H))
    store_part(gates, count, i)
    store_part(gates + H, count, f)
    store_part(gates + 2 * H, count, g)
    store_part(gates + 3 * H, count, o)
    after = fma(f, load(c), i * g)
    store(next_c, after)
    return o * tanh(after)


@inline
def _lstm_backward(
    gates: Floats, d_gates: Floats, H: int, count: int, c: Vector, d_next_c: Vector, d_h: Vector
) -> Vector:
    """Returns the gradient of c."""
    i, f, g, o = load(gates), load(gates + H), load(gates + 2 * H), load(gates + 3 * H)
    squashed = tanh(fma(f, c, i * g))
    d_c = fma(d_h * o, 1.0 - squashed * squashed, d_next_c)
    store_part(d_gates, count, flush(d_c * g * i * (1.0 - i)))
    store_part(d_gates + H, count, flush(d_c * c * f * (1.0 - f)))
    store_part(d_gates + 2 * H, count, flush(d_c * i * (1.0 - g * g)))
    store_part(d_gates + 3 * H, count, flush(d_h * squashed * o * (1.0 - o)))
    return flush(d_c * f)


@inline
def _gru(gates: Floats, H: int, count: int, from_h: Floats, h: Vector) -> Vector:
    """n = tanh(x_n + r h_n);  h' = (1 - z) n + z h."""
    r, z = sigmoid(load(gates) + load(from_h)), sigmoid(load(gates + H) + load(from_h + H))
    n = tanh(fma(r, load(from_h + 2 * H), load(gates + 2 * H)))
    store_part(gates, count, r)
    store_part(gates + H, count, z)
    store_part(gates + 2 * H, count, n)
    return fma(z, h - n, n)


@inline
def _gru_backward(
    gates: Floats,
    d_gates: Floats,
    H: int,
    count: int,
    from_h: Floats,
    d_from_h: Floats,
    h: Vector,
    d_h: Vector,
) -> Vector:
    """Returns the part of h's gradient that passes no weight."""
    r, z, n = load(gates), load(gates + H), load(gates + 2 * H)
    d_n = flush(d_h * (1.0 - z) * (1.0 - n * n))
    d_r = flush(d_n * load(from_h + 2 * H) * r * (1.0 - r))
    d_z = flush(d_h * (h - n) * z * (1.0 - z))
    store_part(d_gates, count, d_r)
    store_part(d_from_h, count, d_r)
    store_part(d_gates + H, count, d_z)
    store_part(d_from_h + H, count, d_z)
    store_part(d_gates + 2 * H, count, d_n)
    store_part(d_from_h + 2 * H, count, flush(d_n * r))
    return flush(d_h * z)


@Kernel
def recurrent_forward(layer: Layer, shard: Shard) -> None:
    cell, n, H, pitch = layer.option, shard.width, layer.output.width, layer.output.pitch
    product, last_state = (
        layer.tape if cell == GRU else layer.inputs,
        layer.states + (cell == LSTM) * 1,
    )
    gates, from_h, wide = values(shard, layer.inputs), values(shard, product), product.pitch
    hs, cs = values(shard, layer.states.slot), values(shard, last_state.slot)
    outputs = values(shard, layer.output)
    for t in range(shard.job.steps + 1):
        carry(shard, layer.states, t)
        if cell == LSTM:
            carry(shard, last_state, t)
        if t == shard.job.steps:
            break
        affine(shard, layer.weights, layer.states.slot, product, t * n, n, cell != GRU)
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                gate, at, after = row * wide + j, row * pitch + j, (row + n) * pitch + j
                if cell == LSTM:
                    h = _lstm(gates + gate, H, H - j, cs + at, cs + after)
                elif cell == GRU:
                    h = _gru(gates + gate, H, H - j, from_h + gate, load(hs + at))
                else:
                    a = load_part(gates + gate, H - j)
                    h = tanh(a) if cell == RNN_TANH else clip(a, 0, inf)
                store(hs + after, h)
                store(outputs + at, h)


@Kernel
def recurrent_backward(layer: Layer, shard: Shard) -> None:
    cell, n, H, pitch = layer.option, shard.width, layer.output.width, layer.output.pitch
    product, last_state = (
        layer.tape if cell == GRU else layer.inputs,
        layer.states + (cell == LSTM) * 1,
    )
    gates, d_gates = values(shard, layer.inputs), gradients(shard, layer.inputs)
    from_h, d_from_h, wide = values(shard, product), gradients(shard, product), product.pitch
    hs, d_hs = values(shard, layer.states.slot), gradients(shard, layer.states.slot)
    cs, d_cs = values(shard, last_state.slot), gradients(shard, last_state.slot)
    outputs, d_outputs = values(shard, layer.output), gradients(shard, layer.output)
    for t in range(shard.job.steps - 1, -2, -1):
        carry_back(shard, layer.states, t + 1)
        if cell == LSTM:
            carry_back(shard, last_state, t + 1)
        if t < 0:
            break
        for row in range(t * n, t * n + n):
            for j in range(0, H, LANES):
                gate, at, after = row * wide + j, row * pitch + j, (row + n) * pitch + j
                own, d_own = gates + gate, d_gates + gate
                d_h = load(d_outputs + at) + load(d_hs + after)
                if cell == LSTM:
                    c, d_c = load(cs + at), load(d_cs + after)
                    store(d_cs + at, _lstm_backward(own, d_own, H, H - j, c, d_c, d_h))
                elif cell == GRU:
                    apart, d_apart, h = from_h + gate, d_from_h + gate, load(hs + at)
                    store(d_hs + at, _gru_backward(own, d_own, H, H - j, apart, d_apart, h, d_h))
                else:
                    h = load(outputs + at)
                    d_a = d_h * (1.0 - h * h) if cell == RNN_TANH else zero_unless_above(d_h, h, 0)
                    store(d_own, flush(d_a))
        affine_backward(shard, layer.weights, layer.states.slot, product, t * n, n, cell == GRU)
    if layer.learns:
        affine_gradients(shard, layer.weights, layer.states.slot, product)


KINDS = {
    "recurrent": LayerKind(
        recurrent_forward,
        recurrent_backward,
        multiplies=True,
        tape_width=lambda layer: 3 * layer.width if layer.option == GRU else 0,
    )
}
