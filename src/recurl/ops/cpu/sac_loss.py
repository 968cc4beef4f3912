"""SAC's losses and their gradients, between the forward and the backward of a shard.

`objectives.sac` has the definition. A policy's parameters are K means and then K log deviations.
"""

import functools
import math
from typing import Annotated, Any

import numpy as np
from torch import Tensor

from recurl.ops.cpu import network
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.passes import new_shard, open_shard, run_layers, shards_of
from recurl.ops.cpu.pointers import Bytes, Doubles, Floats, Record
from recurl.ops.cpu.records import Job, Layer, LayerKind, Shard, Slot, gradients, place, values
from recurl.ops.cpu.simd import (
    LANES,
    Vector,
    clear,
    clip,
    exp,
    if_less,
    load,
    load_part,
    log,
    store,
    store_part,
    tanh,
    total,
    vector,
)
from recurl.ops.sac_loss import EDGE, LOG_STD, Steps, Weights

# The outputs. Each value has its twin next.
POLICY, NOISE, ACTION, TAKEN, DRAWN, TARGET = 0, 1, 2, 3, 5, 7
CRITIC, ACTOR, ENTROPY, Q, SUMS = 0, 1, 2, 3, 16


class Loss(Record):
    job: Annotated[Any, Job]  # with no layers for the outputs
    outputs: Annotated[Any, Slot]
    reward: Floats  # [steps, columns], scaled
    terminated: Bytes
    truncated: Bytes
    valid: Bytes
    terms: Floats  # [Q, steps, columns]
    n_step: int
    trace_lambda: float  # under 0: the returns are not corrected
    gamma: float
    alpha: float
    backed_up: float
    center: float
    pessimism: float
    weight: float  # of a valid step in the mean
    sums: Doubles  # [groups, SUMS], over the valid steps


@inline
def _drawn(parameters: Floats, noise: Floats, K: int, j: int) -> tuple[Vector, Vector, Vector]:
    """Before the tanh: the action, and its slope in the log deviation; and that deviation."""
    raw = load_part(parameters + (K + j), K - j)
    log_std = clip(raw, LOG_STD[0], LOG_STD[1])
    spread = exp(log_std) * load_part(noise + j, K - j)
    return load_part(parameters + j, K - j) + spread, spread, log_std


@inline
def _add_gradient(
    parameters: Floats, d: Floats, K: int, j: int, d_mean: Vector, d_log_std: Vector
) -> None:
    raw = load_part(parameters + (K + j), K - j)
    d_log_std = if_less(raw, LOG_STD[0], 0, if_less(LOG_STD[1], raw, 0, d_log_std))
    store_part(d + j, K - j, load_part(d + j, K - j) + d_mean)
    store_part(d + (K + j), K - j, load_part(d + (K + j), K - j) + d_log_std)


@Kernel
def squash_forward(layer: Layer, shard: Shard) -> None:
    """tanh(mean + deviation * noise), from the inputs parameters and noise."""
    K, pitch = layer.output.width, layer.output.pitch
    for row in range(shard.rows):
        parameters, noise = (
            values(shard, layer.inputs) + row * layer.inputs.pitch,
            values(shard, layer.inputs + 1),
        )
        for j in range(0, K, LANES):
            u, _, _ = _drawn(parameters, noise + row * pitch, K, j)
            store(values(shard, layer.output) + (row * pitch + j), tanh(u))


@Kernel
def squash_backward(layer: Layer, shard: Shard) -> None:
    """It adds to the gradient that the loss has left for the parameters."""
    K, pitch = layer.output.width, layer.output.pitch
    for row in range(shard.rows):
        at, noise = row * layer.inputs.pitch, values(shard, layer.inputs + 1) + row * pitch
        parameters, d_parameters = (
            values(shard, layer.inputs) + at,
            gradients(shard, layer.inputs) + at,
        )
        for j in range(0, K, LANES):
            action = load(values(shard, layer.output) + (row * pitch + j))
            d_u = load(gradients(shard, layer.output) + (row * pitch + j)) * (1.0 - action * action)
            _add_gradient(
                parameters, d_parameters, K, j, d_u, d_u * _drawn(parameters, noise, K, j)[1]
            )


@Kernel
def _score(loss: Loss, shard: Shard, row: int, d_log_prob: float) -> float:
    """The drawn action's log-probability. Writes the parameters' gradient for `d_log_prob`."""
    policy, noises = loss.outputs + POLICY, loss.outputs + NOISE
    parameters, d_parameters = (
        values(shard, policy) + row * policy.pitch,
        gradients(shard, policy) + row * policy.pitch,
    )
    K, noise, sums = noises.width, values(shard, noises) + row * noises.pitch, vector(0)
    clear(d_parameters, 2 * K)
    for j in range(0, K, LANES):
        u, spread, log_std = _drawn(parameters, noise, K, j)
        size, z = if_less(u, 0, 0.0 - u, u), load_part(noise + j, K - j)
        # The lanes past K have u, z and log_std of 0, and so add nothing.
        sums += 0.5 * z * z + log_std + 2.0 * (0.693147181 - size - log(1.0 + exp(-2.0 * size)))
        d_u = 2.0 * tanh(u) * d_log_prob
        _add_gradient(parameters, d_parameters, K, j, d_u, d_u * spread - d_log_prob)
    return -total(sums) - 0.918938533 * K  # half the log of 2 pi


