"""The gated delta rule, as `ops/delta.py` defines it. Nothing else reads its inputs.

    inputs     [2 H]          each step's query and value
               [H]            its key
               [2 heads]      its decays and writing strengths
    state      [heads, D, D]  a row of values for each feature of a key
    option                    the number of heads

One head of one column goes through all steps at a time, so its matrix stays in the nearest cache.
Backward computes the matrices again, which is cheaper than keeping them.
"""

import math

from recurl.ops import program
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Floats, Record, on_stack
from recurl.ops.cpu.records import Layer, LayerKind, Shard, place, source_of, state_row
from recurl.ops.cpu.simd import (
    LANES,
    add_to,
    clear,
    copy,
    flush,
    fma,
    load,
    load_part,
    store,
    store_part,
    total,
    vector,
)
from recurl.ops.delta import EPSILON


class Terms(Record):
    """Where one head's inputs and output lie in one step, or their gradients."""

    query: Floats
    value: Floats
    key: Floats
    decay: Floats
    strength: Floats
    read: Floats


new_terms = on_stack(Terms)


def scratch_size(layer: program.Layer, T: int) -> int:
    """A *frame* for each step and two more: a matrix, with a last row for the step's error."""
    D = layer.width // layer.option
    return (T + 2) * (D + 1) * (D + -D % LANES)


