"""The layers "pool" and "point", which `ops/entities.py` defines.

Their first input is a list. Its elements are gathered, a block of steps at a time, into a shard of
their own in the scratch, where the layer's weights make a stack of dense layers. So padding costs
next to nothing. No tape is kept: backward runs the stack again.
"""

import math
from typing import Annotated, Any

from recurl.ops import program
from recurl.ops.cpu.dense import activate, activate_backward
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard
from recurl.ops.cpu.pointers import Floats, Record, on_stack
from recurl.ops.cpu.records import (
    SKIP,
    WRITE,
    Layer,
    LayerKind,
    Shard,
    Slot,
    affine,
    affine_backward,
    affine_gradients,
    gradients,
    values,
)
from recurl.ops.cpu.simd import (
    LANES,
    add_to,
    clear,
    copy,
    if_less,
    load,
    load_part,
    store,
    store_part,
    vector,
)

_BLOCK = 48  # elements; the list that passes this is the last of its block
_POOL_DEPTH, _POINT_DEPTH = 2, 3  # their dense layers


class Block(Record):
    """The elements of the rows `start:stop` of a shard."""

    layer: Annotated[Any, Layer]
    shard: Annotated[Any, Shard]
    inner: Annotated[Any, Shard]  # has a row for each element
    depth: int
    size: int  # of an element, with its flag
    most: int  # how many of a list are read
    start: int
    stop: int


_new_block, _new_layer, _new_slot = on_stack(Block), on_stack(Layer), on_stack(Slot)


@Kernel
def _find(slot: Slot, layer: Layer, index: int) -> None:
    """Makes `slot` the inner one that the stack's layer `index` reads."""
    slot.start, slot.width, slot.pitch = 0, layer.weights.width, layer.weights.pitch
    for k in range(index):
        bias = layer.weights + (2 * k + 1)
        slot.start, slot.width, slot.pitch = slot.start + slot.pitch, bias.width, bias.pitch


@Kernel
def _open(block: Block, inner: Shard, layer: Layer, shard: Shard, depth: int) -> None:
    block.layer, block.shard, block.inner, block.depth = layer, shard, inner, depth
    block.size = layer.weights.width + 1
    block.most, last = layer.inputs.width // block.size, _new_slot()
    if depth == _POINT_DEPTH:
        block.most = min(block.most, layer.output.width)
    _find(last, layer, depth)
    inner.job, inner.sums, inner.slots = shard.job, shard.sums, shard.scratch
    inner.slot_gradients = shard.scratch + (_BLOCK + block.most) * (last.start + last.pitch)


@inline
def _row(shard: Shard, slot: Slot, row: int) -> Floats:
    return values(shard, slot) + row * slot.pitch


@inline
def _d_row(shard: Shard, slot: Slot, row: int) -> Floats:
    return gradients(shard, slot) + row * slot.pitch


@inline
def _has(block: Block, row: int, i: int) -> bool:
    return _row(block.shard, block.layer.inputs, row)[i * block.size] > 0.5


@Kernel
def _count(block: Block, row: int) -> int:
    """The inner rows of a list: its elements; in "point", then one for all that are absent."""
    count = 0
    for i in range(block.most):
        count += _has(block, row, i)
    return count + (block.depth == _POINT_DEPTH and count < block.most)


@Kernel
def _next(block: Block) -> bool:
    """Gathers the next block and runs the stack on it; false if there is none."""
    layer, shard, inner = block.layer, block.shard, block.inner
    x, y, points = _new_slot(), _new_slot(), block.depth == _POINT_DEPTH
    _find(x, layer, 0)
    _find(y, layer, 1)
    block.start, inner.rows, inner.width = block.stop, 0, _BLOCK + block.most
    while block.stop < shard.rows and inner.rows < _BLOCK:
        row, at, count = block.stop, inner.rows, _count(block, block.stop)
        # A slot's place goes by the sum of these two, which stays.
        block.stop, inner.rows, inner.width = row + 1, at + count, inner.width - count
        for k in range(at, at + count):
            clear(_row(inner, x, k), x.width)
            if points:
                copy(_row(shard, layer.inputs + 1, row), _row(inner, y, k), y.width)
        for i in range(block.most):
            if _has(block, row, i):
                element = _row(shard, layer.inputs, row) + (i * block.size + 1)
                copy(element, _row(inner, x, at), x.width)
                at += 1
    dense = _new_layer()
    for k in range(block.depth):
        _find(x, layer, k)
        _find(y, layer, k + 1)
        affine(inner, layer.weights + 2 * k, x, y, 0, inner.rows, points and k == 0)
        dense.output, dense.option = y, layer.option if k < 2 else 0
        activate(dense, inner)
    return block.start < block.stop


