"""PPO's loss and its gradient, between the forward and the backward of a shard that is still in
the cache. `objectives.ppo` has the definition. A vector's lanes are consecutive rows of the shard.
"""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy import inf, ndarray
from torch import Tensor

from recurl.ops.categorical import FORBIDDEN
from recurl.ops.cpu import network
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard, open_shard, run_layers, shards_of
from recurl.ops.cpu.pointers import Bytes, Doubles, Floats, Integers, Record, address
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
    log,
    store,
    total,
    vector,
    zero_unless_above,
)
from recurl.ops.ppo_loss import Sequences, Steps

VALID, OLD_LOG_PROB, ADVANTAGE, TARGET, ACTION = range(5)  # then the action's entries, and the mask
POLICY, VALUE, BONUS, KL, CLIPPED, ENTROPY, LOG_STD = range(7)  # then one for each entry of a Box


class Loss(Record):
    job: Annotated[Any, Job]  # with no layers for the outputs
    parameters: Annotated[Any, Slot]  # of the "action" head
    value: Annotated[Any, Slot]
    valid: Bytes  # these are [T, B, ...]
    choices: Integers
    floats: Floats
    mask: Bytes
    log_prob: Floats
    advantage: Floats
    target: Floats
    columns: Integers  # those of these arrays that are the job's
    step_stride: int
    column_stride: int
    terms: Floats  # [KL + 1, T, the job's columns]
    entries: int
    counts: Integers  # null for a Gaussian
    log_std: Floats
    clip_range: float
    value_coef: float
    entropy_coef: float
    weight: float  # of a valid step in the mean
    scratch: Floats  # [groups, scratch_size]
    scratch_size: int
    sums: Doubles  # [groups, sums_size], over the valid steps
    sums_size: int


@inline
def _field(given: Floats, index: int) -> Vector:
    return load(given + index * LANES)


@inline
def _is_chosen(action: Vector, value: int) -> Vector:
    return 1.0 - zero_unless_above(1, action - value, 0.5)


@Kernel
def _categorical(loss: Loss, given: Floats, x: Floats, scores: Floats) -> None:
    """Turns the logits x into log p, with p after them; writes the log-probability and entropy."""
    p, log_prob, entropy, end = x + loss.parameters.width * LANES, vector(0), vector(0), 0
    for k in range(loss.entries):
        begin, end, peak, sums = end, end + loss.counts[k], vector(-inf), vector(0)
        for j in range(begin, end):
            if loss.mask:
                allowed = _field(given, ACTION + loss.entries + j)
                store(x + j * LANES, if_less(0, allowed, load(x + j * LANES), FORBIDDEN))
            peak = clip(load(x + j * LANES), peak, inf)
        for j in range(begin, end):
            gap = clip(load(x + j * LANES) - peak, FORBIDDEN, 0)
            weight = exp(gap)  # which saturates just below 1e-26
            weight = zero_unless_above(weight, weight, 1e-26)
            store(x + j * LANES, gap)
            store(p + j * LANES, weight)
            sums += weight
        log_sum, action = log(sums), _field(given, ACTION + k)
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
    loss: Loss, given: Floats, x: Floats, d_log_prob: Vector, d_entropy: Vector
) -> None:
    """Leaves the logits' gradient in x."""
    p, end = x + loss.parameters.width * LANES, 0
    for k in range(loss.entries):
        begin, end, expected = end, end + loss.counts[k], vector(0)
        for j in range(begin, end):
            expected = fma(load(p + j * LANES), load(x + j * LANES), expected)
        action = _field(given, ACTION + k)
        for j in range(begin, end):
            chance, log_p = load(p + j * LANES), load(x + j * LANES)
            d_logit = d_log_prob * (_is_chosen(action, j - begin) - chance)
            store(x + j * LANES, d_logit - d_entropy * (chance * (log_p - expected)))


@inline
def _gaussian(loss: Loss, given: Floats, x: Floats, scores: Floats) -> None:
    """Turns the means x into the actions' standard scores; writes log-probability and entropy."""
    log_normalizer, squares = 0.5 * loss.entries * math.log(2 * math.pi), vector(0)
    for k in range(loss.entries):
        z = (_field(given, ACTION + k) - load(x + k * LANES)) / math.exp(loss.log_std[k])
        store(x + k * LANES, z)
        squares = fma(z, z, squares)
        log_normalizer += loss.log_std[k]
    store(scores, fma(squares, -0.5, -log_normalizer))
    store(scores + LANES, log_normalizer + loss.entries / 2)