@Kernel
def _find(terms: Terms, layer: Layer, shard: Shard, row: int, head: int, gradient: bool) -> None:
    H, x, k, gates = layer.output.width, layer.inputs, layer.inputs + 1, layer.inputs + 2
    at, rows = head * (H // layer.option), shard.rows + shard.width
    slots = shard.slot_gradients if gradient else shard.slots
    terms.query = slots + (x.start * rows + row * x.pitch + at)
    terms.key = slots + (k.start * rows + row * k.pitch + at)
    terms.decay = slots + (gates.start * rows + row * gates.pitch + head)
    terms.read = slots + (layer.output.start * rows + row * layer.output.pitch + at)
    terms.value, terms.strength = terms.query + H, terms.decay + layer.option


@inline
def _dot(a: Floats, b: Floats, count: int) -> float:
    sums = vector(0)
    for j in range(0, count, LANES):
        sums = fma(load_part(a + j, count - j), load_part(b + j, count - j), sums)
    return total(sums)


@inline
def _to_unit(x: Floats, count: int) -> float:
    return 1 / math.sqrt(_dot(x, x, count) + EPSILON)


@Kernel
def _step(terms: Terms, frame: Floats, after: Floats, D: int, pitch: int, reads: bool) -> None:
    """From the matrix in `frame` to the one `after`, which may be the same."""
    decay, key, query = vector(terms.decay[0]), terms.key, terms.query
    k_scale, q_scale = _to_unit(key, D), _to_unit(query, D)
    for j in range(0, D, LANES):
        held, read = vector(0), vector(0)
        for i in range(D):
            held = fma(key[i], load(frame + (i * pitch + j)), held)
        error = load_part(terms.value + j, D - j) - held * decay * k_scale
        store(frame + (D * pitch + j), error)
        written = error * (terms.strength[0] * k_scale)
        for i in range(D):
            row = flush(fma(key[i], written, decay * load(frame + (i * pitch + j))))
            store(after + (i * pitch + j), row)
            read = fma(query[i], row, read)
        if reads:
            store_part(terms.read + j, D - j, read * q_scale)


@Kernel
def _sweep(layer: Layer, shard: Shard, b: int, head: int, stride: int) -> None:
    """One head through all steps, its frames `stride` apart. With 0, it writes what is read."""
    job, state, D, terms = shard.job, layer.states, layer.output.width // layer.option, new_terms()
    pitch = D + -D % LANES
    for t in range(job.steps):
        frame = shard.scratch + t * stride
        if t == 0 or job.first[place(shard, t, b)]:
            given = state_row(shard, job.values, source_of(shard, state, t, b), state, b)
            for i in range(D):
                for j in range(0, D, LANES):
                    row = load_part(given + ((head * D + i) * D + j), D - j)
                    store(frame + (i * pitch + j), row)
        _find(terms, layer, shard, t * shard.width + b, head, False)
        _step(terms, frame, frame + stride, D, pitch, stride == 0)


@Kernel
def delta_forward(layer: Layer, shard: Shard) -> None:
    state, D = layer.states, layer.output.width // layer.option
    for b in range(shard.width):
        after = state_row(shard, shard.job.values, state.after, state, b)
        for head in range(layer.option):
            _sweep(layer, shard, b, head, 0)
            for i in range(D):
                copy(shard.scratch + i * (D + -D % LANES), after + (head * D + i) * D, D)


@Kernel
def _through_unit(x: Floats, d_x: Floats, scale: float, D: int) -> None:
    """From the gradient of u = scale x to that of x, in place: scale (d_u - u (u . d_u))."""
    along = _dot(x, d_x, D) * scale * scale
    for j in range(0, D, LANES):
        d_unit = load_part(d_x + j, D - j) - load_part(x + j, D - j) * along
        store_part(d_x + j, D - j, flush(d_unit * scale))


@Kernel
def _step_backward(
    terms: Terms, d: Terms, frame: Floats, d_matrix: Floats, D: int, pitch: int
) -> None:
    """Writes the gradients of a step's inputs, and takes `d_matrix` back to before the step."""
    key, query, decay, strength = terms.key, terms.query, terms.decay[0], terms.strength[0]
    k_scale, q_scale = _to_unit(key, D), _to_unit(query, D)
    d_decay, d_strength = vector(0), vector(0)
    for i in range(D):
        d.query[i], d.key[i] = 0, 0
    for j in range(0, D, LANES):
        error, d_read = load(frame + (D * pitch + j)), load_part(d.read + j, D - j)
        written, d_written = error * strength, vector(0)
        for i in range(D):
            d_row = fma(query[i], d_read * q_scale, load(d_matrix + (i * pitch + j)))
            store(d_matrix + (i * pitch + j), d_row)
            d_written = fma(key[i], d_row, d_written)
        d_strength = fma(d_written * k_scale, error, d_strength)
        d_error = flush(d_written * (k_scale * strength))
        store_part(d.value + j, D - j, d_error)
        for i in range(D):
            row, d_row = load(frame + (i * pitch + j)), load(d_matrix + (i * pitch + j))
            d.query[i] += total(fma(key[i], written * k_scale, row * decay) * d_read)
            d.key[i] += total(d_row * written - row * decay * d_error)
            d_kept = d_row - d_error * k_scale * key[i]
            d_decay = fma(d_kept, row, d_decay)
            store(d_matrix + (i * pitch + j), flush(d_kept * decay))
    d.decay[0], d.strength[0] = total(d_decay), total(d_strength)
    _through_unit(query, d.query, q_scale, D)
    _through_unit(key, d.key, k_scale, D)


@Kernel
def delta_backward(layer: Layer, shard: Shard) -> None:
    job, state, D = shard.job, layer.states, layer.output.width // layer.option
    terms, d_terms, pitch = new_terms(), new_terms(), D + -D % LANES
    stride = (D + 1) * pitch
    d_matrix = shard.scratch + (job.steps + 1) * stride
    for b in range(shard.width):
        for head in range(layer.option):
            _sweep(layer, shard, b, head, stride)
            clear(d_matrix, stride)
            for i in range(D if job.gradients[state.after] else 0):
                d_after = state_row(shard, job.gradients, state.after, state, b)
                copy(d_after + (head * D + i) * D, d_matrix + i * pitch, D)
            for t in range(job.steps - 1, -1, -1):
                _find(terms, layer, shard, t * shard.width + b, head, False)
                _find(d_terms, layer, shard, t * shard.width + b, head, True)
                _step_backward(terms, d_terms, shard.scratch + t * stride, d_matrix, D, pitch)
                if t == 0 or job.first[place(shard, t, b)]:
                    source = source_of(shard, state, t, b)
                    for i in range(D if job.gradients[source] else 0):
                        d_given = state_row(shard, job.gradients, source, state, b)
                        add_to(d_matrix + i * pitch, d_given + (head * D + i) * D, D)
                    clear(d_matrix, stride)


KINDS = {"delta": LayerKind(delta_forward, delta_backward, scratch_size=scratch_size)}
