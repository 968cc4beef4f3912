"""SAC's losses, compiled together with its three networks. `SAC.losses` is their definition."""

from collections.abc import Callable
from typing import Any

from recurl.ops import cpu
from recurl.ops.program import Layer, Opaque, Program

LOG_STD = (-5.0, 1.0)
"""The bounds of a squashed Gaussian's log deviation."""

Part = Callable[[Program, int], int]


def describe(
    program: Program, entries: int, actor: Part, critic: tuple[Part, Any], target: tuple[Part, Any]
) -> None:
    """The input is the features, the noise [entries] and the action that was taken [entries].

    The critic and its target are each a memory, and twins that read it beside an action.
    """

    def constant(x: int, start: int, width: int) -> int:
        return program.add(Layer("constant", (x,), width, option=start))

    def twins(modules: Any, memory: int, action: int) -> list[int]:
        x = program.add(Layer("join", (memory, action), program.width(memory) + entries))
        return [program.module(module, x) for module in modules]

    width = program.width(0) - 2 * entries
    features, noise, taken = (
        constant(0, *part) for part in [(0, width), (width, entries), (width + entries, entries)]
    )
    memories = []
    for program.prefix, part in ("actor/", actor), ("critic/", critic[0]), ("target/", target[0]):
        memories.append(part(program, features))
    policy, memory, targets_memory = memories
    drawn = program.add(Layer("squash", (policy, noise), entries))
    values = twins(critic[1], memory, taken)
    program.learns = False
    values += twins(critic[1], constant(memory, 0, program.width(memory)), drawn)
    values += twins(target[1], targets_memory, constant(drawn, 0, entries))
    if list(map(program.width, [policy, *values])) != [2 * entries, *[1] * 6]:
        raise Opaque
    for index, x in enumerate([policy, noise, *values]):
        program.output(str(index), x)


def on(*arguments: Any) -> Any:
    return cpu.samples.SoftLoss(*arguments)