@Kernel
def _backward(block: Block) -> None:
    """From the gradient of the stack's outputs to those of its weights and of the list."""
    layer, shard, inner = block.layer, block.shard, block.inner
    dense, x, y, how = _new_layer(), _new_slot(), _new_slot(), layer.passes[0]
    for k in range(block.depth - 1, -1, -1):
        _find(x, layer, k)
        _find(y, layer, k + 1)
        dense.output, dense.option = y, layer.option if k < 2 else 0
        activate_backward(dense, inner)
        if layer.learns:
            affine_gradients(inner, layer.weights + 2 * k, x, y)
        if k or how != SKIP:
            affine_backward(inner, layer.weights + 2 * k, x, y, 0, inner.rows, False)
    first = 0
    for row in range(block.start, block.start if how == SKIP else block.stop):
        d_list, at = _d_row(shard, layer.inputs, row), first
        if how == WRITE:
            clear(d_list, layer.inputs.width)
        for i in range(block.most):
            if _has(block, row, i):
                add_to(_d_row(inner, x, at), d_list + (i * block.size + 1), x.width)
                at += 1
        first += _count(block, row)


@Kernel
def pool_forward(layer: Layer, shard: Shard) -> None:
    block, inner, codes = _new_block(), new_shard(), _new_slot()
    _open(block, inner, layer, shard, _POOL_DEPTH)
    _find(codes, layer, _POOL_DEPTH)
    width = codes.width
    while _next(block):
        first = 0
        for row in range(block.start, block.stop):
            y, count = _row(shard, layer.output, row), _count(block, row)
            clear(y, layer.output.width)
            for j in range(0, width, LANES):
                sums, highest = vector(0), vector(0)
                for k in range(first, first + count):
                    code = load(_row(inner, codes, k) + j)
                    sums, highest = sums + code, if_less(code, highest, highest, code)
                store_part(y + j, width - j, sums / max(count, 1))
                store_part(y + (width + j), width - j, highest)
            y[2 * width], first = math.log(1.0 + count), first + count


@Kernel
def pool_backward(layer: Layer, shard: Shard) -> None:
    """As in PyTorch, the elements that tie for a maximum share its gradient."""
    block, inner, codes = _new_block(), new_shard(), _new_slot()
    _open(block, inner, layer, shard, _POOL_DEPTH)
    _find(codes, layer, _POOL_DEPTH)
    width = codes.width
    while _next(block):
        first = 0
        for row in range(block.start, block.stop):
            y, d_y = _row(shard, layer.output, row), _d_row(shard, layer.output, row)
            count = _count(block, row)
            for j in range(0, width if count else 0, LANES):
                highest, ties = load_part(y + (width + j), width - j), vector(0)
                for k in range(first, first + count):
                    ties += if_less(load(_row(inner, codes, k) + j), highest, 0, 1)
                d_mean = load_part(d_y + j, width - j) / count
                d_both = d_mean + load_part(d_y + (width + j), width - j) / ties
                for k in range(first, first + count):
                    code = load(_row(inner, codes, k) + j)
                    store(_d_row(inner, codes, k) + j, if_less(code, highest, d_mean, d_both))
            first += count
        _backward(block)


@Kernel
def point_forward(layer: Layer, shard: Shard) -> None:
    """Its second input is the query."""
    block, inner, scores = _new_block(), new_shard(), _new_slot()
    _open(block, inner, layer, shard, _POINT_DEPTH)
    _find(scores, layer, _POINT_DEPTH)
    while _next(block):
        end = 0
        for row in range(block.start, block.stop):
            y, at, end = _row(shard, layer.output, row), end, end + _count(block, row)
            clear(y, layer.output.width)
            for i in range(block.most):
                y[i] = _row(inner, scores, at if _has(block, row, i) else end - 1)[0]
                at += _has(block, row, i)


@Kernel
def point_backward(layer: Layer, shard: Shard) -> None:
    block, inner, scores, sums = _new_block(), new_shard(), _new_slot(), _new_slot()
    _open(block, inner, layer, shard, _POINT_DEPTH)
    _find(scores, layer, _POINT_DEPTH)
    _find(sums, layer, 1)
    how = layer.passes[1]
    while _next(block):
        clear(gradients(inner, scores), inner.rows * scores.pitch)
        end = 0
        for row in range(block.start, block.stop):
            d_y, at, end = _d_row(shard, layer.output, row), end, end + _count(block, row)
            for i in range(block.most):
                _d_row(inner, scores, at if _has(block, row, i) else end - 1)[0] += d_y[i]
                at += _has(block, row, i)
        _backward(block)
        end = 0
        for row in range(block.start, block.start if how == SKIP else block.stop):
            d_query, at, end = _d_row(shard, layer.inputs + 1, row), end, end + _count(block, row)
            if how == WRITE:
                clear(d_query, sums.width)
            for k in range(at, end):
                add_to(_d_row(inner, sums, k), d_query, sums.width)


def _scratch_size(layer: program.Layer, steps: int) -> int:
    """The inner slots, and their twins."""
    widths = [layer.weights[0][1], *(width for (width,) in layer.weights[1::2])]
    return 2 * (_BLOCK + layer.elements) * sum(-(-width // LANES) * LANES for width in widths)


KINDS = {
    "pool": LayerKind(pool_forward, pool_backward, multiplies=True, scratch_size=_scratch_size),
    "point": LayerKind(point_forward, point_backward, multiplies=True, scratch_size=_scratch_size),
}
