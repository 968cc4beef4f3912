"""Small loops over rows, where PyTorch's several calls each would add up."""

from recurl.ops.cpu.jit import Kernel, inline
from recurl.ops.cpu.pointers import Bytes, Floats
from recurl.ops.cpu.simd import LANES, Vector, clip, fma, load_part, store_part
from recurl.ops.standardize import KNEE, LIMIT, SLOPE


@inline
def squashed(z: Vector) -> Vector:
    inner = clip(z, -KNEE, KNEE)
    return fma(SLOPE, clip(z, -LIMIT, LIMIT) - inner, inner)


@Kernel
def standardize(
    x: Floats, rows: int, width: int, mean: Floats, deviation: Floats, z: Floats
) -> None:
    for row in range(rows):
        for j in range(0, width, LANES):
            at, left = row * width + j, width - j
            shifted = load_part(x + at, left) - load_part(mean + j, left)
            store_part(z + at, left, squashed(shifted / load_part(deviation + j, left)))


@Kernel
def masked_sum(values: Floats, mask: Bytes, size: int) -> float:
    """Of `values` where `mask` is set; no NaN leaks in."""
    even = odd = 0.0  # two, as each addition waits for the one before
    for i in range(0, size - 1, 2):
        even += values[i] if mask[i] else 0.0
        odd += values[i + 1] if mask[i + 1] else 0.0
    return even + odd + (values[size - 1] if size % 2 and mask[size - 1] else 0.0)


@Kernel
def discounted_sum(sums: Floats, discounts: Floats, steps: int, columns: int) -> None:
    """sums[t] += discounts[t] * sums[t + 1], from the end; a zero discount stops even a NaN."""
    for i in range((steps - 1) * columns - 1, -1, -1):
        if discounts[i] != 0:
            sums[i] += discounts[i] * sums[i + columns]
