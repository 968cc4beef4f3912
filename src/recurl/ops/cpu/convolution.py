"""Convolutions, as products whose left factor is read through two tables of places.

Entry k of the patch of pixel p lies at `pixels[p] + patch[k]` of the input's row. So an image may
have any layout, and no patch is copied. The output is [pixels, channels]. An "arrange" layer moves
a row's numbers: it pads an image, or brings the last one into PyTorch's order.
"""

from typing import Annotated, Any

import numpy as np

from recurl.ops import program
from recurl.ops.cpu.dense import activate, activate_backward
from recurl.ops.cpu.jit import Kernel, address_of, inline
from recurl.ops.cpu.matmul import multiply, multiply_part, new_product, panel_size
from recurl.ops.cpu.pointers import Floats, Integers, Record, on_stack
from recurl.ops.cpu.records import WRITE, Layer, LayerKind, Shard, gradients, values
from recurl.ops.cpu.simd import LANES, add_to, clear, copy, fma, load, store, total, vector
from recurl.ops.cpu.threads import in_pieces, pieces_for

_IMAGES_AT_ONCE = 12  # in the product for the input's gradient


class _Cut(Record):
    layer: Annotated[Any, Layer]
    shard: Annotated[Any, Shard]
    pieces: int


_new_cut = on_stack(_Cut)


@inline
def _sizes(layer: Layer) -> tuple[int, int, int]:
    """Of the output's channels and pixels, and of a patch."""
    return layer.weights.rows, layer.output.width // layer.weights.rows, layer.weights.width


@inline
def _tables(layer: Layer) -> tuple[Integers, Integers]:
    """The patch and the pixels. Before them stands the length of a patch's line, or 0."""
    return layer.table + 1, layer.table + (1 + layer.weights.width)


@inline
def _part(cut: _Cut, piece: int, count: int) -> tuple[int, int]:
    return count * piece // cut.pieces, count * (piece + 1) // cut.pieces


