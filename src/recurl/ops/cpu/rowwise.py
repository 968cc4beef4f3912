"""Small loops over rows, where PyTorch's several calls each would add up."""

from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Bytes, Doubles, Floats, Table
from recurl.ops.cpu.simd import (
    LANES,
    Vector,
    clip,
    fma,
    load_bytes,
    load_part,
    store,
    store_part,
    total,
    vector,
    zero_unless_above,
)
from recurl.ops.standardize import KNEE, LIMIT, SLOPE


@inline
def squashed(z: Vector) -> Vector:
    inner = clip(z, -KNEE, KNEE)
    return fma(SLOPE, clip(z, -LIMIT, LIMIT) - inner, inner)


@Kernel
def from_bytes(x: Bytes, count: int, z: Floats) -> None:
    for j in range(0, count - LANES + 1, LANES):
        store(z + j, load_bytes(x + j))
    for j in range(count - count % LANES, count):
        z[j] = x[j] % 256


@Kernel
def standardize(
    x: Floats, rows: int, width: int, mean: Floats, deviation: Floats, z: Floats
) -> None:
    """x may be z."""
    for row in range(rows):
        for j in range(0, width, LANES):
            at, left = row * width + j, width - j
            shifted = load_part(x + at, left) - load_part(mean + j, left)
            store_part(z + at, left, squashed(shifted / load_part(deviation + j, left)))


@Kernel
def standardize_bytes(
    x: Bytes, rows: int, width: int, mean: Floats, deviation: Floats, z: Floats
) -> None:
    for row in range(rows):
        from_bytes(x + row * width, width, z + row * width)
        standardize(z + row * width, 1, width, mean, deviation, z + row * width)


@Kernel
def masked_means(
    values: Table, count: int, mask: Bytes, size: int, shares: Floats, means: Doubles
) -> None:
    """Of each of `values` [size] where `mask` is set; no NaN leaks in. Also writes `shares`."""
    steps = 0
    for i in range(size):
        steps += mask[i]
    share = 1 / max(steps, 1)
    for i in range(size):
        shares[i] = share if mask[i] else 0.0
    for k in range(count):
        sums = vector(0)
        for i in range(0, size, LANES):
            sums += zero_unless_above(
                load_part(values[k] + i, size - i), load_part(shares + i, size - i), 0
            )
        means[k] = total(sums) / max(steps, 1)


@Kernel
def discounted_sum(sums: Floats, discounts: Floats, steps: int, columns: int) -> None:
    """sums[t] += discounts[t] * sums[t + 1], from the end; a zero discount stops even a NaN."""
    for i in range((steps - 1) * columns - 1, -1, -1):
        if discounts[i] != 0:
            sums[i] += discounts[i] * sums[i + columns]
