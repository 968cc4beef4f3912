"""Teaches Numba to read a `layout`: compiled code holds a row's address, and nothing else."""

import hashlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, errors
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload,
    overload_method,
    register_model,
)
from numba.np.arrayobj import populate_array
from numba.np.random import generator_core, random_methods

from recurl.envs.compiled.layout import Array, Group, Number, Part, Random

WORD = ir.IntType(64)


class GroupType(types.Type):
    def __init__(self, group: Group) -> None:
        self.group, self.parts = group, dict(group.parts)
        digest = hashlib.sha256(repr(group).encode()).hexdigest()[:16]
        super().__init__(f"{'obs' if group.is_dict else 'env'}_{digest}")


class RandomType(types.NumPyRandomGeneratorType):
    """Numba's Generator, with an `integers` that takes one bound too, and allocates nothing."""


_RANDOM, _NUMBAS_RANDOM = RandomType("rng"), types.NumPyRandomGeneratorType("Generator")
_BITS = generator_core._bit_gen_type
register_model(RandomType)(generator_core.NumPyRandomGeneratorTypeModel)
register_model(GroupType)(lambda dmm, type_: models.PrimitiveModel(dmm, type_, WORD))


def type_of(part: Part) -> Any:
    if isinstance(part, Number):
        return from_dtype(part.dtype)
    if isinstance(part, Array):
        return types.Array(from_dtype(part.dtype), len(part.shape), "C", not part.is_writable)
    if isinstance(part, Random):
        return _RANDOM
    if isinstance(part, Group):
        return GroupType(part)
    return types.Tuple([type_of(each) for each in part])


def _word(builder: Any, address: Any, index: int, type_: Any = WORD) -> Any:
    """A pointer to the word at `index` from `address`."""
    return builder.gep(builder.inttoptr(address, type_.as_pointer()), [WORD(index)])


def _stored_type(part: Number) -> Any:
    return types.float64 if part.dtype == float else types.int64


def _load(context: Any, builder: Any, row: Any, part: Part) -> Any:
    type_ = type_of(part)
    if isinstance(part, Group):
        return row
    if isinstance(part, tuple):
        return context.make_tuple(builder, type_, [_load(context, builder, row, p) for p in part])
    if isinstance(part, Number):
        stored = _stored_type(part)
        value = builder.load(_word(builder, row, part.word, context.get_value_type(stored)))
        return context.cast(builder, value, stored, type_)
    address = builder.load(_word(builder, row, part.word))
    if isinstance(part, Random):
        bits = cgutils.create_struct_proxy(_BITS)(context, builder)
        members = "state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"
        for index, member in enumerate(members):
            setattr(bits, member, builder.load(_word(builder, address, index)))
        generator = cgutils.create_struct_proxy(type_)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()
    shape = [
        builder.load(_word(builder, row, part.word + 1 + axis)) if n is None else WORD(n)
        for axis, n in enumerate(part.shape)
    ]
    strides = [WORD(part.dtype.itemsize)]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(type_)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, shape, strides[1:], part.dtype.itemsize, meminfo=None)
    return array._getvalue()


@infer_getattr
class _Attributes(AttributeTemplate):
    key = GroupType

    def generic_resolve(self, group: GroupType, name: str) -> Any:
        if group.group.is_dict:
            return None
        if name not in group.parts:
            raise errors.TypingError(f"The env has no {name!r} in its state or constants.")
        return type_of(group.parts[name])


@lower_getattr_generic(GroupType)
def _get(context: Any, builder: Any, group: GroupType, row: Any, name: str) -> Any:
    return _load(context, builder, row, group.parts[name])


