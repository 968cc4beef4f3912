"""C's pointers and records, for Numba. They compile in a fraction of the time that arrays take.

In a kernel, `p[i]` is an item, `p + i` points i items on, `if p` tests for null, and `r.name` is
a record's field. In Python a pointer is an address, and a record is a `ctypes.Structure`.
"""

import ctypes
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model
from numpy import ndarray
from torch import Tensor

_ADDRESS = ir.IntType(8).as_pointer()
_IN_MEMORY = ctypes.Structure, ctypes.Array
_ITEMS = {
    dtype: name.replace("bool", "int8")
    for name in ("float32", "float64", "int64", "int8", "bool")
    for dtype in (np.dtype(name), getattr(torch, name))
}


class Pointer(types.Type):
    """To numbers or pointers of the type `item`; or to records of 8-byte `fields`."""

    def __init__(self, item: Any, fields: dict[str, Any] | None = None) -> None:
        self.item, self.fields = item, fields or {}
        self.stride = 8 * len(self.fields) or getattr(item, "bitwidth", 64) // 8
        super().__init__(name=f"{item}*")


register_model(Pointer)(lambda manager, kind: models.PrimitiveModel(manager, kind, _ADDRESS))

Floats = Annotated[Any, Pointer(types.float32)]
Doubles = Annotated[Any, Pointer(types.float64)]
Integers = Annotated[Any, Pointer(types.int64)]
Bytes = Annotated[Any, Pointer(types.int8)]  # booleans too
Table = Annotated[Any, Pointer(Pointer(types.float32))]  # the addresses of several `Floats`


def numba_type(hint: Any) -> Any:
    """The type that an annotation stands for. `Annotated[Any, R]` is a pointer to records R."""
    hint = hint.__metadata__[0] if typing.get_origin(hint) is Annotated else hint
    plain = {int: types.int64, bool: types.int64, float: types.float64, None: types.void}
    return plain.get(hint) or getattr(hint, "numba_type", hint)


_Structure: Any = ctypes.Structure


class _RecordClass(type(_Structure)):  # type: ignore[misc]
    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        hints = cls.__annotations__
        if fields := {name: numba_type(hint) for name, hint in hints.items()}:
            cls.numba_type = Pointer(f"{cls.__module__}.{cls.__name__}", fields)
            cls._fields_ = [(name, c_type(kind)) for name, kind in fields.items()]


class Record(_Structure, metaclass=_RecordClass):
    """Subclass it with annotated fields."""

    @classmethod
    def of(cls, **fields: Any) -> typing.Self:
        record = cls()
        record.set(**fields)
        return record

    def set(self, **fields: Any) -> None:
        """Takes what `as_word` takes, and a list of tensors for a `Table`; keeps each alive."""
        kinds, owned = self.numba_type.fields, self.__dict__.setdefault("owned", {})
        for name, value in fields.items():
            if type(value) is list:
                owned[name, "items"] = value
                addresses = [0 if tensor is None else tensor.data_ptr() for tensor in value]
                value = (ctypes.c_int64 * len(addresses))(*addresses)
            owned[name] = value
            setattr(self, name, as_word(value, kinds[name]))

    @classmethod
    def array(cls: Any, items: Sequence[Any]) -> Any:
        """Records side by side, from records or from tuples of their fields."""
        return (cls * len(items))(*items)

    if typing.TYPE_CHECKING:

        def __add__(self, index: int) -> typing.Self: ...


def as_word(value: Any, kind: Any) -> Any:
    """A number as it is; the address of a tensor, an array or a record; 0 for None."""
    if value is None or isinstance(value, (int, float)):
        return value or 0
    if isinstance(value, ndarray):
        fits = value.flags.c_contiguous
    elif isinstance(value, Tensor):
        fits = value.is_cpu and value.is_contiguous()
    else:
        return ctypes.addressof(value) if isinstance(value, _IN_MEMORY) else value
    if not (fits and _ITEMS.get(value.dtype) == kind.item.name):
        raise TypeError(f"A kernel takes a contiguous {kind.item} array on the CPU here.")
    return address(value) if isinstance(value, ndarray) else value.data_ptr()


