"""PPO's loss and its gradient, between the forward and the backward of a shard that is still in
the cache. `PPO.losses` is the definition. A vector's lanes are consecutive steps of one column.
"""

import math
from typing import Annotated, Any

from numpy import inf

from recurl.ops.categorical import FORBIDDEN
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard, open_shard, run_layers, shards_of
from recurl.ops.cpu.pointers import Doubles, Floats, Integers, Record
from recurl.ops.cpu.records import Job, Shard, Slot, gradients, values
from recurl.ops.cpu.simd import (
    LANES,
    Vector,
    clear,
    clip,
    exp,
    fma,
    if_less,
    load,
    load_part,
    log,
    store,
    total,
    vector,
    zero_unless_above,
)

VALID, OLD_LOG_PROB, ADVANTAGE, TARGET, ACTION = range(5)  # then the action's entries, and the mask
KL, CLIPPED, ENTROPY, POLICY, VALUE, LOG_STD = range(6)  # then one for each entry of a Box


class Loss(Record):
    job: Annotated[Any, Job]  # with no layers for the outputs
    parameters: Annotated[Any, Slot]  # of the "action" head
    value: Annotated[Any, Slot]
    given: Floats  # [columns, fields, steps]
    fields: int
    entries: int
    counts: Integers  # null for a Gaussian
    has_masks: bool
    log_std: Floats
    clip_range: float
    value_coef: float
    entropy_coef: float
    valid_steps: Integers  # of each column
    scratch: Floats  # [groups, 2 * parameters + 3, LANES]
    sums: Doubles  # [groups, sums_size], over the valid steps
    sums_size: int
    totals: Floats  # the means, and then the gradient of `log_std`


@inline
def _field(loss: Loss, given: Floats, index: int, count: int) -> Vector:
    return load_part(given + index * loss.job.steps, count)


@inline
def _is_chosen(action: Vector, value: int) -> Vector:
    return 1.0 - zero_unless_above(1, action - value, 0.5)


@Kernel
def _categorical(loss: Loss, given: Floats, count: int, x: Floats, scores: Floats) -> None:
    """Turns the logits x into log p, with p after them; writes the log-probability and entropy."""
    p, log_prob, entropy, end = x + loss.parameters.width * LANES, vector(0), vector(0), 0
    for k in range(loss.entries):
        begin, end, peak, sums = end, end + loss.counts[k], vector(-inf), vector(0)
        for j in range(begin, end):
            if loss.has_masks:
                allowed = _field(loss, given, ACTION + loss.entries + j, count)
                store(x + j * LANES, if_less(0, allowed, load(x + j * LANES), FORBIDDEN))
            peak = clip(load(x + j * LANES), peak, inf)
        for j in range(begin, end):
            gap = clip(load(x + j * LANES) - peak, FORBIDDEN, 0)
            weight = exp(gap)  # which saturates just below 1e-26
            weight = zero_unless_above(weight, weight, 1e-26)
            store(x + j * LANES, gap)
            store(p + j * LANES, weight)
            sums += weight
        log_sum, action = log(sums), _field(loss, given, ACTION + k, count)
        for j in range(begin, end):
            log_p, chance = load(x + j * LANES) - log_sum, load(p + j * LANES) / sums
            store(x + j * LANES, log_p)
            store(p + j * LANES, chance)
            log_prob = fma(_is_chosen(action, j - begin), log_p, log_prob)
            entropy -= chance * log_p
    store(scores, log_prob)
    store(scores + LANES, entropy)


@inline
def _categorical_backward(
    loss: Loss, given: Floats, count: int, x: Floats, d_log_prob: Vector, d_entropy: Vector
) -> None:
    """Leaves the logits' gradient in x."""
    p, end = x + loss.parameters.width * LANES, 0
    for k in range(loss.entries):
        begin, end, expected = end, end + loss.counts[k], vector(0)
        for j in range(begin, end):
            expected = fma(load(p + j * LANES), load(x + j * LANES), expected)
        action = _field(loss, given, ACTION + k, count)
        for j in range(begin, end):
            chance, log_p = load(p + j * LANES), load(x + j * LANES)
            d_logit = d_log_prob * (_is_chosen(action, j - begin) - chance)
            store(x + j * LANES, d_logit - d_entropy * (chance * (log_p - expected)))


@inline
def _gaussian(loss: Loss, given: Floats, count: int, x: Floats, scores: Floats) -> None:
    """Turns the means x into the actions' standard scores; writes log-probability and entropy."""
    log_normalizer, squares = 0.5 * loss.entries * math.log(2 * math.pi), vector(0)
    for k in range(loss.entries):
        z = (_field(loss, given, ACTION + k, count) - load(x + k * LANES)) / math.exp(
            loss.log_std[k]
        )
        store(x + k * LANES, z)
        squares = fma(z, z, squares)
        log_normalizer += loss.log_std[k]
    store(scores, fma(squares, -0.5, -log_normalizer))
    store(scores + LANES, log_normalizer + loss.entries / 2)


