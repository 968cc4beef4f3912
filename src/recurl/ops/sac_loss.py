"""SAC's losses, compiled together with its networks. `objectives.sac` has their definition."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recurl.ops import backend, cpu
from recurl.ops.fusion import NotFusable
from recurl.ops.means import Gradient
from recurl.ops.network import Compiled
from recurl.ops.program import Layer, Program
from recurl.ops.state import State

LOG_STD = (-5.0, 1.0)
"""The bounds of a squashed Gaussian's log deviation."""

EDGE = 1 - 1e-6
"""Of the actions whose tanh can be undone in float32."""

PREFIXES = ACTOR, CRITIC, TARGET = "actor/", "critic/", "target/"

Part = Callable[[int], int]
"""Adds a network's layers on the features, and returns the position of the last."""


class Steps(NamedTuple):
    """All that the losses read beside the networks, [T, B]."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


class Weights(NamedTuple):
    """The numbers in the losses."""

    gamma: float
    trace_lambda: float | None
    alpha: float
    backed_up: float  # the entropy's weight in the targets: alpha, or 0
    center: float  # the entropy that earns nothing there
    pessimism: float  # 1: the lower of two twins' values counts; 0: their mean


def describe(
    program: Program,
    entries: int,
    memories: dict[str, Part],
    head: nn.Module,
    twins: Iterable[nn.Module],
    target_twins: Iterable[nn.Module],
) -> None:
    """The input is the features, the noise [entries] and the action that was taken [entries].

    `memories` has a network for each of `PREFIXES`, or the critic's alone, which all then read.
    `head` gives the policy's parameters.
    """

    def constant(x: int, start: int, width: int) -> int:
        return program.add(Layer("constant", (x,), width, option=start))

    def values(modules: Iterable[nn.Module], memory: int, action: int) -> list[int]:
        x = program.join(memory, action)
        return [program.module(module, x) for module in modules]

    width = program.width(0) - 2 * entries
    features, noise, taken = (
        constant(0, *part) for part in [(0, width), (width, entries), (width + entries, entries)]
    )
    ends = {}
    for program.prefix, part in memories.items():
        ends[program.prefix] = part(features)
    fixed = constant(memory := ends[CRITIC], 0, program.width(memory))
    program.prefix = ACTOR
    policy = program.module(head, ends.get(ACTOR, fixed))
    drawn = program.add(Layer("squash", (policy, noise), entries))
    program.prefix = CRITIC
    q = values(twins, memory, taken)
    program.prefix = TARGET  # the actor's loss does not train the critic
    q += values(twins, fixed, drawn)
    q += values(target_twins, ends.get(TARGET, fixed), constant(drawn, 0, entries))
    if list(map(program.width, [policy, *q])) != [2 * entries, *[1] * 6]:
        raise NotFusable("the heads are not a policy and twin values")
    for index, x in enumerate([policy, noise, taken, *q]):
        program.output(str(index), x)


def run(
    compiled: Compiled,
    x: Tensor,
    state: State,
    initial: State,
    first: Tensor,
    steps: Steps,
    n_step: int,
    weights: Weights,
) -> tuple[Tensor, list[float], Gradient, Gradient, Callable[[], None]]:
    """The critic's loss, the actor's and the entropy [3, T, B]; their means, and the first twin's
    value's; the gradients of the actor's loss and of the critic's; and what releases their memory.
    """
    if not (
        backend.accepts(x, steps.reward)
        and not (x.requires_grad or steps.reward.requires_grad)
        and {tensor.shape for tensor in steps} == {x.shape[:2]}
        and {(tensor.dtype, tensor.is_cpu) for tensor in steps[1:]} == {(torch.bool, True)}
    ):
        raise NotFusable("the batch's tensors are not plain float32 [T, B] on the CPU")
    inputs = compiled.inputs(x, state, initial)
    owners = [*compiled.prefixes, TARGET, *compiled.layout.states, *compiled.layout.states]
    learn = (not owner.startswith(TARGET) for owner in owners)
    needs = tuple([tensor.requires_grad and may for tensor, may in zip(inputs, learn, strict=True)])
    work, release = compiled.borrow(
        (x.shape, needs), lambda: cpu.sac_loss.Pass(compiled.layout, inputs, needs, x.shape[1])
    )
    work.bind(inputs, first)
    terms, means = work(steps, n_step, weights)
    actor, critic = (
        Gradient(
            [(inputs[i], gradient) for i, gradient in work.pairs if owners[i].startswith(side)]
        )
        for side in (ACTOR, CRITIC)
    )
    return terms, means, actor, critic, release
