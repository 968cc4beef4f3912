"""The matrix product behind every layer, and how weights are laid out for it.

A recurrent step multiplies a few rows by the same weights again and again. BLAS lays the weights
out anew on every call, which for so few rows costs more than the arithmetic. Here they are laid
out once, in *panels* [ceil(N / LANES), K, LANES], padded with zeros.
"""

import functools
from typing import Annotated, Any

from llvmlite import ir

from recurl.ops.cpu import simd
from recurl.ops.cpu.jit import VECTOR_BITS, Kernel, address_of, inline
from recurl.ops.cpu.pointers import Floats, Integers, Record, call, emitted, local, offset, on_stack
from recurl.ops.cpu.simd import (
    FLOATS,
    LANES,
    clear,
    fma,
    load,
    load_part,
    store,
    total,
    transpose_block,
    vector,
)
from recurl.ops.cpu.threads import in_pieces, pieces_for

AREA = 24 if VECTOR_BITS == 512 else 6
"""How many vectors of sums stay in the CPU's registers."""

DEPTH_BLOCK = 64 if VECTOR_BITS == 512 else 128  # rows of panels that stay in the nearest cache
SPARSE_DEPTH, _SPARSE_SHARE = 1024, 32  # from that depth, if at most one in so many is not 0
ROW_BLOCK = 96


@inline
def _registers(rows: int) -> int:
    """For each vector of a tile's width. Three rows leave too few for a wider tile's factors."""
    return rows + (rows == 3)


_TILES = [
    (rows, wide) for rows in range(1, 7) for wide in (4, 2, 1) if _registers(rows) * wide <= AREA
]


