"""Attention over a sliding window of W steps, with relative positions and resets.

    input      [3 H]         each step's query, key and value; nothing else reads it
    weight     [H, W]        positions, added to the keys of a window, oldest first
    states     [2 H, W - 1]  the cache: earlier keys and values, oldest first
               [1]           the length: how many of those count
    option                   the number of heads

Time is the last axis, so that a window is a run of vectors. Each episode's keys and values are
laid out behind its cache on a *line* [2 H, W + T], where step t's window is `t : t + W`. Backward
recomputes the attention weights, which is cheaper than keeping them.
"""

from numpy import inf

from recurl.ops import program
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Floats
from recurl.ops.cpu.records import (
    Layer,
    LayerKind,
    Shard,
    gradients,
    place,
    source_of,
    state_row,
    values,
)
from recurl.ops.cpu.simd import (
    LANES,
    add_to,
    clear,
    clip,
    copy,
    exp,
    fma,
    largest,
    load,
    load_part,
    store,
    store_part,
    total,
    vector,
)


def scratch_size(layer: program.Layer, T: int) -> int:
    """A line and its gradient; a window's weights and theirs."""
    H, W = layer.weights[0]
    return 4 * H * (W + T) + 2 * (W + LANES) + LANES


@Kernel
def _lay_out(layer: Layer, shard: Shard, b: int, begin: int) -> int:
    """Puts the episode that goes on from step `begin` on the line; returns where it ends."""
    job, H, W, x = shard.job, layer.output.width, layer.weights.width, layer.inputs
    line, span, end = shard.scratch, W + job.steps, begin
    cache = state_row(shard, job.values, source_of(shard, layer.states, begin, b), layer.states, b)
    for row in range(2 * H):
        copy(cache + row * (W - 1), line + (row * span + begin), W - 1)
    while end == begin or (end < job.steps and not job.first[place(shard, end, b)]):
        step = values(shard, x) + ((end * shard.width + b) * x.pitch + H)
        for row in range(2 * H):
            line[row * span + W - 1 + end] = step[row]
        end += 1
    return end


@inline
def _length(layer: Layer, shard: Shard, b: int, begin: int) -> float:
    index = source_of(shard, layer.states + 1, begin, b)
    return state_row(shard, shard.job.values, index, layer.states + 1, b)[0]


