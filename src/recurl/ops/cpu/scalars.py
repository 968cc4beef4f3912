"""Reads and writes numbers whose dtype is known only at run time: as its place in `DTYPES`."""

from typing import Any

import numpy as np
from llvmlite import ir

from recurl.ops.cpu.pointers import DOUBLE, Bytes, emitted, local
from recurl.ops.rollout import DTYPES

_ITEM = Bytes, int, int  # the array, its dtype, and the index


def _for_each_dtype(builder: Any, array: Any, dtype: Any, index: Any, emit: Any) -> None:
    done = builder.append_basic_block()
    switch = builder.switch(dtype, done)
    for code, known in enumerate(map(np.dtype, DTYPES)):
        builder.position_at_end(block := builder.append_basic_block())
        switch.add_case(dtype.type(code), block)
        floats = {"float32": ir.FloatType(), "float64": DOUBLE}
        item = floats.get(known.name) or ir.IntType(8 * known.itemsize)
        emit(builder.gep(builder.bitcast(array, item.as_pointer()), [index]), item, known.kind)
        builder.branch(done)
    builder.position_at_end(done)


@emitted(float, *_ITEM)
def read(builder: Any, *place: Any) -> Any:
    result = local(builder, DOUBLE)

    def emit(address: Any, item: Any, kind: str) -> None:
        convert = {"f": builder.fpext, "i": builder.sitofp}.get(kind, builder.uitofp)
        builder.store(convert(builder.load(address), DOUBLE), result)

    _for_each_dtype(builder, *place, emit)  # type: ignore[call-arg]
    return builder.load(result)


@emitted(None, *_ITEM, float)
def write(builder: Any, array: Any, dtype: Any, index: Any, value: Any) -> None:
    def emit(address: Any, item: Any, kind: str) -> None:
        convert = {"f": builder.fptrunc, "i": builder.fptosi}.get(kind, builder.fptoui)
        builder.store(convert(value, item), address)

    _for_each_dtype(builder, array, dtype, index, emit)
