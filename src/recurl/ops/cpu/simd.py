"""A vector of `LANES` floats for kernels, with arithmetic and the gate functions.

LLVM maps it onto whatever registers the CPU has (AVX-512, AVX2, NEON), so the kernels vectorise
by construction and need no fast-math flags: NaN and infinity behave as in PyTorch. Wherever a
vector is expected, a number stands for that number in every lane.
"""

from typing import Annotated, Any

from llvmlite import ir

from recurl.ops.cpu.jit import inline
from recurl.ops.cpu.pointers import DOUBLE, Bytes, Floats, Kind, emitted, external, local, offset

LANES = 16  # a cache line

_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
FLOATS = ir.VectorType(ir.FloatType(), LANES)


Vector = Annotated[Any, Kind("vector", FLOATS, rank=2)]


def broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    first_lane = builder.insert_element(undefined, scalar, _INT(0))
    return builder.shuffle_vector(first_lane, undefined, ir.Constant(_INTS, None))


def llvm(builder: Any, name: str, *args: Any, result: Any = FLOATS, suffix: str = "") -> Any:
    """Calls one of LLVM's functions on vectors."""
    return external(builder, f"llvm.{name}.v{LANES}f32{suffix}", result, *args)


@emitted(Vector, Vector)
def vector(builder: Any, x: Any) -> Any:
    return x


@emitted(Vector, Vector, Vector, Vector)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return llvm(builder, "fmuladd", a, b, c)


@emitted(Vector, Vector, Vector, Vector)
def clip(builder: Any, x: Any, low: Any, high: Any) -> Any:
    """x held between low and high; NaN stays NaN."""
    x = builder.select(builder.fcmp_ordered("<", x, low), low, x)
    return builder.select(builder.fcmp_ordered(">", x, high), high, x)


@emitted(Vector, Vector, Vector, Vector)
def zero_unless_above(builder: Any, x: Any, size: Any, threshold: Any) -> Any:
    """x, but 0 where |size| <= threshold."""
    is_small = builder.fcmp_ordered("<=", llvm(builder, "fabs", size), threshold)
    return builder.select(is_small, FLOATS(None), x)


@emitted(Vector, Vector, Vector, Vector, Vector)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@emitted(Vector, Vector)
def _exponent(builder: Any, x: Any) -> Any:
    """The integer n for which a positive x / 2**n lies between 1 and 2."""
    biased = builder.lshr(builder.bitcast(x, _INTS), _INTS([23] * LANES))
    return builder.sitofp(builder.sub(biased, _INTS([127] * LANES)), FLOATS)


@emitted(Vector, Vector)
def sqrt(builder: Any, x: Any) -> Any:
    return llvm(builder, "sqrt", x)


@emitted(Vector, Vector)
def _as_exponent(builder: Any, rounded: Any) -> Any:
    """2**n, for the integer n that stands in the low bits of `rounded`."""
    biased = builder.add(builder.bitcast(rounded, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), FLOATS)


@emitted(Vector, Floats)
def load(builder: Any, source: Any) -> Any:
    return builder.load(builder.bitcast(source, FLOATS.as_pointer()), align=4)


@emitted(Vector, Bytes)
def load_bytes(builder: Any, source: Any) -> Any:
    """Unsigned ones."""
    place = builder.bitcast(source, ir.VectorType(ir.IntType(8), LANES).as_pointer())
    return builder.uitofp(builder.load(place, align=1), FLOATS)


@emitted(None, Floats, Vector)
def store(builder: Any, target: Any, x: Any) -> None:
    builder.store(x, builder.bitcast(target, FLOATS.as_pointer()), align=4)


def _mask(builder: Any, count: Any) -> Any:
    count = broadcast(builder, builder.trunc(count, _INT))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), count)


