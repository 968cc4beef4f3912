"""Products whose factors are rounded to bfloat16, for CPUs that multiply those twice as fast.

The instruction takes a *pair* of factors from each 32-bit word, and adds both products to a sum in
float32. Here a block's term k is paired with the one half a block on, which needs no shuffle.
"""

import functools
from typing import Any

from llvmlite import ir

from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.matmul import Product, emit_tile, new_product, tile_rows
from recurl.ops.cpu.pointers import Floats, emitted, external, floats_on_stack
from recurl.ops.cpu.simd import FLOATS, LANES, Vector, load, load_part, store, vector

_PAIRS, _ROWS, _WIDE = 64, 96, 4  # of a block: pairs of terms, rows of c, and vectors of c
_WORDS = ir.VectorType(ir.IntType(32), LANES)


@emitted(Vector, Vector, Vector)
def _paired(builder: Any, low: Any, high: Any) -> Any:
    """The upper halves of both, rounded, in the words of one vector."""
    low, high = (builder.add(builder.bitcast(x, _WORDS), _WORDS(0x8000)) for x in (low, high))
    both = builder.or_(builder.lshr(low, _WORDS(16)), builder.and_(high, _WORDS(0xFFFF0000)))
    return builder.bitcast(both, FLOATS)


def _add_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    a, b = (builder.bitcast(x, _WORDS) for x in (a, b))
    return external(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, a, b)


_tile = emitted(None, Product, int, int, int)(functools.partial(emit_tile, multiply_add=_add_pairs))


@inline
def _pair_along(source: Floats, terms: int, target: Floats) -> None:
    """Of terms that lie side by side."""
    half = (terms + 1) // 2
    for k in range(0, half, LANES):
        high = load_part(source + (half + k), terms - half - k)
        store(target + k, _paired(load_part(source + k, half - k), high))


@inline
def _pair_across(source: Floats, stride: int, terms: int, target: Floats, pitch: int) -> None:
    """Of vectors of terms that lie `stride` apart."""
    half = (terms + 1) // 2
    for k in range(half):
        high = load(source + (half + k) * stride) if half + k < terms else vector(0)
        store(target + k * pitch, _paired(load(source + k * stride), high))


@Kernel
def multiply_part(
    product: Product, top: int, bottom: int, depth: int, start: int, stop: int
) -> None:
    """As `matmul.multiply_part`, with no bias or tables. One of a's strides is 1."""
    a, b = floats_on_stack(_PAIRS * _ROWS), floats_on_stack(_PAIRS * _WIDE * LANES)
    part, is_along = new_product(), product.a_depth == 1
    part.a_row, part.a_depth = _PAIRS if is_along else 1, 1 if is_along else _ROWS
    part.b, part.b_depth, part.b_vector, part.c_row = b, _WIDE * LANES, LANES, product.c_row
    for first_row in range(top, bottom, _ROWS):
        rows = min(_ROWS, bottom - first_row)
        for k in range(0, depth, 2 * _PAIRS):
            terms, part.add = min(2 * _PAIRS, depth - k), product.add or k > 0
            source = product.a + (first_row * product.a_row + k * product.a_depth)
            for row in range(0, rows, 1 if is_along else LANES):
                if is_along:
                    _pair_along(source + row * product.a_row, terms, a + row * _PAIRS)
                else:
                    _pair_across(source + row, product.a_depth, terms, a + row, _ROWS)
            v = start
            while v < stop:
                wide, row = _WIDE if stop - v >= _WIDE else min(2, stop - v), 0
                for i in range(wide):
                    source = product.b + (k * product.b_depth + (v + i) * product.b_vector)
                    _pair_across(source, product.b_depth, terms, b + i * LANES, part.b_depth)
                while row < rows:
                    tall = tile_rows(rows - row)
                    part.a = a + row * part.a_row
                    part.c = product.c + ((first_row + row) * product.c_row + v * LANES)
                    _tile(part, tall, wide, (terms + 1) // 2)
                    row += tall
                v += wide