@lower_setattr_generic(GroupType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (group, type_), (row, value) = signature.args, arguments
    part = group.parts[name]
    if isinstance(part, Number):
        value = context.cast(builder, value, type_, _stored_type(part))
        builder.store(value, _word(builder, row, part.word, value.type))
        return
    # `env.array += 1` ends by assigning the array to itself, which is all that is allowed.
    address = builder.ptrtoint(context.make_array(type_)(context, builder, value).data, WORD)
    is_other = builder.icmp_unsigned("!=", address, builder.load(_word(builder, row, part.word)))
    with builder.if_then(is_other, likely=False):
        context.call_conv.return_user_exc(builder, ValueError, (keep_array(name),))


def keep_array(name: str) -> str:
    return f"The array {name} cannot be replaced. Write into it: `env.{name}[:] = ...`."


@intrinsic(prefer_literal=True)
def _entry(_: Any, group: Any, key: Any) -> Any:
    part = group.parts[key.literal_value]
    return type_of(part)(group, key), lambda c, b, _, arguments: _load(c, b, arguments[0], part)


def _is_entry(group: Any, key: Any) -> bool:
    is_dict = isinstance(group, GroupType) and group.group.is_dict
    return is_dict and isinstance(key, types.Literal) and key.literal_value in group.parts


@overload(operator.getitem, prefer_literal=True)
def _get_entry(group, key):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    return (lambda group, key: _entry(group, key)) if _is_entry(group, key) else None


@overload(operator.setitem, prefer_literal=True)
def _set_entry(group, key, value):  # type: ignore[no-untyped-def]
    def fill(group, key, value):  # type: ignore[no-untyped-def]
        _entry(group, key)[...] = value

    return fill if _is_entry(group, key) else None


@intrinsic
def row_at(_: Any, group: Any, address: Any) -> Any:
    return group.instance_type(group, types.int64), lambda c, b, s, arguments: arguments[1]


@intrinsic
def clear(_: Any, row: GroupType) -> Any:
    """Fills the observation with zeros."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        for leaf in _arrays(row.parts["obs"]):
            size = math.prod(n or 0 for n in leaf.shape) * leaf.dtype.itemsize
            address = builder.load(_word(builder, arguments[0], leaf.word))
            cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), WORD(size), 0)

    return types.none(row), generate


def _arrays(part: Any) -> Iterator[Array]:
    if isinstance(part, Array):
        yield part
    else:
        for each in dict(part.parts).values() if isinstance(part, Group) else part:
            yield from _arrays(each)


@intrinsic
def _as_numbas(_: Any, generator: Any) -> Any:
    return _NUMBAS_RANDOM(generator), lambda c, b, s, arguments: arguments[0]


@overload_method(RandomType, "integers")
def _integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):  # type: ignore[no-untyped-def]
    def is_given(argument: Any) -> bool:
        return isinstance(argument, types.Type) and not isinstance(
            argument, types.Omitted | types.NoneType
        )

    if not is_given(high):
        return lambda rng, low, high=None, size=None, dtype=np.int64, endpoint=False: rng.integers(
            0, low, size, dtype, endpoint
        )
    is_int64 = not is_given(dtype) or getattr(dtype, "dtype", None) == types.int64
    are_whole = isinstance(low, types.Integer) and isinstance(high, types.Integer)
    if is_given(size) or not (is_int64 and are_whole):
        return lambda rng, low, high=None, size=None, dtype=np.int64, endpoint=False: _as_numbas(
            rng
        ).integers(low, high, size, dtype, endpoint)

    def draw(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):  # type: ignore[no-untyped-def]
        span, bits = np.int64(high) - np.int64(low) - 1 + endpoint, rng.bit_generator
        if span < 0:
            raise ValueError("low >= high")
        if span == 0:
            return np.int64(low)
        if span < 2**32 - 1:
            offset = np.int64(random_methods.buffered_bounded_lemire_uint32(bits, np.uint64(span)))
        elif span == 2**32 - 1:
            offset = np.int64(generator_core.next_uint32(bits))
        else:
            offset = np.int64(random_methods.bounded_lemire_uint64(bits, np.uint64(span)))
        return np.int64(low) + offset

    return draw


@overload(float)
def _float_of_flag(x):  # type: ignore[no-untyped-def]
    """Numba lacks `float(action == answer)`, the commonest of rewards."""
    return (lambda x: 1.0 * x) if isinstance(x, types.Boolean) else None


@overload(np.clip)
def _clip_number(a, a_min, a_max):  # type: ignore[no-untyped-def]
    """Numba clips only arrays."""
    are_numbers = all(isinstance(x, types.Number) for x in (a, a_min, a_max))
    return (
        (lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)) if are_numbers else None
    )