@emitted(Vector, Floats, int)
def load_part(builder: Any, source: Any, count: Any) -> Any:
    """At most `count` floats; 0 in the other lanes."""
    result = local(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as (
        whole,
        part,
    ):
        with whole:
            builder.store(load(builder, source), result)
        with part:
            place = builder.bitcast(source, FLOATS.as_pointer()), _INT(4), _mask(builder, count)
            builder.store(llvm(builder, "masked.load", *place, FLOATS(None), suffix=".p0"), result)
    return builder.load(result)


@emitted(None, Floats, int, Vector)
def store_part(builder: Any, target: Any, count: Any, x: Any) -> None:
    """Writes at most `count` lanes."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as (
        whole,
        part,
    ):
        with whole:
            store(builder, target, x)
        with part:
            place = builder.bitcast(target, FLOATS.as_pointer()), _INT(4), _mask(builder, count)
            llvm(builder, "masked.store", x, *place, result=ir.VoidType(), suffix=".p0")


@emitted(None, Floats, int, Floats, int)
def transpose_block(builder: Any, source: Any, pitch: Any, target: Any, target_pitch: Any) -> None:
    """Writes 8 x 8 floats transposed. The pitches are the distances between rows."""

    def row(start: Any, stride: Any, i: int) -> Any:
        size = builder.mul(stride, stride.type(4 * i))
        return offset(builder, start, size, ir.VectorType(ir.FloatType(), 8))

    rows = [builder.load(row(source, pitch, i), align=4) for i in range(8)]
    halves = [ir.VectorType(_INT, 8)([at + i // 2 + i % 2 * 8 for i in range(8)]) for at in (0, 4)]
    for _ in range(3):  # three perfect shuffles make a transposition
        rows = [builder.shuffle_vector(rows[i], rows[i + 4], h) for i in range(4) for h in halves]
    for i, values in enumerate(rows):
        builder.store(values, row(target, target_pitch, i), align=4)


def _fold(builder: Any, combine: Any, x: Any) -> Any:
    """Combines a vector's two halves until one number is left."""
    while half := x.type.count // 2:
        masks = (ir.VectorType(_INT, half)(list(range(at, at + half))) for at in (0, half))
        x = combine(*[builder.shuffle_vector(x, x, mask) for mask in masks])
    return builder.fpext(builder.extract_element(x, _INT(0)), DOUBLE)


@emitted(float, Vector)
def total(builder: Any, x: Any) -> Any:
    """The sum of all lanes."""
    return _fold(builder, builder.fadd, x)


@emitted(float, Vector)
def largest(builder: Any, x: Any) -> Any:
    """The largest lane; it may overlook a NaN."""
    return _fold(builder, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), x)


@inline
def flush(x: Vector) -> Vector:
    """Drops a gradient that has faded to nothing, before it turns into slow denormals."""
    return zero_unless_above(x, x, 1e-30)


@inline
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """(s, p) with exp(x) = s * (1 + p): s = 2**n, and p = expm1(x - n ln 2) by its series."""
    x = clip(x, -60.0, 60.0)
    rounded = fma(x, 1.442695041, 12582912.0)  # adding 1.5 * 2**23 rounds to an integer
    n = rounded - 12582912.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # ln 2 in two parts; the first is exact
    p = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    p = fma(fma(fma(p, r, 1 / 6), r, 1 / 2), r, 1.0)
    return _as_exponent(rounded), p * r


@inline
def exp(x: Vector) -> Vector:
    """Saturates below -60 and above 60."""
    s, p = _exp_parts(x)
    return fma(s, p, s)


@inline
def log(x: Vector) -> Vector:
    """For x >= 1: n ln 2 + 2 atanh((m - 1) / (m + 1)) by its series, where x = 2**n m."""
    n = _exponent(x * 1.414213562)
    m = x * _as_exponent(12582912.0 - n)
    s = (m - 1.0) / (m + 1.0)
    q = s * s
    return fma(n, 0.693147181, s * fma(fma(fma(fma(q, 2 / 9, 2 / 7), q, 2 / 5), q, 2 / 3), q, 2.0))


@inline
def cos_and_sin(x: Vector) -> tuple[Vector, Vector]:
    """By their series at r = x - n pi; both change sign if n is odd."""
    n = fma(x, 0.318309886, 12582912.0) - 12582912.0
    r = fma(n, -1.50995799e-7, fma(n, -9.67502594e-4, fma(n, -3.140625, x)))  # pi in three parts
    is_odd = n - 2.0 * (fma(n, 0.5, 12582912.0) - 12582912.0)
    q, sign, cos, sin = r * r, fma(is_odd * is_odd, -2, 1), vector(1), vector(1)
    for k in range(12, 0, -2):
        cos = fma(q * (-1 / (k * (k - 1))), cos, 1)
        sin = fma(q * (-1 / (k * (k + 1))), sin, 1)
    return sign * cos, sign * r * sin


@inline
def sigmoid(x: Vector) -> Vector:
    s, p = _exp_parts(0.0 - x)
    return 1.0 / fma(s, p, s + 1.0)


@inline
def expm1(x: Vector) -> Vector:
    """exp(x) - 1, which keeps its relative accuracy near 0."""
    s, p = _exp_parts(x)
    return fma(s, p, s - 1.0)


@inline
def tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (grown + 2.0)


@inline
def copy(source: Floats, target: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        store_part(target + j, count - j, load_part(source + j, count - j))


@inline
def add_to(source: Floats, target: Floats, count: int) -> None:
    for j in range(0, count, LANES):
        left = count - j
        store_part(target + j, left, load_part(target + j, left) + load_part(source + j, left))


@inline
def clear(target: Floats, count: int) -> None:
    """Whole vectors, so `target` must be padded."""
    for j in range(0, count, LANES):
        store(target + j, 0)
