"""Muon's step, as `ops/muon.py` defines it. A thread takes a block through it all, in its cache.

The block is held as a tall matrix X, padded with zeros. With G = X'X, an iteration is

    X = X (a + b G + c G^2) = c X ((G + b / 2c)^2 + a / c - (b / 2c)^2)

Both squares are symmetric, so little more than half of each is computed.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from numpy import inf

from recurl.ops.cpu import tuning
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.matmul import multiply, new_product
from recurl.ops.cpu.pointers import Floats, Record, Table
from recurl.ops.cpu.simd import (
    LANES,
    clear,
    clip,
    flush,
    fma,
    largest,
    load,
    load_part,
    store,
    store_part,
    total,
    transpose_block,
    vector,
    zero_unless_above,
)
from recurl.ops.cpu.threads import share_out
from recurl.ops.muon import ITERATIONS, NEGLIGIBLE, QUINTIC, STEP_SIZE

_A, _B, _C = QUINTIC
_SHIFT = _B / (2 * _C)


class Block(Record):
    rows: int
    columns: int
    start: int  # within its tensors
    gradient: int  # its index in a table
    weight: Floats
    means: Floats


class Step(Record):
    blocks: Annotated[Any, Block]
    count: int
    gradients: Table
    scratch: Floats  # four matrices for each thread
    tall_size: int
    square_size: int
    rate: float
    beta: float


@inline
def _padded(size: int) -> int:
    return size + -size % LANES


@Kernel
def _transpose(x: Floats, y: Floats, rows: int, columns: int, x_pitch: int, y_pitch: int) -> None:
    for i in range(0, rows, 8):
        for j in range(0, columns, 8):
            transpose_block(x + (i * x_pitch + j), x_pitch, y + (j * y_pitch + i), y_pitch)


@Kernel
def _square(x: Floats, y: Floats, rows: int, width: int, diagonal: float) -> None:
    """y = x'x + diagonal, for x [rows, width]."""
    product, pitch = new_product(), width + LANES
    product.a, product.a_row, product.a_depth = x, 1, pitch
    product.b_depth, product.b_vector, product.c_row = pitch, LANES, pitch
    for j in range(0, width, LANES):
        product.b, product.c = x + j, y + j
        multiply(product, j + LANES, rows, LANES)
        _transpose(y + j, y + j * pitch, j, LANES, pitch, pitch)
    for i in range(width):
        y[i * pitch + i] += diagonal


@Kernel
def _look_ahead(step: Step, block: Block, x: Floats, pitch: int) -> float:
    """Moves the mean, and writes the matrix to make orthogonal, over its largest entry, to x.

    Returns its norm.
    """
    beta, columns, peak, squares = step.beta, block.columns, vector(1e-30), vector(0)
    for row in range(block.rows):
        start = block.start + row * columns
        gradient, means = step.gradients[block.gradient] + start, block.means + start
        for j in range(0, columns, LANES):
            g = load_part(gradient + j, columns - j) * (1 - beta)
            m = flush(fma(beta, load_part(means + j, columns - j), g))
            store_part(means + j, columns - j, m)
            ahead = fma(beta, m, g)
            store(x + (row * pitch + j), ahead)
            peak = clip(ahead, clip(0.0 - ahead, peak, inf), inf)
    scale = 1 / largest(peak)
    for at in range(0, block.rows * pitch, LANES):
        unit = load(x + at) * scale
        unit = zero_unless_above(unit, unit, NEGLIGIBLE)
        store(x + at, unit)
        squares = fma(unit, unit, squares)
    return math.sqrt(total(squares))


@Kernel
def _step(step: Step, share: int, thread: int) -> None:
    block, product = step.blocks + share, new_product()
    x = step.scratch + thread * 2 * (step.tall_size + step.square_size)
    y, gram = x + step.tall_size, x + 2 * step.tall_size
    rows, columns, factor = _padded(block.rows), _padded(block.columns), gram + step.square_size
    tall, width, own_pitch = max(rows, columns), min(rows, columns), columns + LANES
    pitch, given = width + LANES, x if rows < columns else y
    clear(given, rows * own_pitch)
    scale = 1 / max(_look_ahead(step, block, given, own_pitch), 1.0)
    if rows < columns:
        _transpose(x, y, rows, columns, own_pitch, pitch)
    product.a, product.a_row, product.a_depth, product.c, product.c_row = x, pitch, 1, y, pitch
    product.b, product.b_depth, product.b_vector = factor, pitch, LANES
    for _ in range(ITERATIONS):
        for at in range(0, tall * pitch, LANES):
            part = load(y + at)
            store(x + at, zero_unless_above(part, part, 1e-12) * scale)
        _square(x, gram, tall, width, _SHIFT)
        _square(gram, factor, width, width, _A / _C - _SHIFT**2)
        multiply(product, tall, width, width)
        scale = _C
    if rows < columns:
        _transpose(y, x, columns, rows, pitch, own_pitch)
    size = -_C * step.rate * STEP_SIZE * math.sqrt(max(block.rows, block.columns))
    for row in range(block.rows):
        weight, change = block.weight + (block.start + row * block.columns), given + row * own_pitch
        for j in range(0, block.columns, LANES):
            left = block.columns - j
            store_part(weight + j, left, fma(size, load(change + j), load_part(weight + j, left)))


def step_on(blocks: Sequence[tuple[int, ...]], gradients: int) -> Step:
    """From the fields of each `Block`. The largest go first, so that the threads end together."""
    blocks = sorted(blocks, key=lambda block: -block[0] * block[1] * min(block[:2]))
    sides = [sorted(_padded(side) + LANES for side in block[:2]) for block in blocks]
    step = Step.of(blocks=Block.array(blocks), count=len(blocks), gradients=gradients)
    step.tall_size, step.square_size = max(a * b for a, b in sides), max(a * a for a, _ in sides)
    return step


def take_step(step: Step, rate: float, beta: float) -> None:
    size = min(step.count, tuning.thread_count()) * 2 * (step.tall_size + step.square_size)
    if len(step.owned.get("scratch", ())) < size:
        step.set(scratch=torch.zeros(size, dtype=torch.float32, device="cpu"))
    step.rate, step.beta = rate, beta
    share_out(_step, step, step.count, ITERATIONS * step.tall_size * math.isqrt(step.square_size))