@Kernel
def _forward(cut: _Cut, piece: int) -> None:
    layer, shard, product = cut.layer, cut.shard, new_product()
    (channels, count, depth), (start, stop) = _sizes(layer), _part(cut, piece, shard.rows)
    product.depth_places, product.row_places = _tables(layer)
    product.b, product.b_depth = shard.job.packed + layer.weights.forward, LANES
    product.bias, product.biased = shard.job.packed + (layer.weights + 1).forward, True
    product.b_vector, product.c_row = panel_size(depth), channels
    for row in range(start, stop):
        product.a = values(shard, layer.inputs) + row * layer.inputs.pitch
        product.c = values(shard, layer.output) + row * layer.output.pitch
        multiply_part(product, 0, count, depth, 0, channels // LANES)


@Kernel
def _weight_gradient(cut: _Cut, piece: int) -> None:
    """Some entries of the patch, for all images. The sums are [patch, channels]."""
    layer, shard, product = cut.layer, cut.shard, new_product()
    channels, count, depth = _sizes(layer)
    top, bottom = _part(cut, piece, depth)
    product.row_places, product.depth_places = _tables(layer)
    product.b_depth, product.b_vector, product.add = channels, LANES, True
    product.c, product.c_row = shard.sums + layer.weights.gradient, channels
    d_bias = shard.sums + (layer.weights + 1).gradient
    for row in range(shard.rows):
        product.a = values(shard, layer.inputs) + row * layer.inputs.pitch
        product.b = gradients(shard, layer.output) + row * layer.output.pitch
        multiply_part(product, top, bottom, count, 0, channels // LANES)
        for j in range(0, channels if piece == 0 else 0, LANES):
            sums = vector(0)
            for pixel in range(count):
                sums += load(product.b + (pixel * channels + j))
            store(d_bias + j, load(d_bias + j) + sums)


@inline
def _entry_by_entry(layer: Layer, weights: Floats, d_y: Floats, d_x: Floats) -> None:
    """For an image of any layout. Training never needs the gradient of an observation."""
    (channels, count, depth), (patch, pixels) = _sizes(layer), _tables(layer)
    for at in range(count * depth):
        pixel, k, sums = at // depth, at % depth, vector(0)
        for j in range(0, channels, LANES):
            weight = load(weights + (j // LANES * panel_size(depth) + k * LANES))
            sums = fma(load(d_y + (pixel * channels + j)), weight, sums)
        d_x[pixels[pixel] + patch[k]] += total(sums)


@Kernel
def _input_gradient(cut: _Cut, piece: int) -> None:
    """For each line of each patch, a product over a few images adds to where that line lies."""
    layer, shard, product = cut.layer, cut.shard, new_product()
    (channels, count, depth), (patch, pixels) = _sizes(layer), _tables(layer)
    (start, stop), x, y, line = (
        _part(cut, piece, shard.rows),
        layer.inputs,
        layer.output,
        layer.table[0],
    )
    product.a_row, product.a_depth, product.c_row, product.add = y.pitch, 1, x.pitch, True
    product.b_depth, product.b_vector = LANES, panel_size(channels)
    for row in range(start, stop, _IMAGES_AT_ONCE if line else 1):
        d_x, d_y = gradients(shard, x) + row * x.pitch, gradients(shard, y) + row * y.pitch
        images = min(_IMAGES_AT_ONCE if line else 1, stop - row)
        if layer.passes[0] == WRITE:
            clear(d_x, images * x.pitch)
        if not line:
            _entry_by_entry(layer, shard.job.packed + layer.weights.forward, d_y, d_x)
            continue
        lines = depth // line
        for at in range(count * lines):
            pixel, dy = at // lines, at % lines
            product.a = d_y + pixel * channels
            product.b = shard.job.packed + (
                layer.weights.backward + dy * line // LANES * product.b_vector
            )
            product.c = d_x + (pixels[pixel] + patch[dy * layer.weights.taps // lines])
            multiply(product, images, channels, line)


_FORWARD, _WEIGHTS, _INPUTS = map(address_of, (_forward, _weight_gradient, _input_gradient))


@inline
def _share(kernel: int, layer: Layer, shard: Shard, most: int) -> None:
    cut, work = _new_cut(), shard.rows * layer.output.width * layer.weights.width
    cut.layer, cut.shard, cut.pieces = layer, shard, max(1, min(most, pieces_for(work)))
    in_pieces(kernel, cut, cut.pieces)


@Kernel
def convolution_forward(layer: Layer, shard: Shard) -> None:
    _share(_FORWARD(), layer, shard, shard.rows)
    activate(layer, shard)


@Kernel
def convolution_backward(layer: Layer, shard: Shard) -> None:
    activate_backward(layer, shard)
    if layer.learns:
        _share(_WEIGHTS(), layer, shard, layer.weights.width // 12)
    if layer.passes[0]:
        _share(_INPUTS(), layer, shard, shard.rows // 4)


def _convolution_table(layer: program.Layer) -> list[int]:
    """A patch has lines if its input is [H, W, C], and each fills whole vectors."""
    patch, pixels = layer.places
    lines = np.reshape(patch, layer.weights[0][1:]).transpose(1, 2, 0)
    lines = lines.reshape(len(lines), -1)
    has_lines = lines.shape[1] % LANES == 0 and (np.diff(lines) == 1).all()
    return [lines.shape[1] * bool(has_lines), *patch, *pixels]


@Kernel
def arrange_forward(layer: Layer, shard: Shard) -> None:
    """The table counts the runs, and has the source, the target and the length of each."""
    for row in range(shard.rows):
        x = values(shard, layer.inputs) + row * layer.inputs.pitch
        y = values(shard, layer.output) + row * layer.output.pitch
        clear(y, layer.output.width)
        for index in range(layer.table[0]):
            run = layer.table + (1 + 3 * index)
            if run[2] == 1:
                y[run[1]] = x[run[0]]
            else:
                copy(x + run[0], y + run[1], run[2])


@Kernel
def arrange_backward(layer: Layer, shard: Shard) -> None:
    for row in range(shard.rows):
        d_x = gradients(shard, layer.inputs) + row * layer.inputs.pitch
        d_y = gradients(shard, layer.output) + row * layer.output.pitch
        if layer.passes[0] == WRITE:
            clear(d_x, layer.inputs.width)
        for index in range(layer.table[0]):
            run = layer.table + (1 + 3 * index)
            if run[2] == 1:
                d_x[run[0]] += d_y[run[1]]
            else:
                add_to(d_y + run[1], d_x + run[0], run[2])


def _runs(layer: program.Layer) -> list[int]:
    runs: list[list[int]] = []
    for target, source in enumerate(layer.places[0]):
        if runs and (source, target) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            runs[-1][2] += 1
        elif source >= 0:
            runs.append([source, target, 1])
    return [len(runs), *(number for run in runs for number in run)]


KINDS = {
    "convolution": LayerKind(
        convolution_forward, convolution_backward, multiplies=True, table=_convolution_table
    ),
    "arrange": LayerKind(arrange_forward, arrange_backward, table=_runs),
}
