"""The types of kernels: numbers, and C's pointers and records.

In a kernel, `p[i]` is an item, `p + i` points i items on, `if p` tests for null, and `r.name` is
a record's field. In Python a pointer is an address, and a record is a `ctypes.Structure`.
"""

import ctypes
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from llvmlite import ir
from numpy import ndarray
from torch import Tensor

WORD, DOUBLE, ADDRESS = ir.IntType(64), ir.DoubleType(), ir.IntType(8).as_pointer()

_IN_MEMORY = ctypes.Structure, ctypes.Array
_ITEMS = {
    dtype: name.replace("bool", "int8")
    for name in ("float32", "float64", "int64", "int8", "bool")
    for dtype in (np.dtype(name), getattr(torch, name))
}


@dataclass(eq=False)
class Kind:
    """A type. A number converts to one of a higher `rank`: an integer, a float, a vector."""

    name: str
    llvm: Any = ADDRESS
    rank: int | None = None  # None: a pointer
    item: Any = None  # the kind that it points to, and how that lies in memory
    stored: Any = None
    fields: dict[str, "Kind"] = field(default_factory=dict)  # or else records of 8-byte fields


INT, FLOAT = Kind("int", WORD, 0), Kind("float", DOUBLE, 1)

Floats = Annotated[Any, Kind("float32", item=FLOAT, stored=ir.FloatType())]
Doubles = Annotated[Any, Kind("float64", item=FLOAT, stored=DOUBLE)]
Integers = Annotated[Any, Kind("int64", item=INT, stored=WORD)]
Bytes = Annotated[Any, Kind("int8", item=INT, stored=ir.IntType(8))]  # booleans too


def kind_of(hint: Any) -> Any:
    """The type that an annotation stands for. `Annotated[Any, R]` is a pointer to records R."""
    if typing.get_origin(hint) is tuple:
        return tuple(map(kind_of, typing.get_args(hint)))
    hint = hint.__metadata__[0] if typing.get_origin(hint) is Annotated else hint
    return {int: INT, bool: INT, float: FLOAT}.get(hint) or getattr(hint, "kernel_type", hint)


Table = Annotated[Any, Kind("table", item=kind_of(Floats), stored=ADDRESS)]  # of several `Floats`

_Structure: Any = ctypes.Structure


class _RecordClass(type(_Structure)):  # type: ignore[misc]
    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        if fields := {name: kind_of(hint) for name, hint in cls.__annotations__.items()}:
            cls.kernel_type = Kind(cls.__name__, fields=fields)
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
        kinds, owned = self.kernel_type.fields, self.__dict__.setdefault("owned", {})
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


def as_word(value: Any, kind: Kind) -> Any:
    """A number as it is; the address of a tensor, an array or a record; 0 for None."""
    if value is None or isinstance(value, (int, float)):
        return value or 0
    if isinstance(value, ndarray):
        fits = value.flags.c_contiguous
    elif isinstance(value, Tensor):
        fits = value.is_cpu and value.is_contiguous()
    else:
        return ctypes.addressof(value) if isinstance(value, _IN_MEMORY) else value
    if not (fits and _ITEMS.get(value.dtype) == kind.name):
        raise TypeError(f"A kernel takes a contiguous {kind.name} array on the CPU here.")
    return address(value) if isinstance(value, ndarray) else value.data_ptr()


def address(array: ndarray) -> int:
    """`array.ctypes.data`, in a fifth of its time."""
    if not (array.size and array.flags.writeable):
        return array.ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


def c_type(kind: Kind | None) -> Any:
    return kind and (ctypes.c_double if kind is FLOAT else ctypes.c_int64)


# What a kernel calls and cannot write itself: functions that emit LLVM's instructions.


def emitted(result: Any, *hints: Any) -> Any:
    """Makes a function for kernels, of these types, out of `emit(builder, *arguments)`."""

    def define(emit: Any) -> Any:
        emit.emits = kind_of(result), [*map(kind_of, hints)]
        return emit

    return define


def offset(builder: Any, pointer: Any, size: Any, item: Any = ir.IntType(8)) -> Any:  # noqa: B008
    """An LLVM pointer to an `item`, `size` bytes after `pointer`."""
    return builder.bitcast(builder.gep(pointer, [size]), item.as_pointer())


def local(builder: Any, kind: Any) -> Any:
    """A place on the stack for the whole function, which LLVM keeps in a register if it can."""
    entry = ir.IRBuilder(builder.function.entry_basic_block)  # which only makes such places
    entry.position_at_start(entry.block)
    return entry.alloca(kind)


def external(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls a function of LLVM's, of C's, or of another module of kernels."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def on_stack(record: Any) -> Any:
    """For kernels: a function that gives a `record` of zeros, which lasts until they return."""

    def emit(builder: Any) -> Any:
        words = ir.ArrayType(WORD, len(record.kernel_type.fields))
        builder.store(words(None), place := local(builder, words))
        return builder.bitcast(place, ADDRESS)

    return emitted(record)(emit)


@emitted(Floats, int)
def floats_on_stack(builder: Any, count: Any) -> Any:
    """Outside loops: a few floats, which last until the kernel returns."""
    return builder.bitcast(builder.alloca(ir.FloatType(), count), ADDRESS)


@emitted(None, int, int, int)
def copy_bytes(builder: Any, source: Any, target: Any, count: Any) -> None:
    """Between pointers of any type."""
    places = (builder.inttoptr(address, ADDRESS) for address in (target, source))
    external(builder, "memcpy", ADDRESS, *places, count)


def call(address: int, arguments: tuple[Any, ...]) -> int:
    """In kernels: calls the kernel at `address` with pointers and integers; returns its integer."""
    raise NotImplementedError("Only a kernel can call another by its address.")
