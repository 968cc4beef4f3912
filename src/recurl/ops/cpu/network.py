"""Runs a laid-out program: checks its tensors, divides its columns, and allocates.

The division depends on the shapes alone, so the result is the same on any number of threads.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.errors import RecurlError
from recurl.ops import backend, cpu
from recurl.ops.cpu import passes, tuning
from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.layout import Layout
from recurl.ops.cpu.layout import lay_out as lay_out
from recurl.ops.cpu.pointers import Record
from recurl.ops.cpu.records import Job, Slot
from recurl.ops.cpu.simd import LANES
from recurl.ops.cpu.threads import share_out

_CACHED_FLOATS = 150_000  # what stays in a core's own cache
_WORK_PER_GROUP = 500_000  # multiply-adds forward; below this, a thread costs more than it saves
_ROWS_PER_SUM = 64  # for fewer, a group's own sums cost too much beside its products
_MOST_GROUPS = 16
_WEIGHTS_PER_SHARE = 16_000
_FLOATS_FOR_HUGE_PAGES = 2**22
_CPU = torch.device("cpu")


def pack(layout: Layout, weights: Sequence[Tensor], packing: int) -> Tensor:
    """A copy of a program's weights, as `Job.packing` describes it."""
    job, packed = new_job(layout, 1, 1, packing), floats(layout.packed_sizes[packing])
    job.set(packed=packed, values=list(weights))
    share_out(passes.pack, job, job.shares)
    return packed