@Kernel
def _trace(loss: Loss, shard: Shard, row: int) -> float:
    """The share by which a return goes on through the action that was taken in this row."""
    if loss.trace_lambda < 0:
        return 1.0
    policy, actions = loss.outputs + POLICY, loss.outputs + ACTION
    parameters, K, sums = values(shard, policy) + row * policy.pitch, actions.width, vector(0)
    for j in range(0, K, LANES):
        a = clip(load_part(values(shard, actions) + (row * actions.pitch + j), K - j), -EDGE, EDGE)
        log_std = clip(load_part(parameters + (K + j), K - j), LOG_STD[0], LOG_STD[1])
        z = (0.5 * log((1.0 + a) / (1.0 - a)) - load_part(parameters + j, K - j)) / exp(log_std)
        sums += z * z
    return loss.trace_lambda * math.exp(min(0.0, (K - total(sums)) / 2))


@inline
def _value(loss: Loss, shard: Shard, output: int, row: int) -> float:
    return values(shard, loss.outputs + output)[row * LANES]


@inline
def _share(loss: Loss, own: float, other: float) -> float:
    """A twin's weight in the value of both."""
    return 0.5 + loss.pessimism * (0.5 if own < other else -0.5 if own > other else 0.0)


@inline
def _returns(loss: Loss, shard: Shard, t: int, b: int, notes: Floats) -> float:
    """The n-step return from step t, with any entropy bonus of each row that is reached.

    A row's `notes` are its drawn action's log-probability, and its trace.
    """
    result, discount, steps = 0.0, 1.0, loss.job.steps
    for taken in range(1, loss.n_step + 1):
        at, after = place(shard, t, b), (t + 1) % steps * shard.width + b
        result += discount * loss.reward[at]
        if loss.terminated[at]:
            break
        discount *= loss.gamma
        result -= discount * loss.backed_up * (notes[after * LANES] + loss.center)
        one, other = _value(loss, shard, TARGET, after), _value(loss, shard, TARGET + 1, after)
        value = _share(loss, one, other) * one + _share(loss, other, one) * other
        t += 1
        if (
            taken == loss.n_step
            or loss.truncated[at]
            or t == steps
            or not loss.valid[place(shard, t, b)]
        ):
            return result + discount * value
        trace = notes[after * LANES + 1]
        result += discount * (1 - trace) * value
        discount *= trace
    return result


@inline
def _record(loss: Loss, sums: Doubles, term: int, at: int, value: float) -> None:
    loss.terms[term * loss.job.steps * loss.job.count + at] = value
    sums[term] += value


@Kernel
def _losses(loss: Loss, shard: Shard, sums: Doubles) -> None:
    notes = gradients(shard, loss.outputs + TARGET)  # a slot that no gradient needs
    for row in range(shard.rows):
        weight = loss.weight * loss.valid[place(shard, row // shard.width, row % shard.width)]
        notes[row * LANES] = _score(loss, shard, row, weight * loss.alpha)
        notes[row * LANES + 1] = _trace(loss, shard, row)
    for row in range(shard.rows):
        t, b = row // shard.width, row % shard.width
        for output in range(TAKEN, TARGET):
            clear(gradients(shard, loss.outputs + output) + row * LANES, 1)
        critic = actor = log_prob = 0.0
        if loss.valid[place(shard, t, b)]:
            returns, log_prob = _returns(loss, shard, t, b, notes), notes[row * LANES]
            for twin in range(2):
                error = _value(loss, shard, TAKEN + twin, row) - returns
                gradients(shard, loss.outputs + (TAKEN + twin))[row * LANES] = loss.weight * error
                critic += error * error / 2
                own, other = (
                    _value(loss, shard, DRAWN + twin, row),
                    _value(loss, shard, DRAWN + 1 - twin, row),
                )
                share = _share(loss, own, other)
                gradients(shard, loss.outputs + (DRAWN + twin))[row * LANES] = -loss.weight * share
                actor -= share * own
            sums[Q] += _value(loss, shard, TAKEN, row)
        _record(loss, sums, CRITIC, place(shard, t, b), critic)
        _record(loss, sums, ACTOR, place(shard, t, b), actor + loss.alpha * log_prob)
        _record(loss, sums, ENTROPY, place(shard, t, b), -log_prob)


@Kernel
def _gradient(loss: Loss, group: int, thread: int) -> None:
    """Forward, the losses and backward, for a group's shards."""
    job, shard = loss.job, new_shard()
    start, stop = shards_of(job, group)
    clear(job.sums + group * job.sums_size, job.sums_size)
    for index in range(start, stop):
        open_shard(shard, job, group, thread, index)
        run_layers(shard, job.layers, job.layer_count)
        _losses(loss, shard, loss.sums + group * SUMS)
        run_layers(shard, job.backward, job.backward_count)


KINDS = {"squash": LayerKind(squash_forward, squash_backward)}


class Pass(network.LossPass):
    """See `ops.sac_loss.run`, which checks the steps."""

    @functools.cached_property
    def _loss(self) -> Loss:
        outputs = Slot.array([*network.output_slots(self.layout).values()])
        return Loss.of(job=self.job, outputs=outputs, sums=np.zeros((self.job.groups, SUMS)))

    def __call__(self, steps: Steps, n_step: int, weights: Weights) -> tuple[Tensor, list[float]]:
        loss, terms = self._loss, network.floats(Q, *steps.valid.shape)
        given = [terms, *(part.contiguous() for part in steps)]
        addresses = map(Tensor.data_ptr, given)
        loss.terms, loss.reward, loss.terminated, loss.truncated, loss.valid = addresses
        loss.n_step = n_step
        loss.gamma, trace_lambda, loss.alpha, loss.backed_up, loss.center, loss.pessimism = weights
        loss.trace_lambda = -1.0 if trace_lambda is None else trace_lambda
        loss.weight = 1 / max(1, int(np.count_nonzero(steps.valid.numpy())))
        (sums := loss.owned["sums"]).fill(0)
        self.run(_gradient, loss)
        return terms, (sums.sum(0)[: Q + 1] * loss.weight).tolist()
