"""Runs a laid-out program: checks its tensors, divides its columns, and allocates.

The division depends on the shapes alone, so the result is the same on any number of threads.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurl.errors import RecurlError
from recurl.ops.cpu import passes, tuning
from recurl.ops.cpu.layout import Layout
from recurl.ops.cpu.layout import lay_out as lay_out
from recurl.ops.cpu.records import Job
from recurl.ops.cpu.simd import LANES
from recurl.ops.cpu.threads import share_out

_CACHED_FLOATS = 150_000  # what stays in a core's own cache
_WORK_PER_GROUP = 500_000  # multiply-adds forward; below this, a thread costs more than it saves
_ROWS_PER_SUM = 128  # for fewer, a group's own sums cost more than its products
_MOST_GROUPS = 8
_WEIGHTS_PER_SHARE = 16_000


class Packed(NamedTuple):
    """A copy of a program's weights, as `Job.packing` describes it."""

    layout: Layout
    memory: Tensor
    packing: int

    @classmethod
    def of(cls, layout: Layout, weights: Sequence[Tensor], packing: int) -> "Packed":
        packed = cls(layout, floats(layout.packed_sizes[packing]), packing)
        job = packed.job()
        job.set(values=list(weights))
        share_out(passes.pack, job, job.shares)
        return packed

    def job(self) -> Job:
        """With its weights, and no columns yet."""
        layout, job = self.layout, Job()
        job.set(layers=layout.forward, weights=layout.weights, packed=self.memory)
        job.layer_count, job.weight_count = len(layout.forward), len(layout.weights)
        job.packing, job.column_stride = self.packing, 1
        most = layout.packed_sizes[self.packing > 0] // _WEIGHTS_PER_SHARE
        job.shares = max(1, min(most, tuning.thread_count()))
        return job


def forward(
    packed: Packed, inputs: Sequence[Tensor], first: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    """The states after and the outputs; and, if `packed` serves backward, the tape."""
    layout, learns = packed.layout, packed.packing == 2
    x, *states = inputs[layout.input :]
    T, B, _ = x.shape
    check(layout, x, states, first)
    results = [torch.empty_like(part) for part in states[: len(layout.states)]]
    results += [floats(T, B, width) for width in layout.outputs.values()]
    job = divided(packed, T, B, division(layout, T, B, learns))
    tape = floats((-(-B // job.shard_width) if learns else job.groups) * job.slots_size)
    job.set(slots=tape, keeps_tape=learns, values=[*inputs, *results], first=first)
    share_out(passes.forward, job, job.groups)
    return results, tape


def backward(
    packed: Packed,
    tape: Tensor,
    inputs: Sequence[Tensor | None],
    shapes: Sequence[torch.Size],
    first: Tensor | None,
    needs: tuple[bool, ...],
    d_results: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of each of `forward`'s inputs that `needs` one, and that `d_results` reach."""
    T, B, _ = shapes[packed.layout.input]
    job = divided(packed, T, B, division(packed.layout, T, B, True))
    job.set(slots=tape, keeps_tape=True, values=list(inputs), first=first)
    gradients = add_backward(job, packed.layout, shapes, needs, d_results)
    share_out(passes.backward, job, job.groups)
    share_out(passes.add_up, job, job.shares)
    return gradients


def add_backward(
    job: Job,
    layout: Layout,
    shapes: Sequence[torch.Size],
    needs: tuple[bool, ...],
    d_results: Sequence[Tensor | None] | None,
) -> list[Tensor | None]:
    """Gives `job` what a backward pass takes; returns the tensors that will get its gradients."""
    given = None if d_results is None else tuple(d is not None for d in d_results)
    layers, reached = layout.backward(needs, given)
    gradients: list[Tensor | None] = [None] * len(needs)
    for index in reached:  # those of states are added to
        gradient = gradients[index] = floats(*shapes[index])
        if index > layout.input:
            gradient.zero_()
    job.backward_count, job.sums_size = len(layers), layout.sums_size
    job.set(backward=layers, gradients=[*gradients, *(d_results or [None] * len(layout.states))])
    job.set(
        slot_gradients=floats(job.groups, job.slots_size), sums=floats(job.groups, job.sums_size)
    )
    return gradients


def divided(packed: Packed, steps: int, columns: int, division: tuple[int, int]) -> Job:
    """A job on all the columns of arrays [steps, columns, ...], in shards and groups."""
    layout, job = packed.layout, packed.job()
    job.steps, job.step_stride, job.count = steps, columns, columns
    job.set(columns=_indices(columns))
    job.shard_width, job.groups = division
    job.slots_size = (steps + 1) * job.shard_width * layout.row_size + LANES
    if size := layout.scratch_size(steps):
        job.set(scratch=floats(job.groups, size), scratch_size=size)
    return job


@functools.lru_cache(256)
def division(layout: Layout, steps: int, columns: int, learns: bool) -> tuple[int, int]:
    """A shard's width, and the number of groups."""
    rows, is_large = steps * columns, layout.sums_size > _CACHED_FLOATS
    groups = min(rows * layout.sums_size // _WORK_PER_GROUP, _MOST_GROUPS)
    if learns or is_large:
        groups = min(groups, rows // (_ROWS_PER_SUM if learns else 16))
    # Every step of a shard reads all the weights, so large ones want wide shards.
    width = max(
        32 if is_large else 4, min(256, _CACHED_FLOATS // layout.row_size) // steps // 4 * 4
    )
    width = min(width, -(-columns // 2) if groups > 1 else columns)
    return max(1, width), max(1, min(groups, -(-columns // max(1, width))))


def check(layout: Layout, x: Tensor, states: Sequence[Tensor], first: Tensor | None) -> None:
    """An error unless the input, the states and `first` fit the program."""
    T, B, D = x.shape
    fits = layout.layers[0].width == D and T > 0 and x.dtype is torch.float32 and x.is_cpu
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
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@functools.lru_cache(16)
def _indices(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
