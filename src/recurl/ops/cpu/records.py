"""What the kernels of a network are told, and what they all do with it.

A *shard* is some columns of the batch over all T steps. One thread takes it through every layer
while it is in that core's cache. Its *slots* hold a row for each step and column, time first, and
one step more, for the last state. Each slot has a twin for its gradient. Rows are padded to whole
vectors: the padding may be read and written, and means nothing.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from recurl.ops import program
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.matmul import multiply, multiply_unpacked, new_product, panel_size
from recurl.ops.cpu.pointers import Bytes, Floats, Integers, Record, Table
from recurl.ops.cpu.simd import LANES, Vector, add_to, clear, copy, load, load_part, store, vector

SKIP, WRITE, ADD = range(3)
"""What backward does with an input's gradient. Of those that read a slot, the last one writes."""


class LayerKind(NamedTuple):
    """What the executor must know of a kind of layer. The module of its kernels has `KINDS`."""

    forward: Kernel
    backward: Kernel | None  # None: no gradient passes
    multiplies: bool = False  # by its matrices, which are therefore packed in panels
    tape_width: Callable[[program.Layer], int] = lambda layer: 0  # what else backward needs
    # Floats for so many steps, if backward works the steps' states out again and none is kept.
    scratch_size: Callable[[program.Layer, int], int] | None = None
    counters: tuple[int, ...] = ()  # which of its states have no gradient
    table: Callable[[program.Layer], list[int]] = lambda layer: []  # for its kernels


class Slot(Record):
    start: int  # the pitches of the slots before it, summed
    pitch: int
    width: int


class Weight(Record):
    """[rows, width]. Its places count floats into `Job.packed`, and into a sum of gradients."""

    index: int  # in the job's tables
    rows: int
    width: int
    pitch: int
    is_matrix: bool  # of a product, and packed in panels; any other is only padded
    # Of a convolution [rows, channels * taps], or 0. It is always packed; for backward, taps
    # first. Its sums of gradients are transposed.
    taps: int
    forward: int
    backward: int
    gradient: int


class State(Record):
    """A layer's floats in a part of the state [B, size], and the slot with each step's."""

    before: int  # these three are indices in the job's tables
    initial: int
    after: int
    start: int
    size: int
    slot: Annotated[Any, Slot]


class Layer(Record):
    kernel: int  # the address of its forward or its backward
    option: int
    epsilon: float
    inputs: Annotated[Any, Slot]  # three at most
    passes: Integers  # for each input, in backward: SKIP, WRITE or ADD
    learns: bool  # a weight of its own needs a gradient
    output: Annotated[Any, Slot]
    tape: Annotated[Any, Slot]  # what else backward needs
    weights: Annotated[Any, Weight]
    states: Annotated[Any, State]
    table: Integers


class Job(Record):
    """A pass over `count` columns of arrays [T, B, ...], in `groups` for the threads."""

    layers: Annotated[Any, Layer]
    layer_count: int
    backward: Annotated[Any, Layer]  # those that pass on gradient, last first
    backward_count: int
    weights: Annotated[Any, Weight]
    weight_count: int
    packed: Floats
    packing: int  # 0: matrices are read where they lie; 1: packed for forward; 2: and for backward
    values: Table  # the weights, the input, the states and the outputs
    gradients: Table  # theirs, or null
    first: Bytes
    steps: int
    step_stride: int  # rows of its arrays
    column_stride: int
    columns: Integers
    count: int
    shard_width: int
    groups: int
    work: int  # about how many multiply-adds a pass forward takes
    shares: int  # into which work on the weights is divided
    keeps_tape: bool  # each shard has slots of its own; otherwise each thread has
    slots: Floats
    slot_gradients: Floats
    slots_size: int
    scratch: Floats
    scratch_size: int
    sums: Floats  # each group's gradients of the weights
    sums_size: int
    rounding: int  # the `Product.kernel` for backward's larger products


class Shard(Record):
    job: Annotated[Any, Job]
    columns: Integers
    width: int  # how many columns
    time: int  # the step of the job's arrays at which it begins
    rows: int
    slots: Floats
    slot_gradients: Floats
    scratch: Floats
    sums: Floats


@inline
def values(shard: Shard, slot: Slot) -> Floats:
    return shard.slots + slot.start * (shard.rows + shard.width)


@inline
def gradients(shard: Shard, slot: Slot) -> Floats:
    return shard.slot_gradients + slot.start * (shard.rows + shard.width)


@inline
def place(shard: Shard, t: int, b: int) -> int:
    """The row of the job's arrays that is this shard's step t and column b."""
    return (shard.time + t) * shard.job.step_stride + shard.columns[b] * shard.job.column_stride