def forward(
    layout: Layout,
    inputs: Sequence[Tensor],
    first: Tensor | None,
    packing: int,
    packed: Tensor | None = None,
) -> tuple[list[Tensor], Tensor]:
    """The states after and the outputs; and the tape, which serves backward if `packing` is 2.

    Unless the weights come `packed`, they are packed into the tape.
    """
    x, *states = inputs[layout.input :]
    T, B = _steps_and_columns(layout, x.shape)
    check(layout, x, states, first)
    results = [torch.empty_like(part) for part in states[: len(layout.states)]]
    results += [floats(*x.shape[:-1], width) for width in layout.outputs.values()]
    job = new_job(layout, T, B, packing)
    slots = (-(-B // job.shard_width) if job.keeps_tape else job.groups) * job.slots_size
    tape = floats(
        slots
        + job.groups * job.scratch_size
        + (layout.packed_sizes[packing] if packed is None else 0)
    )
    table = _addresses([*inputs, *results])
    _place(job, tape, table, first)
    if packed is None:
        share_out(passes.pack, job, job.shares)
    else:
        job.packed = packed.data_ptr()
    share_out(passes.forward, job, job.groups, job.work)
    return results, tape


def backward(
    layout: Layout,
    tape: Tensor,
    inputs: Sequence[Tensor | None],
    shapes: Sequence[torch.Size],
    first: Tensor | None,
    needs: tuple[bool, ...],
    d_results: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of each of `forward`'s inputs that `needs` one, and that `d_results` reach."""
    T, B = _steps_and_columns(layout, shapes[layout.input])
    job, table = new_job(layout, T, B, 2), _addresses(inputs)
    _place(job, tape, table, first)
    gradients = _add_backward(job, layout, shapes, needs, d_results)
    job.rounding = _rounding()
    share_out(passes.backward, job, job.groups, job.work)
    share_out(passes.add_up, job, job.shares)
    return gradients


def _add_backward(
    job: Job,
    layout: Layout,
    shapes: Sequence[torch.Size],
    needs: tuple[bool, ...],
    d_results: Sequence[Tensor | None] | None,
) -> list[Tensor | None]:
    """Gives `job` what a backward pass takes; returns the tensors that will get its gradients."""
    given = None if d_results is None else tuple([d is not None for d in d_results])
    layers, reached = layout.backward(needs, given)
    gradients: list[Tensor | None] = [None] * len(needs)
    for index in reached:
        gradient = gradients[index] = floats(*shapes[index])
        if index > layout.input:  # those of states are added to
            gradient.zero_()
    memory = floats(job.groups * (job.slots_size + job.sums_size))
    job.set(
        slot_gradients=memory, gradients=[*gradients, *(d_results or [None] * len(layout.states))]
    )
    job.sums = job.slot_gradients + 4 * job.groups * job.slots_size
    job.set(backward=layers, backward_count=len(layers))
    return gradients


class LossPass:
    """For a kernel that reads and writes the outputs' slots between forward and backward.

    It takes `width` columns of inputs shaped like these, again and again in the same memory.
    `pairs` are the positions of the inputs that get a gradient, each with where it is left.
    """

    def __init__(
        self, layout: Layout, inputs: list[Tensor], needs: tuple[bool, ...], width: int
    ) -> None:
        x, *states = inputs[layout.input :]
        self.layout, self.columns = layout, np.arange(width)
        self.job = job = new_job(layout, len(x), width, 2)
        job.set(layers=layout.trunk, layer_count=len(layout.trunk), keeps_tape=False)
        job.set(columns=self.columns)
        size = job.groups * (job.slots_size + job.scratch_size) + layout.packed_sizes[2]
        self._tape, self._after = (
            floats(size),
            [*map(torch.empty_like, states[: len(layout.states)])],
        )
        gradients = _add_backward(job, layout, [x.shape for x in inputs], needs, None)
        self.pairs = [(i, one) for i, one in enumerate(gradients) if one is not None]
        self._sums = [one for i, one in self.pairs if i > layout.input]  # those of states

    def bind(self, inputs: list[Tensor], first: Tensor, by_column: bool = False) -> None:
        at, (T, B) = self.layout.input, first.shape
        check(self.layout, inputs[at], inputs[at + 1 :], first)
        if by_column:
            inputs = [*inputs[:at], columns_first(inputs[at]), *inputs[at + 1 :]]
        first = columns_first(first) if by_column else first.contiguous()
        self.job.step_stride, self.job.column_stride = (1, T) if by_column else (B, 1)
        self._weights = inputs
        self._bound = inputs, first, _addresses(inputs + self._after)
        _place(self.job, self._tape, self._bound[2], first)

    def use(self, weights: list[Tensor]) -> None:
        """These weights in place of those that it was bound to."""
        if weights is not self._weights:
            self._weights, self._bound[2][: len(weights)] = (
                weights,
                [*map(Tensor.data_ptr, weights)],
            )

    def run(self, kernel: Kernel, loss: Record) -> None:
        job = self.job
        job.shares, job.rounding = min(job.template.shares, tuning.thread_count()), _rounding()
        for gradient in self._sums:
            gradient.zero_()
        share_out(passes.pack, job, job.shares)
        share_out(kernel, loss, job.groups, job.work)
        share_out(passes.add_up, job, job.shares)


def _rounding() -> int:
    return cpu.bfloat16.multiply_part.address if backend.rounds_gradients.get() else 0


def columns_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


@functools.cache
def output_slots(layout: Layout) -> dict[str, Slot]:
    return {x.name: layout.slots[x.inputs[0]] for x in layout.layers if x.kind == "output"}


@functools.cache
def ends_apart(layout: Layout) -> bool:
    """Whether each output has a slot of its own, which no other layer reads."""
    ends = {layer.inputs[0] for layer in layout.layers if layer.kind == "output"}
    read = {x for layer in layout.layers if layer.kind != "output" for x in layer.inputs}
    return len(ends - read) == len(layout.outputs)


def new_job(layout: Layout, steps: int, columns: int, packing: int, division: Any = None) -> Job:
    """On all the columns of arrays [steps, columns, ...], with no memory yet.

    A `division` is a shard's width and the number of groups.
    """
    template = _template(layout, steps, columns, packing, division)
    job = Job.from_buffer_copy(template)
    job.template, job.shares = template, min(job.shares, tuning.thread_count())
    return job


@functools.lru_cache(128)
def _template(layout: Layout, steps: int, columns: int, packing: int, division: Any) -> Job:
    job = Job.of(layers=layout.forward, layer_count=len(layout.forward), packing=packing)
    job.set(weights=layout.weights, weight_count=len(layout.weights), sums_size=layout.sums_size)
    job.set(steps=steps, step_stride=columns, column_stride=1, keeps_tape=packing == 2)
    job.set(count=columns, columns=torch.arange(columns, device="cpu"))
    job.shard_width, job.groups = division or _division(layout, steps, columns, packing == 2)
    job.shares = max(1, layout.packed_sizes[packing > 0] // _WEIGHTS_PER_SHARE)
    job.slots_size = (steps + 1) * job.shard_width * layout.row_size + LANES
    job.scratch_size = layout.scratch_size(steps)
    job.work = steps * columns * layout.work if packing else 0  # only packed products are shared
    return job


def _division(layout: Layout, steps: int, columns: int, learns: bool) -> tuple[int, int]:
    """A shard's width and the number of groups. Threads that get no group help those that do."""
    rows, uses = steps * columns, max(1, layout.work // layout.sums_size)  # of a weight, in a row
    is_large = layout.sums_size > _CACHED_FLOATS * uses
    # A recurrent step reads all its weights for each shard, so it wants several columns at once.
    least = (16 if is_large else 4) if layout.multiplies_by_step else 1
    groups = min(rows * layout.work // _WORK_PER_GROUP, max(2, columns // least), columns)
    if learns or is_large:
        groups = min(
            groups, rows * uses // (_ROWS_PER_SUM * (4 if is_large else 1) if learns else 16)
        )
    groups = 1 << min(max(groups, 1), _MOST_GROUPS).bit_length() - 1  # as threads' numbers are
    best_rows = 256 if is_large else min(256, _CACHED_FLOATS // layout.row_size)
    each, best = (
        -(-columns // groups),
        max(least, max(best_rows, _ROWS_PER_SUM // min(uses, 4)) // steps, 1),
    )
    width = max(1, -(-each // max(1, each // (best * (1 + is_large)))))
    return width, max(1, min(groups, -(-columns // width)))


def _steps_and_columns(layout: Layout, shape: torch.Size) -> tuple[int, int]:
    """Without memory, every row is a column of its own."""
    return (shape[0], shape[1:-1].numel()) if layout.states else (1, shape[:-1].numel())


def _place(job: Job, tape: Tensor, table: Any, first: Tensor | None) -> None:
    """The tape holds the slots, the scratch and the packed weights, in that order."""
    shards = -(-job.count // job.shard_width) if job.keeps_tape else job.groups
    job.slots, job.values = tape.data_ptr(), ctypes.addressof(table)
    job.scratch = job.slots + 4 * shards * job.slots_size
    job.packed = job.scratch + 4 * job.groups * job.scratch_size
    job.first = 0 if first is None else first.data_ptr()


def check(layout: Layout, x: Tensor, states: Sequence[Tensor], first: Tensor | None) -> None:
    """An error unless the input, the states and `first` fit the program."""
    T, B = _steps_and_columns(layout, x.shape)
    fits = layout.layers[0].width == x.shape[-1] and T > 0 and x.dtype is torch.float32 and x.is_cpu
    for part, size in zip(states, [*layout.states.values()] * 2, strict=True):
        fits = fits and part.dtype is torch.float32 and part.is_cpu and part.numel() == B * size
    if layout.states:
        fits = fits and first is not None and first.shape == (T, B) and first.dtype is torch.bool
    if not (fits and (first is None or first.is_cpu)):
        raise RecurlError(
            f"Inputs {list(x.shape)} of {x.dtype} and states {[list(s.shape) for s in states]} do "
            f"not fit a network of {layout.layers[0].width} inputs and the states {layout.states}."
        )


def floats(*shape: int) -> Tensor:
    if (count := math.prod(shape)) < _FLOATS_FOR_HUGE_PAGES:
        return torch.empty(shape, dtype=torch.float32, device=_CPU)
    # Blocks this large come new from the system each time. NumPy asks for huge pages; torch not.
    block = np.empty(count + LANES, np.float32)
    start = -block.ctypes.data // 4 % LANES
    return torch.from_numpy(block[start : start + count].reshape(shape))


def _addresses(tensors: Sequence[Tensor | None]) -> Any:
    return (ctypes.c_int64 * len(tensors))(*[0 if x is None else x.data_ptr() for x in tensors])
