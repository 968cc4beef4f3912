"""A vector of `LANES` floats for Numba kernels, with arithmetic and the gate functions.

LLVM maps it onto whatever registers the CPU has (AVX-512, AVX2, NEON), so the kernels vectorise
by construction and need no fast-math flags: NaN and infinity behave as in PyTorch.
"""

import operator
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from recurl.kernels.jit import inline


def _has_avx512() -> bool:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return "+avx512f" in features.split(",")


# Several registers wide, so that a four-row tile of a product keeps every FMA unit busy.
LANES = 64 if _has_avx512() else 16

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _Vector()
Vector = Any


def _broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    first_lane = builder.insert_element(undefined, scalar, _INT(0))
    return builder.shuffle_vector(first_lane, undefined, ir.Constant(_INTS, None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _lanewise(emit: Any) -> Any:
    """An intrinsic of three operands, each a vector or a number to broadcast."""

    def typer(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vectors = [
                value
                if kind == _VECTOR
                else _broadcast(builder, context.cast(builder, value, kind, types.float32))
                for value, kind in zip(args, signature.args, strict=True)
            ]
            return emit(builder, *vectors)

        return _VECTOR(a, b, c), codegen

    return intrinsic(typer)


def _define_operator(python_operator: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b, _: getattr(builder, instruction)(a, b))

    @overload(python_operator, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the lambda's bare signature
        return (lambda a, b: apply(a, b, 0)) if _VECTOR in (a, b) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@_lanewise
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


@_lanewise
def clip(builder: Any, x: Any, low: Any, high: Any) -> Any:
    """x held between low and high; NaN stays NaN."""
    x = builder.select(builder.fcmp_ordered("<", x, low), low, x)
    return builder.select(builder.fcmp_ordered(">", x, high), high, x)


@_lanewise
def zero_unless_above(builder: Any, x: Any, size: Any, threshold: Any) -> Any:
    """x, but 0 where |size| <= threshold."""
    size = _call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, size)
    return builder.select(builder.fcmp_ordered("<=", size, threshold), _FLOATS(None), x)


@_lanewise
def _as_exponent(builder: Any, rounded: Any, *_: Any) -> Any:
    """2**n, for the integer n that stands in the low bits of `rounded`."""
    biased = builder.add(builder.bitcast(rounded, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)


@_lanewise
def _square_root(builder: Any, x: Any, *_: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, x)


def _address(context: Any, builder: Any, kinds: Any, args: Any, rows_on: int = 0) -> Any:
    """For `(array, index, ...)`: the address of that item, or of the one `rows_on` rows on."""
    array = context.make_array(kinds[0])(context, builder, args[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), kinds[1], strict=True)
    ]
    index[0] = builder.add(index[0], index[0].type(rows_on))
    return cgutils.get_item_pointer(context, builder, kinds[0], array, index)


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """For `(array, index, count, ...)`: the address, the lanes in use, and whether all are."""
    address = _address(context, builder, signature.args, args)
    count = context.cast(builder, args[2], signature.args[2], types.int32)
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), _broadcast(builder, count))
    whole = builder.icmp_signed(">=", count, _INT(LANES))
    return builder.bitcast(address, _FLOATS.as_pointer()), mask, whole


@intrinsic
def load(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """At most `count` floats from `array[index]` along the last axis; 0 in the other lanes."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask, whole = _locate(context, builder, signature, args)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(whole, likely=True) as (if_whole, if_part):
            with if_whole:
                builder.store(builder.load(address, align=4), result)
            with if_part:
                name = f"llvm.masked.load.v{LANES}f32.p0"
                part = _call(builder, name, _FLOATS, address, _INT(4), mask, _FLOATS(None))
                builder.store(part, result)
        return builder.load(result)

    return _VECTOR(array, index, count), codegen


@intrinsic
def store(typing_context: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Writes at most `count` lanes to `array[index]` along the last axis."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask, whole = _locate(context, builder, signature, args)
        with builder.if_else(whole, likely=True) as (if_whole, if_part):
            with if_whole:
                builder.store(args[3], address, align=4)
            with if_part:
                name = f"llvm.masked.store.v{LANES}f32.p0"
                _call(builder, name, ir.VoidType(), args[3], address, _INT(4), mask)

    return types.void(array, index, count, vector), codegen


@intrinsic
def transpose_block(typing_context: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Writes the 8 x 8 block whose corner is `source[at]`, transposed, from `target[to]` on."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(side: slice, i: int) -> Any:
            address = _address(context, builder, signature.args[side], args[side], i)
            return builder.bitcast(address, ir.VectorType(ir.FloatType(), 8).as_pointer())

        rows = [builder.load(row(slice(2), i), align=4) for i in range(8)]
        halves = [
            ir.VectorType(_INT, 8)([at + i // 2 + i % 2 * 8 for i in range(8)]) for at in (0, 4)
        ]
        for _ in range(3):  # three perfect shuffles make a transposition
            rows = [
                builder.shuffle_vector(rows[i], rows[i + 4], h) for i in range(4) for h in halves
            ]
        for i, values in enumerate(rows):
            builder.store(values, row(slice(2, 4), i), align=4)

    return types.void(source, at, target, to), codegen


@intrinsic
def total(typing_context: Any, vector: Any) -> Any:
    """The sum of all lanes."""
    return types.float32(vector), lambda _, builder, __, args: _fold(builder, builder.fadd, args[0])


@intrinsic
def largest(typing_context: Any, vector: Any) -> Any:
    """The largest lane; it may overlook a NaN."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(
            builder, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), args[0]
        )

    return types.float32(vector), codegen


def _fold(builder: Any, combine: Any, vector: Any) -> Any:
    """Combines a vector's two halves until one number is left."""
    while half := vector.type.count // 2:
        masks = (ir.VectorType(_INT, half)(list(range(at, at + half))) for at in (0, half))
        vector = combine(*[builder.shuffle_vector(vector, vector, mask) for mask in masks])
    return builder.extract_element(vector, _INT(0))


@inline
def zeros() -> Vector:
    return fma(0, 0, 0)


@inline
def sqrt(x: Vector) -> Vector:
    return _square_root(x, 0, 0)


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
    return _as_exponent(rounded, 0, 0), p * r


@inline
def exp(x: Vector) -> Vector:
    """Saturates below -60 and above 60."""
    s, p = _exp_parts(x)
    return fma(s, p, s)


@inline
def sigmoid(x: Vector) -> Vector:
    s, p = _exp_parts(0.0 - x)
    return 1.0 / fma(s, p, s + 1.0)


@inline
def tanh(x: Vector) -> Vector:
    s, p = _exp_parts(x + x)
    expm1 = fma(s, p, s - 1.0)  # keeps its relative accuracy near 0
    return expm1 / (expm1 + 2.0)