@Kernel
def _steps(loss: Loss, given: Floats, count: int, x: Floats, sums: Doubles, weight: float) -> None:
    """Replaces the heads' outputs in x by their gradients; the value's is row 2 * parameters."""
    value = x + 2 * loss.parameters.width * LANES
    scores, valid = value + LANES, _field(loss, given, VALID, count)
    if loss.counts:
        _categorical(loss, given, count, x, scores)
    else:
        _gaussian(loss, given, count, x, scores)
    log_ratio = zero_unless_above(load(scores) - _field(loss, given, OLD_LOG_PROB, count), valid, 0)
    ratio, advantage = (
        exp(log_ratio),
        zero_unless_above(_field(loss, given, ADVANTAGE, count), valid, 0),
    )
    gain, clipped = (
        ratio * advantage,
        clip(ratio, 1 - loss.clip_range, 1 + loss.clip_range) * advantage,
    )
    error = zero_unless_above(load(value) - _field(loss, given, TARGET, count), valid, 0)
    sums[KL] += total(ratio - 1.0 - log_ratio)
    sums[CLIPPED] += total(zero_unless_above(1, ratio - 1.0, loss.clip_range))
    sums[ENTROPY] += total(zero_unless_above(load(scores + LANES), valid, 0))
    sums[POLICY] -= total(if_less(clipped, gain, clipped, gain))
    sums[VALUE] += total(error * error)

    store(value, error * (2 * loss.value_coef * weight))
    d_log_prob = if_less(clipped, gain, 0, gain * -weight)
    d_entropy = valid * (-loss.entropy_coef * weight)
    if loss.counts:
        _categorical_backward(loss, given, count, x, d_log_prob, d_entropy)
    for k in range(0 if loss.counts else loss.entries):
        z = zero_unless_above(load(x + k * LANES), valid, 0)
        sums[LOG_STD + k] += total(fma(d_log_prob, z * z - 1.0, d_entropy))
        store(x + k * LANES, d_log_prob * z / math.exp(loss.log_std[k]))


@inline
def _shard(loss: Loss, shard: Shard, x: Floats, sums: Doubles, weight: float) -> None:
    size, pitch, steps = loss.parameters.width, loss.parameters.pitch, loss.job.steps
    heads, d_heads = values(shard, loss.parameters), gradients(shard, loss.parameters)
    value, d_value = values(shard, loss.value), gradients(shard, loss.value)
    for b in range(shard.width):
        given = loss.given + shard.columns[b] * loss.fields * steps
        for start in range(0, steps, LANES):
            count = min(LANES, steps - start)
            for i in range(count):
                row = (start + i) * shard.width + b
                x[2 * size * LANES + i] = value[row * LANES]
                for j in range(size):
                    x[j * LANES + i] = heads[row * pitch + j]
            _steps(loss, given + start, count, x, sums, weight)
            for i in range(count):
                row = (start + i) * shard.width + b
                clear(d_heads + row * pitch, size)
                clear(d_value + row * LANES, 1)
                d_value[row * LANES] = x[2 * size * LANES + i]
                for j in range(size):
                    d_heads[row * pitch + j] = x[j * LANES + i]


@inline
def _weight(loss: Loss) -> float:
    """Of a valid step in the mean."""
    steps = 0
    for b in range(loss.job.count):
        steps += loss.valid_steps[loss.job.columns[b]]
    return 1 / max(steps, 1)


@Kernel
def gradient(loss: Loss, group: int, thread: int) -> None:
    """Forward, the loss and backward, for a group's shards."""
    job, shard, weight = loss.job, new_shard(), _weight(loss)
    start, stop = shards_of(job, group)
    x, sums = (
        loss.scratch + group * (2 * loss.parameters.width + 3) * LANES,
        loss.sums + group * loss.sums_size,
    )
    clear(job.sums + group * job.sums_size, job.sums_size)
    for index in range(start, stop):
        open_shard(shard, job, group, thread, index)
        run_layers(shard, job.layers, job.layer_count)
        _shard(loss, shard, x, sums, weight)
        run_layers(shard, job.backward, job.backward_count)


@Kernel
def add_up(loss: Loss, share: int, thread: int) -> None:
    """Moves the groups' sums into `totals`."""
    for i in range(LOG_STD + loss.entries):
        result = 0.0
        for group in range(loss.job.groups):
            result += loss.sums[group * loss.sums_size + i]
            loss.sums[group * loss.sums_size + i] = 0
        loss.totals[i] = result * _weight(loss) if i < LOG_STD else result
