"""Kernels are Python too, so the interpreter says what each must give."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recurl.ops.cpu import compiler
from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Bytes, Floats, Record

BOUNDS = -3, 0.5
small = st.integers(-40, 40)


class Pair(Record):
    count: int
    weight: float


@inline
def ordered(a: int, b: int) -> tuple[int, int]:
    if a > b:
        return b, a
    return a, b


@Kernel
def divisions(a: int, b: int, c: int) -> float:
    return a // (b or 7) + 100 * (a % (c or -5)) + -a // 16 * 1e4 + -a % 16 * 1e6 + a / (c + 0.5)


@Kernel
def loops(a: int, b: int, c: int) -> float:
    total, i = 0, -99  # the first is widened in a loop, after it has been read
    for i in range(a, b, c or 1):
        if i % 3 == 0:
            continue
        if total > 200:
            break
        total += i / 2
    while a < b:
        a, b = a + 2, b - 1
        for _ in range(c):
            total -= 1
    return total * 1000 + i


@Kernel
def choices(a: int, b: int, c: int) -> float:
    low, high = ordered(a, b)
    first = second = (a and b) or (not c) + (low <= c < high)
    second += 0.25 if a != c else 2 if b >= 0 else BOUNDS[1]
    return first + 3 * second + 7 * max(BOUNDS[0], min(a, c / 4)) + 11 * int(b / 3) + (a | b & c)


@Kernel
def functions(a: int, b: int, c: int) -> float:
    x = a / 9
    roots = math.sqrt(abs(x)) + math.tanh(b / 9) * math.exp(x) + math.log(50.0 + c) + 0.9**b
    return roots + math.isfinite(math.inf if a < 0 else math.nan if b < 0 else x)


@Kernel
def memory(pair: Pair, flags: Bytes, floats: Floats) -> None:
    (pair + 1).count = pair.count + flags[0]
    flags[1], (floats + 1)[0] = pair.count, floats[0] * pair.weight
    pair.weight = np.float32(pair.weight)


@settings(max_examples=300, derandomize=True)
@given(small, small, small)
def test_kernels_compute_what_python_does(a, b, c):
    for kernel in divisions, loops, choices, functions:
        assert kernel(a, b, c) == pytest.approx(kernel.source(a, b, c), rel=1e-13)


def test_each_item_is_read_and_written_at_its_own_size():
    pairs, flags = Pair.array([(257, 0.1), (0, 0)]), np.int8([-2, 0, 9])
    memory(pairs, flags, floats := np.float32([3, 0, 9]))
    assert (pairs[1].count, pairs[0].weight) == (255, float(np.float32(0.1)))
    assert (flags.tolist(), floats.tolist()) == ([-2, 1, 9], np.float32([3, 0.3, 9]).tolist())


def a_list(x: int) -> None:
    x = [x]


def a_float_as_an_index(x: Floats) -> None:
    x[x[0]] = 1


def another_pointer(x: Floats, y: Bytes) -> None:
    x = y  # noqa: F841


def an_unknown_field(x: Pair) -> None:
    x.size = 1


def an_unknown_function(x: float) -> None:
    print(x)


@pytest.mark.parametrize(
    "source", [a_list, a_float_as_an_index, another_pointer, an_unknown_field, an_unknown_function]
)
def test_what_cannot_be_translated_is_refused_with_its_line(source):
    line, source.source = source.__code__.co_firstlineno + 1, source
    with pytest.raises(SyntaxError, match=rf"test_compiler.py:{line}"):
        compiler.translate([source])
