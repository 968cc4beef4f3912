"""One layer of an LSTM, GRU or RNN over a sequence, with resets inside the loop.

One product covers the inputs of many steps, the loop over time does one small product a step, and
backward ends with one product for each weight. Threads take columns of the batch, which so stay in
one core's cache. A state is [B, parts * H]: h, then the LSTM's c.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recurl.kernels import cells
from recurl.kernels.cells import GRU, LSTM, RNN_RELU, RNN_TANH
from recurl.kernels.dense import weight_gradients
from recurl.kernels.jit import MATRIX, inline, kernel
from recurl.kernels.matmul import PACKED, Packed, empty, multiply_rows
from recurl.kernels.simd import LANES, load, store, zeros
from recurl.kernels.threads import run_rows

_INPUT_BLOCK = 64  # rows whose inputs are multiplied at once, and are then still in the cache

# By the `mode` of PyTorch's module: the cell, its gates, and the parts of its state.
_CELLS = {
    "LSTM": (LSTM, 4, 2),
    "GRU": (GRU, 3, 1),
    "RNN_TANH": (RNN_TANH, 1, 1),
    "RNN_RELU": (RNN_RELU, 1, 1),
}


class Tape(NamedTuple):
    """What backward needs from forward; `cells` describes the arrays."""

    first: ndarray
    gates: ndarray
    before: ndarray


class Layer:
    """A layer with its weights laid out for the loop. Arguments as in `torch.nn.LSTM`."""

    def __init__(
        self,
        mode: str,
        w_ih: ndarray,
        w_hh: ndarray,
        b_ih: ndarray | None = None,
        b_hh: ndarray | None = None,
    ) -> None:
        self.cell, gates, parts = _CELLS[mode]
        self.units = w_hh.shape[1]
        self.state_size = parts * self.units
        if not len(w_ih) == len(w_hh) == gates * self.units:
            raise ValueError(f"Weights {w_ih.shape} and {w_hh.shape} do not make a {mode} layer.")
        self.w_ih, self.w_hh = w_ih, w_hh
        self.from_x = from_x = Packed(w_ih.T, b_ih)
        self.from_h = from_h = Packed(w_hh.T, b_hh)
        self._packed = self.cell, from_x.panels, from_x.bias, from_h.panels, from_h.bias
        self._tape_width = (gates + (self.cell == GRU)) * self.units
        self._work = w_ih.size + w_hh.size  # for each row

    def forward(
        self, x: ndarray, first: ndarray, state: ndarray, initial: ndarray
    ) -> tuple[ndarray, ndarray, Tape]:
        """x [T, B, D], first [T, B] -> outputs [T, B, H], the last state, the tape.

        Before step t reads it, the state is replaced by `initial` where `first[t]`.
        """
        T, B, D = x.shape
        _expect((T, B), first)
        _expect((len(self.w_ih), D), self.w_ih)
        _expect((B, self.state_size), state, initial)
        tape = Tape(first.copy(), empty(T * B, self._tape_width), empty(T * B, self.state_size))
        outputs, state, from_h = empty(T, B, self.units), state.copy(), self._apart(B)
        args = *self._packed, x.reshape(T * B, D), *tape, from_h, state, initial.copy(), outputs
        run_rows(_forward, B, T * B * self._work, args)
        return outputs, state, tape

    def stepper(self, initial: ndarray) -> Callable[[ndarray, ndarray, ndarray], ndarray]:
        """(x [B, D], first [B], state) -> output [B, H]. It moves `state` on, in place."""
        B, initial = len(initial), initial.copy()
        _expect((B, self.state_size), initial)
        shapes = (B, self.w_ih.shape[1]), (B,), initial.shape
        scratch = empty(B, self._tape_width), np.empty_like(initial), self._apart(B)

        def step(x: ndarray, first: ndarray, state: ndarray) -> ndarray:
            if (x.shape, first.shape, state.shape) != shapes or state.strides[1] != 4:
                raise ValueError(f"A step takes arrays of shapes {shapes}.")
            output = np.empty((1, B, self.units), np.float32)
            args = *self._packed, x, first[None], *scratch, state, initial, output
            run_rows(_forward, B, B * self._work, args)
            return output[0]

        return step

    def backward(
        self, x: ndarray, tape: Tape, d_outputs: ndarray, d_state: ndarray, needed: tuple[bool, ...]
    ) -> tuple[ndarray | None, ...]:
        """The gradients of x, state, initial, w_ih, w_hh, b_ih and b_hh, each if `needed`."""
        T, B, D = x.shape
        _expect((T, B), tape.first)
        _expect((T * B, self._tape_width), tape.gates)
        _expect((T * B, self.state_size), tape.before)
        _expect((T, B, self.units), d_outputs)
        _expect((B, self.state_size), d_state)
        d_outputs = np.ascontiguousarray(d_outputs)
        d_state, d_initial = d_state.copy(), np.zeros(d_state.shape, np.float32)
        # Rows a cache line longer than a power of two: their columns are read too.
        d_gates = empty(T * B, self._tape_width + 16)
        to_x, to_h = Packed(self.w_ih[:, : D * needed[0]]), Packed(self.w_hh)
        d_x = empty(T * B, to_x.width)
        packed = self.cell, to_x.panels, to_x.bias, to_h.panels, to_h.bias
        args = *packed, *tape, d_outputs, d_gates, self._apart(B), d_state, d_initial, d_x
        run_rows(_backward, B, T * B * self._work, args)
        d_w_ih = d_w_hh = d_b_ih = d_b_hh = None
        if any(needed[3:]):
            d_w_ih, d_b_ih = weight_gradients(d_gates[:, : len(self.w_ih)], x.reshape(T * B, D))
            d_w_hh, d_b_hh = self._recurrent_gradients(d_gates, tape.before[:, : self.units])
        d_x = d_x.reshape(T, B, to_x.width)
        gradients = d_x, d_state, d_initial, d_w_ih, d_w_hh, d_b_ih, d_b_hh
        return tuple(d if need else None for d, need in zip(gradients, needed, strict=False))

    def _apart(self, B: int) -> ndarray:
        """Room for one step's product of the state, if the cell keeps that apart."""
        return empty(B if self.cell == GRU else 0, len(self.w_hh))

    def _recurrent_gradients(self, d_gates: ndarray, h: ndarray) -> Iterable[ndarray]:
        """Those of w_hh and b_hh."""
        if self.cell != GRU:
            return weight_gradients(d_gates[:, : len(self.w_hh)], h)
        H = self.units
        blocks = d_gates[:, : 2 * H], d_gates[:, 3 * H : 4 * H]
        return map(np.concatenate, zip(*(weight_gradients(d, h) for d in blocks), strict=True))