def address(array: ndarray) -> int:
    """`array.ctypes.data`, in a fifth of its time."""
    is_buffer = array.size and array.flags.writeable
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if is_buffer else array.ctypes.data


def c_type(kind: Any) -> Any:
    return {types.void: None, types.float64: ctypes.c_double}.get(kind, ctypes.c_int64)


def primitive(function: Any, typer: Any, *patterns: Any, matching: Any = None) -> Any:
    """Defines `function` for arguments of the types `patterns`, by a function that emits its code.

    `typer` gives the signature, to which arguments are converted; so may those that are `matching`.
    Unlike `numba.extending.overload`, this compiles nothing for each new type of argument.
    """
    accepted = [matching or pattern for pattern in patterns]

    class Template(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, args: Any, keywords: Any) -> Any:
            fits = len(args) == len(patterns) and all(map(isinstance, args, accepted))
            return typer(*args) if fits else None

    templates.infer_global(function, types.Function(Template))
    return lower_builtin(function, *patterns)


def offset(builder: Any, pointer: Any, size: Any, item: Any = ir.IntType(8)) -> Any:  # noqa: B008
    """An LLVM pointer to an `item`, `size` bytes after `pointer`."""
    return builder.bitcast(builder.gep(pointer, [size]), item.as_pointer())


def _item(context: Any, builder: Any, kind: Pointer, pointer: Any, index: Any) -> Any:
    size = builder.mul(index, index.type(kind.stride))
    return offset(builder, pointer, size, context.get_value_type(kind.item))


@primitive(operator.add, lambda p, _: p(p, types.int64), Pointer, types.Integer)
def _add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return offset(builder, args[0], builder.mul(args[1], args[1].type(signature.args[0].stride)))


@primitive(operator.getitem, lambda p, _: p.item(p, types.int64), Pointer, types.Integer)
def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_item(context, builder, signature.args[0], *args))


@primitive(
    operator.setitem,
    lambda p, *_: types.void(p, types.int64, p.item),
    *(Pointer, types.Integer, types.Type),
)
def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[2], _item(context, builder, signature.args[0], *args[:2]))


@primitive(bool, types.boolean, Pointer)
def _is_not_null(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return cgutils.is_not_null(builder, args[0])


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = Pointer

    def generic_resolve(self, kind: Pointer, name: str) -> Any:
        return kind.fields.get(name)


def _field(context: Any, builder: Any, kind: Pointer, record: Any, name: str) -> Any:
    place = ir.IntType(64)(8 * list(kind.fields).index(name))
    return offset(builder, record, place, context.get_value_type(kind.fields[name]))


@imputils.lower_getattr_generic(Pointer)
def _get_field(context: Any, builder: Any, kind: Pointer, record: Any, name: str) -> Any:
    return builder.load(_field(context, builder, kind, record, name))


@imputils.lower_setattr_generic(Pointer)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, args[1], given, kind.fields[name])
    builder.store(value, _field(context, builder, kind, args[0], name))


def on_stack(record: Any) -> Callable[[], Any]:
    """For kernels: a function that gives a `record` of zeros, which lasts until they return."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.ArrayType(ir.IntType(64), len(record.numba_type.fields))
        return builder.bitcast(cgutils.alloca_once(builder, words, zfill=True), _ADDRESS)

    return intrinsic(lambda typing_context: (record.numba_type(), codegen))


@intrinsic
def floats_on_stack(typing_context: Any, count: Any) -> Any:
    """For kernels, outside loops: a few floats, which last until they return."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.alloca(ir.FloatType(), args[0]), _ADDRESS)

    return numba_type(Floats)(types.int64), codegen


@lower_cast(Pointer, types.int64)
def _as_address(context: Any, builder: Any, kind: Any, _: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, ir.IntType(64))


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Calls the kernel at `address` with a tuple of pointers and integers; returns its integer."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.IntType(64), [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, arguments), codegen