@Kernel
def _steps(loss: Loss, given: Floats, x: Floats, sums: Doubles) -> None:
    """Replaces the heads' outputs in x by their gradients, and the first fields by the terms.

    The value is row 2 * parameters of x.
    """
    value, weight = x + 2 * loss.parameters.width * LANES, loss.weight
    scores, valid = value + LANES, _field(given, VALID)
    if loss.counts:
        _categorical(loss, given, x, scores)
    else:
        _gaussian(loss, given, x, scores)
    log_ratio = zero_unless_above(load(scores) - _field(given, OLD_LOG_PROB), valid, 0)
    ratio, advantage = (
        exp(log_ratio),
        zero_unless_above(_field(given, ADVANTAGE), valid, 0),
    )
    gain, clipped = (
        ratio * advantage,
        clip(ratio, 1 - loss.clip_range, 1 + loss.clip_range) * advantage,
    )
    error = zero_unless_above(load(value) - _field(given, TARGET), valid, 0)
    entropy = zero_unless_above(load(scores + LANES), valid, 0)
    store(given + POLICY * LANES, 0.0 - if_less(clipped, gain, clipped, gain))
    store(given + VALUE * LANES, error * error * loss.value_coef)
    store(given + BONUS * LANES, entropy * -loss.entropy_coef)
    store(given + KL * LANES, ratio - 1.0 - log_ratio)
    for term in range(KL + 1):
        sums[term] += total(_field(given, term))
    sums[CLIPPED] += total(zero_unless_above(1, ratio - 1.0, loss.clip_range))
    sums[ENTROPY] += total(entropy)

    store(value, error * (2 * loss.value_coef * weight))
    d_log_prob = if_less(clipped, gain, 0, gain * -weight)
    d_entropy = valid * (-loss.entropy_coef * weight)
    if loss.counts:
        _categorical_backward(loss, given, x, d_log_prob, d_entropy)
    for k in range(0 if loss.counts else loss.entries):
        z = zero_unless_above(load(x + k * LANES), valid, 0)
        sums[LOG_STD + k] += total(fma(d_log_prob, z * z - 1.0, d_entropy))
        store(x + k * LANES, d_log_prob * z / math.exp(loss.log_std[k]))


@inline
def _gather(loss: Loss, at: int, lane: Floats) -> None:
    """What the batch holds for its row `at`."""
    K, size = loss.entries, loss.parameters.width
    lane[VALID * LANES], lane[OLD_LOG_PROB * LANES] = loss.valid[at], loss.log_prob[at]
    lane[ADVANTAGE * LANES], lane[TARGET * LANES] = loss.advantage[at], loss.target[at]
    for k in range(K if loss.counts else 0):
        lane[(ACTION + k) * LANES] = loss.choices[at * K + k]
    for k in range(0 if loss.counts else K):
        lane[(ACTION + k) * LANES] = loss.floats[at * K + k]
    for j in range(size if loss.mask else 0):
        lane[(ACTION + K + j) * LANES] = loss.mask[at * size + j]


@inline
def _next_row(shard: Shard, t: int, b: int) -> tuple[int, int]:
    wraps = b + 1 == shard.width
    return t + wraps, 0 if wraps else b + 1


@inline
def _shard(loss: Loss, shard: Shard, column: int, x: Floats, sums: Doubles) -> None:
    size, pitch, rows = (
        loss.parameters.width,
        loss.parameters.pitch,
        loss.job.steps * loss.job.count,
    )
    heads, d_heads = values(shard, loss.parameters), gradients(shard, loss.parameters)
    value, d_value = values(shard, loss.value), gradients(shard, loss.value)
    given = x + (2 * size + 3) * LANES
    for start in range(0, shard.rows, LANES):
        count = min(LANES, shard.rows - start)
        store(given + VALID * LANES, 0)
        t, b = t_first, b_first = start // shard.width, start % shard.width
        for i in range(count):
            at = t * loss.step_stride + loss.columns[column + b] * loss.column_stride
            _gather(loss, at, given + i)
            t, b = _next_row(shard, t, b)
            x[2 * size * LANES + i] = value[(start + i) * LANES]
            for j in range(size):
                x[j * LANES + i] = heads[(start + i) * pitch + j]
        _steps(loss, given, x, sums)
        t, b = t_first, b_first
        for i in range(count):
            row, at = start + i, t * loss.job.count + column + b
            t, b = _next_row(shard, t, b)
            clear(d_heads + row * pitch, size)
            clear(d_value + row * LANES, 1)
            d_value[row * LANES] = x[2 * size * LANES + i]
            for j in range(size):
                d_heads[row * pitch + j] = x[j * LANES + i]
            for term in range(KL + 1):
                loss.terms[term * rows + at] = given[term * LANES + i]