@inline
def pass_on(target: Floats, gradient: Vector, how: int) -> None:
    if how != SKIP:
        store(target, gradient + load(target) if how == ADD else gradient)


@Kernel
def affine(
    shard: Shard, weights: Weight, x: Slot, y: Slot, first_row: int, rows: int, add: bool
) -> None:
    """y = x @ weight.T + bias on some rows; added to y if `add`. The bias is the next weight."""
    job, product = shard.job, new_product()
    product.a, product.a_row, product.a_depth = values(shard, x) + first_row * x.pitch, x.pitch, 1
    product.c, product.c_row = values(shard, y) + first_row * y.pitch, y.pitch
    product.bias, product.biased, product.add = job.packed + (weights + 1).forward, True, add
    if job.packing:
        product.b = job.packed + weights.forward
        product.b_depth, product.b_vector = LANES, panel_size(x.width)
        multiply(product, rows, x.width, y.width)
    else:
        product.b = job.values[weights.index]
        multiply_unpacked(product, rows, x.width, y.width)


@inline
def _rounding(shard: Shard, rows: int, depth: int) -> int:
    """In a smaller product, rounding the factors takes as long as it saves."""
    return shard.job.rounding if rows >= 16 and depth >= 32 else 0


@Kernel
def affine_backward(
    shard: Shard, weights: Weight, x: Slot, y: Slot, first_row: int, rows: int, add: bool
) -> None:
    """d_x = d_y @ weight on some rows; added to d_x if `add`."""
    product = new_product()
    product.a, product.a_row = gradients(shard, y) + first_row * y.pitch, y.pitch
    product.b, product.a_depth = shard.job.packed + weights.backward, 1
    product.b_depth, product.b_vector = LANES, panel_size(y.width)
    product.c, product.c_row = gradients(shard, x) + first_row * x.pitch, x.pitch
    product.add, product.kernel = add, _rounding(shard, rows, y.width)
    multiply(product, rows, y.width, x.width)


@Kernel
def affine_gradients(shard: Shard, weights: Weight, x: Slot, y: Slot) -> None:
    """Adds d_y.T @ x to the weight's gradient, and the rows of d_y to the bias's."""
    product, d_y = new_product(), gradients(shard, y)
    product.a, product.a_row, product.a_depth = d_y, 1, y.pitch
    product.b, product.b_depth, product.b_vector = values(shard, x), x.pitch, LANES
    product.c, product.c_row, product.add = shard.sums + weights.gradient, weights.pitch, True
    product.kernel = _rounding(shard, y.width, shard.rows)
    multiply(product, y.width, shard.rows, x.width)
    d_bias = shard.sums + (weights + 1).gradient
    for first_row in range(0, shard.rows, 32):
        for j in range(0, y.width, LANES):
            sums = vector(0)
            for row in range(first_row, min(first_row + 32, shard.rows)):
                sums += load(d_y + (row * y.pitch + j))
            store(d_bias + j, load(d_bias + j) + sums)


@inline
def state_row(shard: Shard, table: Table, index: int, state: State, b: int) -> Floats:
    return table[index] + (shard.columns[b] * state.size + state.start)


@inline
def source_of(shard: Shard, state: State, t: int, b: int) -> int:
    """In the job's tables: the state from which column b goes on at step 0, or at a reset."""
    return state.initial if shard.job.first[place(shard, t, b)] else state.before


@Kernel
def carry(shard: Shard, state: State, t: int) -> None:
    """Makes ready the state that step t reads. After the last step, hands it to the job."""
    job, slot = shard.job, state.slot
    for b in range(shard.width):
        row = values(shard, slot) + (t * shard.width + b) * slot.pitch
        if t == job.steps:
            copy(row, state_row(shard, job.values, state.after, state, b), slot.width)
        elif t == 0 or job.first[place(shard, t, b)]:
            source = state_row(shard, job.values, source_of(shard, state, t, b), state, b)
            for j in range(0, slot.width, LANES):
                store(row + j, load_part(source + j, slot.width - j))


@Kernel
def carry_back(shard: Shard, state: State, t: int) -> None:
    """`carry` for gradients: where step t read the initial state, its gradient goes there."""
    job, slot = shard.job, state.slot
    for b in range(shard.width):
        row = gradients(shard, slot) + (t * shard.width + b) * slot.pitch
        if t == job.steps:
            clear(row, slot.width)
            if job.gradients[state.after]:
                copy(state_row(shard, job.gradients, state.after, state, b), row, slot.width)
        elif t == 0 or job.first[place(shard, t, b)]:
            index = source_of(shard, state, t, b)
            if job.gradients[index]:
                add_to(row, state_row(shard, job.gradients, index, state, b), slot.width)
            clear(row, slot.width)