class Product(Record):
    """c[m, n] = sum over k of a[m, k] b[k, n]; plus bias[n] if `biased`, plus c[m, n] if `add`.

    Strides count floats. The rows of b, c and `bias` are read and written in whole vectors. With
    tables in place of its strides, a[m, k] lies at `row_places[m] + depth_places[k]`.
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
    row_places: Integers
    depth_places: Integers
    kernel: int  # the address of one that stands in for `multiply_part`, or 0


class _Cut(Record):
    product: Annotated[Any, Product]
    rows: int
    depth: int
    width: int
    pieces: int


new_product, _new_cut = on_stack(Product), on_stack(_Cut)


def emit_tile(
    builder: Any,
    product: Any,
    rows: Any,
    wide: Any,
    depth: Any,
    by_tables: bool = False,
    multiply_add: Any = fma,
) -> None:
    """The product for `rows` x `wide` vectors of c, one of `_TILES`, with its sums in registers.

    Each sum takes its terms in the order of k, so that no result depends on the tiling.
    """
    word = rows.type
    fields = {
        name: builder.load(offset(builder, product, word(8 * i), word))
        for i, name in enumerate(Product.kernel_type.fields)
    }

    def at(name: str, *steps: tuple[Any, Any]) -> Any:
        address = builder.inttoptr(fields[name], product.type)
        for count, stride in steps:
            floats = builder.mul(word(count) if isinstance(count, int) else count, stride)
            address = offset(builder, address, builder.mul(floats, word(4)))
        return address

    def place_in(table: str, index: Any) -> Any:
        return builder.load(
            builder.gep(builder.inttoptr(fields[table], word.as_pointer()), [index])
        )

    def emit(cells: list[tuple[int, int]]) -> None:
        places = {(m, v): at("c", (m, fields["c_row"]), (v, word(LANES))) for m, v in cells}
        sums, counter = {cell: local(builder, FLOATS) for cell in cells}, local(builder, word)
        for place in (*sums.values(), counter):
            builder.store(place.type.pointee(None), place)
        with builder.if_then(builder.icmp_signed("!=", fields["add"], word(0))):
            for cell in cells:
                builder.store(simd.load(builder, places[cell]), sums[cell])
        with builder.if_then(builder.icmp_signed("!=", fields["biased"], word(0))):
            for m, v in cells:
                bias = simd.load(builder, at("bias", (v, word(LANES))))
                builder.store(builder.fadd(builder.load(sums[m, v]), bias), sums[m, v])
        starts = [
            (place_in("row_places", word(m)), word(1)) if by_tables else (m, fields["a_row"])
            for m in range(cells[-1][0] + 1)
        ]
        loop, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        k = builder.load(counter)
        along = (place_in("depth_places", k), word(1)) if by_tables else (k, fields["a_depth"])
        bs = {v: at("b", (v, fields["b_vector"]), (k, fields["b_depth"])) for _, v in cells[-4:]}
        bs = {v: simd.load(builder, b) for v, b in bs.items()}
        for m, v in cells:
            if v == 0:
                a = at("a", starts[m], along)
                a = builder.load(builder.bitcast(a, ir.FloatType().as_pointer()))
                a = simd.broadcast(builder, a)
            builder.store(multiply_add(builder, a, bs[v], builder.load(sums[m, v])), sums[m, v])
        builder.store(k := builder.add(k, word(1)), counter)
        builder.cbranch(builder.icmp_signed("<", k, depth), loop, end)
        builder.position_at_end(end)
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


_tile, _tile_by_tables = (
    emitted(None, Product, int, int, int)(functools.partial(emit_tile, by_tables=by_tables))
    for by_tables in (False, True)
)


@inline
def tile_rows(left: int) -> int:
    """Of so many rows that are `left`. Fewer than 4 keep too few sums going to fill the CPU."""
    return left if left <= 6 else 6 if left >= 10 else (left + 1) // 2


@inline
def _is_sparse(product: Product, top: int, bottom: int, depth: int) -> bool:
    """Whether these rows of a are long and nearly all zeros, as codes and changes of images are."""
    if depth < SPARSE_DEPTH or product.a_depth != 1 or product.row_places:
        return False
    left = (bottom - top) * depth // _SPARSE_SHARE
    for row in range(top, bottom):
        for k in range(depth):
            left -= product.a[row * product.a_row + k] != 0
            if left < 0:
                return False
    return True


@inline
def _multiply_sparse(product: Product, row: int, depth: int, start: int, stop: int) -> None:
    """Reads only the rows of b that count. The sums are those of `_tile`, bit for bit."""
    a, c = product.a + row * product.a_row, product.c + row * product.c_row
    for j in range(start * LANES, stop * LANES, LANES):
        begun = load(c + j) if product.add else vector(0)
        store(c + j, begun + load(product.bias + j) if product.biased else begun)
    for k in range(depth):
        if a[k] != 0:
            for v in range(start, stop):
                b = load(product.b + (k * product.b_depth + v * product.b_vector))
                store(c + v * LANES, fma(vector(a[k]), b, load(c + v * LANES)))


@Kernel
def multiply_part(
    product: Product, top: int, bottom: int, depth: int, start: int, stop: int
) -> None:
    """The rows `top:bottom` and the vectors `start:stop` of c."""
    if product.kernel:
        call(product.kernel, (product, top, bottom, depth, start, stop))
        return
    if _is_sparse(product, top, bottom, depth):
        for row in range(top, bottom):
            _multiply_sparse(product, row, depth, start, stop)
        return
    part = new_product()
    part.a_row, part.a_depth, part.c_row = product.a_row, product.a_depth, product.c_row
    part.b_depth, part.b_vector = product.b_depth, product.b_vector
    block = DEPTH_BLOCK if bottom - top > 6 else depth  # few rows use each weight only once
    while top < bottom:
        last_row, k = bottom if bottom - top < 2 * ROW_BLOCK else top + ROW_BLOCK, 0
        while k < depth:
            part.add, part.biased, v = product.add or k > 0, product.biased and k == 0, start
            while v < stop:
                wide, row = 4, top
                while wide > stop - v or wide * _registers(min(last_row - top, 6)) > AREA:
                    wide //= 2
                part.b = product.b + (k * product.b_depth + v * product.b_vector)
                part.bias = product.bias + v * LANES
                while row < last_row:
                    tall = tile_rows(last_row - row)
                    part.a = product.a + (row * product.a_row + k * product.a_depth)
                    part.c = product.c + (row * product.c_row + v * LANES)
                    if product.row_places:
                        part.row_places = product.row_places + row
                        part.depth_places = product.depth_places + k
                        _tile_by_tables(part, tall, wide, min(block, depth - k))
                    else:
                        _tile(part, tall, wide, min(block, depth - k))
                    row += tall
                v += wide
            k += block
        top = last_row


@Kernel
def _piece(cut: _Cut, piece: int) -> None:
    """Some of the rows if there are many, and otherwise some of the columns."""
    top, bottom, start, stop = 0, cut.rows, 0, (cut.width + LANES - 1) // LANES
    if cut.rows >= 12 * cut.pieces or cut.rows > 6 * stop:
        top, bottom = bottom * piece // cut.pieces, bottom * (piece + 1) // cut.pieces
    else:
        start, stop = stop * piece // cut.pieces, stop * (piece + 1) // cut.pieces
    multiply_part(cut.product, top, bottom, cut.depth, start, stop)


_piece_address = address_of(_piece)


@Kernel
def multiply(product: Product, rows: int, depth: int, width: int) -> None:
    """`product`, for a [rows, depth] and b [depth, width]. Idle threads help with a large one."""
    pieces = pieces_for(rows * depth * width)
    if pieces == 1:
        multiply_part(product, 0, rows, depth, 0, (width + LANES - 1) // LANES)
    else:
        cut = _new_cut()
        cut.product, cut.rows, cut.depth, cut.width, cut.pieces = (
            product,
            rows,
            depth,
            width,
            pieces,
        )
        in_pieces(_piece_address(), cut, pieces)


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
            transpose_block(source + k, width, target + k * LANES, LANES)
        for k in range(done, width):
            for i in range(8):
                target[k * LANES + i] = source[i * width + k] if row + i < stop else 0.0
