"""The kernels that take shards through a list of layers. Each call does one share of a job."""

from recurl.ops.cpu import matmul
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Floats, call, floats_on_stack, on_stack
from recurl.ops.cpu.records import Job, Layer, Shard, Weight
from recurl.ops.cpu.simd import LANES, Vector, clear, load, load_part, store, store_part, vector

new_shard = on_stack(Shard)


@inline
def shards_of(job: Job, group: int) -> tuple[int, int]:
    shards = (job.count + job.shard_width - 1) // job.shard_width
    return shards * group // job.groups, shards * (group + 1) // job.groups


@Kernel
def open_shard(shard: Shard, job: Job, group: int, thread: int, index: int) -> None:
    """What does not outlast the shard lies in the thread's own memory, which stays in its cache."""
    shard.job, shard.columns = job, job.columns + index * job.shard_width
    shard.width = min(job.shard_width, job.count - index * job.shard_width)
    shard.rows = job.steps * shard.width
    shard.slots = job.slots + (index if job.keeps_tape else thread) * job.slots_size
    shard.slot_gradients = job.slot_gradients + thread * job.slots_size
    shard.scratch = job.scratch + thread * job.scratch_size
    shard.sums = job.sums + group * job.sums_size


@inline
def run_layers(shard: Shard, layers: Layer, count: int) -> None:
    for i in range(count):
        call((layers + i).kernel, (layers + i, shard))


@Kernel
def forward(job: Job, group: int, thread: int) -> None:
    shard, (start, stop) = new_shard(), shards_of(job, group)
    for index in range(start, stop):
        open_shard(shard, job, group, thread, index)
        run_layers(shard, job.layers, job.layer_count)


@Kernel
def backward(job: Job, group: int, thread: int) -> None:
    shard, (start, stop) = new_shard(), shards_of(job, group)
    clear(job.sums + group * job.sums_size, job.sums_size)
    for index in range(start, stop):
        open_shard(shard, job, group, thread, index)
        run_layers(shard, job.backward, job.backward_count)


@inline
def rows_of(job: Job, weight: Weight, share: int) -> tuple[int, int]:
    """The rows of a weight that fall to a share: whole panels."""
    panels = (weight.rows + LANES - 1) // LANES
    start, stop = panels * share // job.shares, panels * (share + 1) // job.shares
    return start * LANES, min(stop * LANES, weight.rows)


@Kernel
def _pack_by_taps(weight: Weight, source: Floats, panels: Floats, start: int, stop: int) -> None:
    channels, panel = weight.width // weight.taps, matmul.panel_size(weight.rows)
    for row in range(start, stop):
        for tap in range(weight.taps):
            for channel in range(channels):
                j, k = tap * channels + channel, channel * weight.taps + tap
                panels[j // LANES * panel + row * LANES + j % LANES] = source[
                    row * weight.width + k
                ]


@Kernel
def pack(job: Job, share: int, thread: int) -> None:
    for index in range(job.weight_count):
        weight, source = job.weights + index, job.values[index]
        (start, stop), width = rows_of(job, weight, share), weight.width
        if not weight.is_matrix:
            for row in range(start, stop):
                target = job.packed + (weight.forward + row * weight.pitch)
                for j in range(0, width, LANES):
                    store(target + j, load_part(source + (row * width + j), width - j))
        elif job.packing or weight.taps:
            matmul.pack_transposed(source, width, job.packed + weight.forward, start, stop)
            if job.packing == 2 and weight.taps:
                _pack_by_taps(weight, source, job.packed + weight.backward, start, stop)
            elif job.packing == 2:
                matmul.pack(source, weight.rows, width, job.packed + weight.backward, start, stop)


@inline
def _summed(job: Job, at: int) -> Vector:
    sums = vector(0)
    for group in range(job.groups):
        sums += load(job.sums + (group * job.sums_size + at))
    return sums


@Kernel
def add_up(job: Job, share: int, thread: int) -> None:
    """Each weight's gradient: the groups' sums, added in their order."""
    lanes = floats_on_stack(LANES)
    for index in range(job.weight_count):
        weight, gradient = job.weights + index, job.gradients[index]
        (start, stop), width = rows_of(job, weight, share), weight.width
        for row in range(start, stop if gradient else start, LANES if weight.taps else 1):
            for k in range(width if weight.taps else 0):
                store(lanes, _summed(job, weight.gradient + k * weight.rows + row))
                for i in range(LANES):
                    gradient[(row + i) * width + k] = lanes[i]
            for j in range(0, 0 if weight.taps else width, LANES):
                sums = _summed(job, weight.gradient + row * weight.pitch + j)
                store_part(gradient + (row * width + j), width - j, sums)
