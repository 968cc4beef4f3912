"""From a policy's raw inputs to its network's, and one step of that network from there."""

from typing import Annotated, Any

import numpy as np
from numpy import ndarray

from recurl.envs.leaves import Arrays
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard, open_shard, run_layers, shards_of
from recurl.ops.cpu.pointers import Bytes, Doubles, Floats, Record, copy_bytes
from recurl.ops.cpu.records import Job, Shard, place, values
from recurl.ops.cpu.rowwise import from_bytes, squashed
from recurl.ops.cpu.scalars import read
from recurl.ops.cpu.simd import LANES, clear, load_part, store_part
from recurl.ops.rollout import DTYPES, ONE_HOT, SCALED, STANDARDIZED, Feature

_FLOAT32, _UINT8, _BOOL = map(DTYPES.index, ("float32", "uint8", "bool"))


class Input(Record):
    """An array [T, B, size], and the features that it becomes."""

    rows: Bytes
    dtype: int
    size: int
    bytes: int  # of a row
    kind: int
    column: int  # of its first feature
    width: int
    # The shifts and then the divisors, in the precision in which the learner works; or null.
    singles: Floats
    doubles: Doubles
    is_history: bool


class Reading(Record):
    job: Annotated[Any, Job]  # one step
    inputs: Annotated[Any, Input]
    count: int
    failed: bool  # a discrete input lay outside its features


def reading(job: Job, features: dict[str, Feature], arrays: Arrays) -> Reading:
    inputs, column = [], 0
    for name, (kind, width, shift, divisor) in features.items():
        rows, size = arrays[name], arrays[name][0, 0].size
        own = Input.of(rows=as_bytes(rows), dtype=DTYPES.index(rows.dtype.name), size=size)
        own.set(bytes=size * rows.itemsize, kind=kind, column=column, width=width)
        is_single = kind == SCALED or (kind == STANDARDIZED and np.asarray(shift).itemsize == 4)
        constants = np.empty((2, size), np.float32 if is_single else float)
        constants[0], constants[1] = np.ravel(shift), np.ravel(divisor)
        own.set(**{"singles" if is_single else "doubles": constants})
        own.is_history = not name.startswith("obs")
        inputs.append(own)
        column += width
        if kind != ONE_HOT and size != width:
            raise ValueError(f"The input {name} must have {width} numbers, not {size}.")
    record = Reading.of(job=job, inputs=Input.array(inputs), count=len(inputs))
    record.owners = inputs
    return record


def as_bytes(array: ndarray) -> ndarray:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.int8)


@inline
def _in_float32(own: Input, numbers: Bytes, target: Floats) -> None:
    if own.dtype == _UINT8 or own.dtype == _BOOL:
        from_bytes(numbers, own.size, target)
    elif own.dtype == _FLOAT32:
        copy_bytes(numbers, target, own.bytes)
    else:
        for i in range(own.size):
            target[i] = read(numbers, own.dtype, i)
    for j in range(0, own.size, LANES):
        left = own.size - j
        shifted = load_part(target + j, left) - load_part(own.singles + j, left)
        store_part(target + j, left, shifted / load_part(own.singles + (own.size + j), left))


@Kernel
def step_shard(given: Reading, shard: Shard) -> None:
    """Writes the features of the shard's row of each input, and runs the layers after them."""
    job, slot = shard.job, shard.job.layers.output
    for b in range(shard.width):
        row, features = place(shard, 0, b), values(shard, slot) + b * slot.pitch
        clear(features, slot.width)
        for index in range(given.count):
            own = given.inputs + index
            if own.is_history and job.first[row]:
                continue  # nothing of the last episode may come in this way either
            numbers, target = own.rows + row * own.bytes, features + own.column
            if own.singles:
                _in_float32(own, numbers, target)
            for i in range(own.size if own.doubles else 0):
                x = read(numbers, own.dtype, i) - own.doubles[i]
                if own.kind != ONE_HOT:
                    target[i] = x / own.doubles[own.size + i]
                elif 0 <= x < own.width:
                    target[int(x)] = 1
                else:
                    given.failed = True
            for j in range(0, own.size if own.kind == STANDARDIZED else 0, LANES):
                store_part(target + j, own.size - j, squashed(load_part(target + j, own.size - j)))
    run_layers(shard, job.layers + 1, job.layer_count - 1)


@Kernel
def step(given: Reading, group: int, thread: int) -> None:
    shard, (start, stop) = new_shard(), shards_of(given.job, group)
    for index in range(start, stop):
        open_shard(shard, given.job, group, thread, index)
        step_shard(given, shard)