def _expect(shape: tuple[int, ...], *arrays: ndarray) -> None:
    for array in arrays:
        if array.shape != shape:
            raise ValueError(f"Expected an array of shape {shape}, not {array.shape}.")


@inline
def _copy_row(source: ndarray, source_row: int, target: ndarray, target_row: int) -> None:
    width = source.shape[1]
    for j in range(0, width, LANES):
        store(target, (target_row, j), width - j, load(source, (source_row, j), width - j))


@inline
def _rows_of(T: int, B: int, start: int, stop: int) -> ndarray:
    """The rows t * B + b of the columns `start:stop`, in order."""
    rows = np.empty((T, stop - start), np.uintp)
    for t in range(T):
        for b in range(start, stop):
            rows[t, b - start] = t * B + b
    return rows.reshape(-1)


_CELL = f"intp, {PACKED}, {PACKED}"
_TAPE = "Array(b1, 2, 'A', True), f4[:, ::1], f4[:, ::1]"


@kernel(
    f"void({_CELL}, {MATRIX}, {_TAPE}, f4[:, ::1], f4[:, :], f4[:, ::1], f4[:, :, ::1], intp, intp)"
)
def _forward(
    cell: int,
    x_panels: ndarray,
    x_bias: ndarray,
    h_panels: ndarray,
    h_bias: ndarray,
    x: ndarray,
    first: ndarray,
    gates: ndarray,
    before: ndarray,
    from_h: ndarray,
    state: ndarray,
    initial: ndarray,
    outputs: ndarray,
    start: int,
    stop: int,
) -> None:
    T, B, H = outputs.shape
    rows, n = _rows_of(T, B, start, stop), stop - start
    ahead = max(1, _INPUT_BLOCK // max(n, 1))
    for t in range(T):
        if t % ahead == 0:
            multiply_rows(x, x_panels, x_bias, gates, rows[t * n : (t + ahead) * n], False)
        for b in range(start, stop):
            if first[t, b]:
                _copy_row(initial, b, state, b)
            _copy_row(state, b, before, t * B + b)
        product = from_h if cell == GRU else gates[t * B :]
        multiply_rows(before[t * B :], h_panels, h_bias, product, rows[:n], cell != GRU)
        for b in range(start, stop):
            row = t * B + b
            for j in range(0, H, LANES):
                if cell == LSTM:
                    h = cells.lstm_forward(gates, state, row, b, j, H)
                elif cell == GRU:
                    h = cells.gru_forward(gates, from_h, state, row, b, j, H)
                else:
                    h = cells.rnn_forward(cell, gates, row, j, H)
                store(state, (b, j), H - j, h)
                store(outputs, (t, b, j), H - j, h)


@kernel(f"void({_CELL}, {_TAPE}, Array(f4, 3, 'C', True), {'f4[:, ::1], ' * 5}intp, intp)")
def _backward(
    cell: int,
    x_panels: ndarray,
    no_x_bias: ndarray,
    h_panels: ndarray,
    no_h_bias: ndarray,
    first: ndarray,
    gates: ndarray,
    before: ndarray,
    d_outputs: ndarray,
    d_gates: ndarray,
    d_from_h: ndarray,
    d_state: ndarray,
    d_initial: ndarray,
    d_x: ndarray,
    start: int,
    stop: int,
) -> None:
    T, B, H = d_outputs.shape
    rows, n, width = _rows_of(T, B, start, stop), stop - start, d_state.shape[1]
    ahead = max(1, _INPUT_BLOCK // max(n, 1))
    for t in range(T - 1, -1, -1):
        for b in range(start, stop):
            row = t * B + b
            for j in range(0, H, LANES):
                d_h = load(d_outputs, (t, b, j), H - j) + load(d_state, (b, j), H - j)
                if cell == LSTM:
                    cells.lstm_backward(gates, before, d_gates, d_state, d_h, row, b, j, H)
                elif cell == GRU:
                    cells.gru_backward(gates, before, d_gates, d_from_h, d_state, d_h, row, b, j, H)
                else:
                    cells.rnn_backward(cell, gates, d_gates, d_state, d_h, row, b, j, H)
        d_product = d_from_h if cell == GRU else d_gates[t * B :]
        multiply_rows(d_product, h_panels, no_h_bias, d_state, rows[:n], True)
        if t % ahead == 0:
            multiply_rows(d_gates, x_panels, no_x_bias, d_x, rows[t * n : (t + ahead) * n], False)
        for b in range(start, stop):
            if first[t, b]:  # this step read the initial state, so the gradient goes there
                for j in range(0, width, LANES):
                    total = load(d_initial, (b, j), width - j) + load(d_state, (b, j), width - j)
                    store(d_initial, (b, j), width - j, total)
                    store(d_state, (b, j), width - j, zeros())
