"""The matrix product behind every layer, and how weights are laid out for it.

A recurrent step multiplies a few rows by the same weights again and again. BLAS lays the weights
out anew on every call, which for so few rows costs more than the arithmetic. Here they are laid
out once, in *panels* [ceil(N / LANES), K, LANES], padded with zeros.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from recurl.ops.cpu import simd
from recurl.ops.cpu.jit import VECTOR_BITS, Kernel, inline
from recurl.ops.cpu.pointers import Floats, Record, offset, on_stack
from recurl.ops.cpu.simd import (
    FLOATS,
    LANES,
    clear,
    fma,
    load_part,
    store,
    total,
    transpose_block,
    vector,
)

AREA = 24 if VECTOR_BITS == 512 else 6
"""How many vectors of sums stay in the CPU's registers."""

DEPTH_BLOCK = 64  # rows of a tile's panels that stay in the first-level cache
ROW_BLOCK = 96
_TILES = [(rows, wide) for rows in (6, 4, 2, 1) for wide in (4, 2, 1) if rows * wide <= AREA]


class Product(Record):
    """c[m, n] = sum over k of a[m, k] b[k, n]; plus bias[n] if `biased`, plus c[m, n] if `add`.

    Strides count floats. The rows of b, c and `bias` are read and written in whole vectors.
    """

    a: Floats
    a_row: int
    a_depth: int
    b: Floats
    b_depth: int
    b_vector: int
    c: Floats
    c_row: int
    bias: Floats
    biased: bool
    add: bool


new_product = on_stack(Product)


@simd.emitted(types.void, Product.numba_type, *[types.int64] * 3)
def _tile(builder: Any, product: Any, rows: Any, wide: Any, depth: Any) -> None:
    """The product for `rows` x `wide` vectors of c, one of `_TILES`, with its sums in registers.

    Each sum takes its terms in the order of k, so that no result depends on the tiling.
    """
    word = rows.type
    fields = {
        name: builder.load(offset(builder, product, word(8 * i), word))
        for i, name in enumerate(Product.numba_type.fields)
    }

    def at(name: str, *steps: tuple[Any, Any]) -> Any:
        address = builder.inttoptr(fields[name], product.type)
        for count, stride in steps:
            floats = builder.mul(word(count) if isinstance(count, int) else count, stride)
            address = offset(builder, address, builder.mul(floats, word(4)))
        return address

    def emit(cells: list[tuple[int, int]]) -> None:
        places = {(m, v): at("c", (m, fields["c_row"]), (v, word(LANES))) for m, v in cells}
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with builder.if_then(cgutils.is_not_null(builder, fields["add"])):
            for cell in cells:
                builder.store(simd.load(builder, places[cell]), sums[cell])
        with builder.if_then(cgutils.is_not_null(builder, fields["biased"])):
            for m, v in cells:
                bias = simd.load(builder, at("bias", (v, word(LANES))))
                builder.store(builder.fadd(builder.load(sums[m, v]), bias), sums[m, v])
        with cgutils.for_range(builder, depth) as k:
            for m, v in cells:
                a = at("a", (m, fields["a_row"]), (k.index, fields["a_depth"]))
                a = builder.load(builder.bitcast(a, ir.FloatType().as_pointer()))
                b = at("b", (v, fields["b_vector"]), (k.index, fields["b_depth"]))
                terms = simd.broadcast(builder, a), simd.load(builder, b), builder.load(sums[m, v])
                builder.store(fma(builder, *terms), sums[m, v])
        for cell in cells:
            store(builder, places[cell], builder.load(sums[cell]))

    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, word(8)), wide), done)
    for tall, broad in _TILES:
        builder.position_at_end(block := builder.append_basic_block())
        switch.add_case(word(8 * tall + broad), block)
        emit([(m, v) for m in range(tall) for v in range(broad)])
        builder.branch(done)
    builder.position_at_end(done)


@Kernel
def multiply(product: Product, rows: int, depth: int, width: int) -> None:
    """`product`, for a [rows, depth] and b [depth, width]."""
    part, vectors = new_product(), (width + LANES - 1) // LANES
    part.a_row, part.a_depth, part.c_row = product.a_row, product.a_depth, product.c_row
    part.b_depth, part.b_vector = product.b_depth, product.b_vector
    block = DEPTH_BLOCK if rows > 6 else depth  # few rows use each weight only once
    for first_row in range(0, rows, ROW_BLOCK):
        last_row, k = min(first_row + ROW_BLOCK, rows), 0
        while k < depth:
            part.add, part.biased, v = product.add or k > 0, product.biased and k == 0, 0
            while v < vectors:
                wide, row = 4, first_row
                while wide > vectors - v or wide * min(rows, 4) > AREA:
                    wide //= 2
                part.b = product.b + (k * product.b_depth + v * product.b_vector)
                part.bias = product.bias + v * LANES
                while row < last_row:
                    left = last_row - row
                    tall = 6 if left >= 6 and left != 8 else 4 if left >= 4 else min(left, 2)
                    part.a = product.a + (row * product.a_row + k * product.a_depth)
                    part.c = product.c + (row * product.c_row + v * LANES)
                    _tile(part, tall, wide, min(block, depth - k))
                    row += tall
                v += wide
            k += block


@Kernel
def multiply_unpacked(product: Product, rows: int, depth: int, width: int) -> None:
    """`multiply` with b as PyTorch holds a weight, [width, depth]: for too few rows to pack it."""
    for row in range(0 if product.add else rows):
        clear(product.c + row * product.c_row, width)
    for n in range(width):
        for row in range(rows):
            sums, a, b = vector(0), product.a + row * product.a_row, product.b + n * depth
            for k in range(0, depth, LANES):
                sums = fma(load_part(a + k, depth - k), load_part(b + k, depth - k), sums)
            product.c[row * product.c_row + n] += total(sums) + product.bias[n]


@inline
def panel_size(depth: int) -> int:
    """An odd number of cache lines, or the panels that a tile reads would share cache sets."""
    return (depth | 1) * LANES


@inline
def pack(matrix: Floats, rows: int, width: int, panels: Floats, start: int, stop: int) -> None:
    """Rows `start:stop` of `matrix` [rows, width], into its panels."""
    for row in range(start, stop):
        for j in range(0, width, LANES):
            target = panels + (j // LANES * panel_size(rows) + row * LANES)
            store(target, load_part(matrix + (row * width + j), width - j))


@inline
def pack_transposed(matrix: Floats, width: int, panels: Floats, start: int, stop: int) -> None:
    """The same into the panels of its transpose. `start` is a multiple of `LANES`."""
    for row in range(start, (stop + LANES - 1) // LANES * LANES, 8):
        source = matrix + row * width
        target = panels + (row // LANES * panel_size(width) + row % LANES)
        done = width - width % 8 if row + 8 <= stop else 0
        for k in range(0, done, 8):
            transpose_block(source + k, width, target + k * LANES)
        for k in range(done, width):
            for i in range(8):
                target[k * LANES + i] = source[i * width + k] if row + i < stop else 0.0