@Kernel
def _weigh(
    layer: Layer, shard: Shard, weights: Floats, b: int, t: int, head: int, seen: float
) -> int:
    """softmax(query . (key + position)) over step t and `seen` before it; returns their number."""
    H, W, x = layer.output.width, layer.weights.width, layer.inputs
    count = int(min(seen, W - 1)) + 1 if seen > 0 else 1
    query = values(shard, x) + (t * shard.width + b) * x.pitch
    keys, span = shard.scratch + (t + W - count), W + shard.job.steps
    positions, peak = shard.job.packed + (layer.weights.forward + W - count), vector(-inf)
    for j in range(0, count, LANES):
        score = vector(0)
        for row in range(head * H // layer.option, (head + 1) * H // layer.option):
            key = load_part(keys + (row * span + j), count - j)
            position = load_part(positions + (row * layer.weights.pitch + j), count - j)
            score = fma(query[row], key + position, score)
        store(weights + j, -inf)
        store_part(weights + j, count - j, score)
        peak = clip(load(weights + j), peak, inf)
    highest, sums = largest(peak), vector(0)
    for j in range(0, count, LANES):
        weight = exp(load(weights + j) - highest)
        store(weights + j, weight)
        sums += weight
    scale = 1 / total(sums)
    for j in range(0, count, LANES):
        store(weights + j, load_part(weights + j, count - j) * scale)
    return count


@inline
def _dot(weights: Floats, row: Floats, count: int) -> float:
    sums = vector(0)
    for j in range(0, count, LANES):
        sums = fma(load(weights + j), load_part(row + j, count - j), sums)
    return total(sums)


@inline
def _spread(weights: Floats, scale: float, row: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        store_part(row + j, count - j, fma(scale, load(weights + j), load_part(row + j, count - j)))


@Kernel
def attention_forward(layer: Layer, shard: Shard) -> None:
    job, H, W, heads = shard.job, layer.output.width, layer.weights.width, layer.option
    line, span, lengths = shard.scratch, W + job.steps, layer.states + 1
    weights = line + 4 * H * span
    for b in range(shard.width):
        end, length = 0, 0.0
        while end < job.steps:
            begin = end
            end, length = _lay_out(layer, shard, b, begin), _length(layer, shard, b, begin)
            for t in range(begin, end):
                read = values(shard, layer.output) + (t * shard.width + b) * layer.output.pitch
                clear(read, H)
                for head in range(heads):
                    count = _weigh(layer, shard, weights, b, t, head, length)
                    for row in range(head * H // heads, (head + 1) * H // heads):
                        read[row] = _dot(weights, line + ((H + row) * span + t + W - count), count)
                length += 1
        cache = state_row(shard, job.values, layer.states.after, layer.states, b)
        for row in range(2 * H):
            copy(line + (row * span + job.steps), cache + row * (W - 1), W - 1)
        state_row(shard, job.values, lengths.after, lengths, b)[0] = min(length, W - 1)


@Kernel
def _step_backward(layer: Layer, shard: Shard, b: int, t: int, head: int, seen: float) -> None:
    """Writes the gradient of one head's query, and adds to those of the line and the positions."""
    H, W, x, heads = layer.output.width, layer.weights.width, layer.inputs, layer.option
    span, step, pitch = W + shard.job.steps, t * shard.width + b, layer.weights.pitch
    weights = shard.scratch + 4 * H * span
    count = _weigh(layer, shard, weights, b, t, head, seen)
    d_scores, line, mean = weights + (W + LANES), shard.scratch + (t + W - count), vector(0)
    query, d_query = values(shard, x) + step * x.pitch, gradients(shard, x) + step * x.pitch
    d_read, d_line = gradients(shard, layer.output) + step * layer.output.pitch, line + 2 * H * span
    positions = shard.job.packed + (layer.weights.forward + W - count)
    d_positions = shard.sums + (layer.weights.gradient + W - count)
    start, stop = head * H // heads, (head + 1) * H // heads
    for j in range(0, count, LANES):
        d_weight = vector(0)
        for row in range(start, stop):
            d_weight = fma(
                d_read[row], load_part(line + ((H + row) * span + j), count - j), d_weight
            )
        store(d_scores + j, d_weight)
        mean = fma(load(weights + j), d_weight, mean)
    for j in range(0, count, LANES):
        store(d_scores + j, load(weights + j) * (load(d_scores + j) - total(mean)))
    for row in range(start, stop):
        from_keys = _dot(d_scores, line + row * span, count)
        d_query[row] = from_keys + _dot(d_scores, positions + row * pitch, count)
        _spread(d_scores, query[row], d_line + row * span, count)
        _spread(d_scores, query[row], d_positions + row * pitch, count)
        _spread(weights, d_read[row], d_line + (H + row) * span, count)


@Kernel
def attention_backward(layer: Layer, shard: Shard) -> None:
    job, H, W, x = shard.job, layer.output.width, layer.weights.width, layer.inputs
    span, cache = W + job.steps, layer.states
    d_line = shard.scratch + 2 * H * span
    for b in range(shard.width):
        end = 0
        while end < job.steps:
            begin = end
            end, length = _lay_out(layer, shard, b, begin), _length(layer, shard, b, begin)
            for row in range(2 * H):
                clear(d_line + (row * span + begin), end - begin + W - 1)
            if end == job.steps and job.gradients[cache.after]:
                d_last = state_row(shard, job.gradients, cache.after, cache, b)
                for row in range(2 * H):
                    copy(d_last + row * (W - 1), d_line + (row * span + end), W - 1)
            for head in range(layer.option):
                for t in range(begin, end):
                    _step_backward(layer, shard, b, t, head, length + (t - begin))
            for t in range(begin, end):
                d_x = gradients(shard, x) + ((t * shard.width + b) * x.pitch + H)
                for row in range(2 * H):
                    d_x[row] = d_line[row * span + W - 1 + t]
            source = source_of(shard, cache, begin, b)
            if job.gradients[source]:
                d_cache = state_row(shard, job.gradients, source, cache, b)
                for row in range(2 * H):
                    add_to(d_line + (row * span + begin), d_cache + row * (W - 1), W - 1)


KINDS = {
    "attention": LayerKind(
        attention_forward, attention_backward, scratch_size=scratch_size, counters=(1,)
    )
}
