"""The gate arithmetic of each recurrent cell, forward and backward, for one vector of units.

Every function works on units `j : j + LANES` of a layer of `H`, in row `row` = t * B + b:

    gates    [T * B, blocks * H]  the sum of the input's and the state's products, in PyTorch's
                                  gate order. Forward leaves the activations there.
    from_h   [B, 3 H]             the GRU keeps the state's product apart, for one step. A fourth
                                  block of its `gates` holds the part that is needed later, h_n.
    before   [T * B, parts * H]   the state that the step read: h, then the LSTM's c
    state    [B, parts * H]       the running state; backward, its gradient
"""

from numpy import inf, ndarray

from recurl.kernels.jit import inline
from recurl.kernels.simd import (
    Vector,
    clip,
    flush,
    fma,
    load,
    sigmoid,
    store,
    tanh,
    zero_unless_above,
    zeros,
)

LSTM, GRU, RNN_TANH, RNN_RELU = range(4)


@inline
def _get(array: ndarray, row: int, block: int, j: int, H: int) -> Vector:
    return load(array, (row, block * H + j), H - j)


@inline
def _put(array: ndarray, row: int, block: int, j: int, H: int, value: Vector) -> None:
    store(array, (row, block * H + j), H - j, value)


@inline
def lstm_forward(gates: ndarray, state: ndarray, row: int, b: int, j: int, H: int) -> Vector:
    """c' = f c + i g;  h' = o tanh(c')."""
    i = sigmoid(_get(gates, row, 0, j, H))
    _put(gates, row, 0, j, H, i)
    f = sigmoid(_get(gates, row, 1, j, H))
    _put(gates, row, 1, j, H, f)
    g = tanh(_get(gates, row, 2, j, H))
    _put(gates, row, 2, j, H, g)
    c = fma(f, _get(state, b, 1, j, H), i * g)
    _put(state, b, 1, j, H, c)
    o = sigmoid(_get(gates, row, 3, j, H))
    _put(gates, row, 3, j, H, o)
    return o * tanh(c)


@inline
def lstm_backward(
    gates: ndarray,
    before: ndarray,
    d_gates: ndarray,
    d_state: ndarray,
    d_h: Vector,
    row: int,
    b: int,
    j: int,
    H: int,
) -> None:
    i, f = _get(gates, row, 0, j, H), _get(gates, row, 1, j, H)
    g, o = _get(gates, row, 2, j, H), _get(gates, row, 3, j, H)
    c = _get(before, row, 1, j, H)
    squashed = tanh(fma(f, c, i * g))
    _put(d_gates, row, 3, j, H, flush(d_h * squashed * o * (1.0 - o)))
    d_c = fma(d_h * o, 1.0 - squashed * squashed, _get(d_state, b, 1, j, H))
    _put(d_gates, row, 0, j, H, flush(d_c * g * i * (1.0 - i)))
    _put(d_gates, row, 1, j, H, flush(d_c * c * f * (1.0 - f)))
    _put(d_gates, row, 2, j, H, flush(d_c * i * (1.0 - g * g)))
    _put(d_state, b, 0, j, H, zeros())
    _put(d_state, b, 1, j, H, flush(d_c * f))


@inline
def gru_forward(
    gates: ndarray, from_h: ndarray, state: ndarray, row: int, b: int, j: int, H: int
) -> Vector:
    """n = tanh(x_n + r h_n);  h' = (1 - z) n + z h."""
    r = sigmoid(_get(gates, row, 0, j, H) + _get(from_h, b, 0, j, H))
    _put(gates, row, 0, j, H, r)
    h_n = _get(from_h, b, 2, j, H)
    _put(gates, row, 3, j, H, h_n)
    n = tanh(fma(r, h_n, _get(gates, row, 2, j, H)))
    _put(gates, row, 2, j, H, n)
    z = sigmoid(_get(gates, row, 1, j, H) + _get(from_h, b, 1, j, H))
    _put(gates, row, 1, j, H, z)
    return fma(z, _get(state, b, 0, j, H) - n, n)


@inline
def gru_backward(
    gates: ndarray,
    before: ndarray,
    d_gates: ndarray,
    d_from_h: ndarray,
    d_state: ndarray,
    d_h: Vector,
    row: int,
    b: int,
    j: int,
    H: int,
) -> None:
    r, z, n = _get(gates, row, 0, j, H), _get(gates, row, 1, j, H), _get(gates, row, 2, j, H)
    d_n = flush(d_h * (1.0 - z) * (1.0 - n * n))
    _put(d_gates, row, 2, j, H, d_n)
    d_h_n = flush(d_n * r)
    _put(d_gates, row, 3, j, H, d_h_n)
    _put(d_from_h, b, 2, j, H, d_h_n)
    d_r = flush(d_n * _get(gates, row, 3, j, H) * r * (1.0 - r))
    _put(d_gates, row, 0, j, H, d_r)
    _put(d_from_h, b, 0, j, H, d_r)
    d_z = flush(d_h * (_get(before, row, 0, j, H) - n) * z * (1.0 - z))
    _put(d_gates, row, 1, j, H, d_z)
    _put(d_from_h, b, 1, j, H, d_z)
    _put(d_state, b, 0, j, H, flush(d_h * z))


@inline
def rnn_forward(cell: int, gates: ndarray, row: int, j: int, H: int) -> Vector:
    """h' = tanh(a), or max(a, 0)."""
    a = _get(gates, row, 0, j, H)
    h = tanh(a) if cell == RNN_TANH else clip(a, 0.0, inf)
    _put(gates, row, 0, j, H, h)
    return h


@inline
def rnn_backward(
    cell: int,
    gates: ndarray,
    d_gates: ndarray,
    d_state: ndarray,
    d_h: Vector,
    row: int,
    b: int,
    j: int,
    H: int,
) -> None:
    h = _get(gates, row, 0, j, H)
    d_a = d_h * (1.0 - h * h) if cell == RNN_TANH else zero_unless_above(d_h, h, 0.0)
    _put(d_gates, row, 0, j, H, flush(d_a))
    _put(d_state, b, 0, j, H, zeros())