@Kernel
def _gradient(loss: Loss, group: int, thread: int) -> None:
    """Forward, the loss and backward, for a group's shards."""
    job, shard = loss.job, new_shard()
    start, stop = shards_of(job, group)
    x, sums = loss.scratch + group * loss.scratch_size, loss.sums + group * loss.sums_size
    clear(x, loss.scratch_size)
    for i in range(loss.sums_size):
        sums[i] = 0
    clear(job.sums + group * job.sums_size, job.sums_size)
    for index in range(start, stop):
        open_shard(shard, job, group, thread, index)
        run_layers(shard, job.layers, job.layer_count)
        _shard(loss, shard, index * job.shard_width, x, sums)
        run_layers(shard, job.backward, job.backward_count)


class Pass(network.LossPass):
    """See `ops.ppo_loss.run`, which checks the steps."""

    sequences: Sequences | None = None  # these three it has last read
    steps: Steps | None = None
    spread: list[int] | Tensor | None = None

    def read(self, steps: Steps, spread: list[int] | Tensor, by_column: bool) -> None:
        """`by_column` copies the steps so that each column's lie together, to pick from often."""
        self.steps, self.spread, (T, B) = steps, spread, steps.valid.shape
        if steps.mask is not None:
            steps = steps._replace(mask=steps.mask.unflatten(0, (T, B)))
        arrange = network.columns_first if by_column else Tensor.contiguous
        valid, action, mask, *targets = (x if x is None else arrange(x) for x in steps)
        K, groups, ends = len(spread), self.job.groups, network.output_slots(self.layout)
        size = (3 * self.layout.outputs["action"] + 3 + ACTION + K) * LANES
        self._totals = np.zeros((groups, LOG_STD + K + 8))  # each on cache lines of its own
        self._valid_steps = steps.valid.numpy().sum(0).tolist()
        self._columns = np.arange(len(self.columns))
        self._loss = loss = Loss.of(job=self.job, parameters=ends["action"], value=ends["value"])
        loss.set(valid=valid, mask=mask, **dict(zip(Steps._fields[3:], targets, strict=True)))
        loss.set(entries=K, scratch=network.floats(groups, size), scratch_size=size)
        loss.set(columns=self._columns)
        loss.step_stride, loss.column_stride = (1, T) if by_column else (B, 1)
        loss.set(sums=self._totals, sums_size=self._totals.shape[1])
        if isinstance(spread, Tensor):
            loss.set(floats=action)
        else:
            loss.set(choices=action, counts=np.array(spread, np.int64))

    @functools.cached_property
    def d_log_std(self) -> Tensor:
        return network.floats(self._loss.entries)

    def __call__(
        self, columns: ndarray | None, step_columns: ndarray | None, coefficients: Sequence[float]
    ) -> tuple[ndarray, list[float]]:
        loss, width = self._loss, len(self.columns)
        self.columns[:] = np.arange(width) if columns is None else columns
        if step_columns is not None:
            self._columns[:] = step_columns
        if loss.floats:
            loss.set(log_std=self.spread.contiguous())  # type: ignore[union-attr]
        loss.clip_range, loss.value_coef, loss.entropy_coef = coefficients
        count = sum(map(self._valid_steps.__getitem__, self._columns.tolist()))
        loss.weight = weight = 1 / max(1, count)
        terms = np.empty((KL + 1, self.job.steps, width), np.float32)
        loss.terms = address(terms)
        self.run(_gradient, loss)
        totals = [*map(sum, zip(*self._totals.tolist(), strict=True))]
        if loss.floats:
            self.d_log_std.numpy()[:] = totals[LOG_STD : LOG_STD + loss.entries]
        return terms, [weight * total for total in totals[:LOG_STD]]
