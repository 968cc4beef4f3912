"""GRU, LSTM and RNN in PyTorch: cut the sequences at episode starts, and run the pieces packed."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from recurl.ops.backend import Operator
from recurl.ops.state import State, reset


@Operator
def rnn_scan(
    rnn: nn.RNNBase, x: Tensor, state: State, initial: State, first: Tensor
) -> tuple[Tensor, State]:
    """`Core.unroll` in one call of `rnn`, which is cuDNN on CUDA. States are [B, layers, H]."""
    state = reset(state, initial, first[0])
    T, B, _ = x.shape
    starts = first.T.to("cpu", copy=True).contiguous()  # [B, T], so that pieces are consecutive
    if not starts[:, 1:].any():
        return _call(rnn, x, state)

    starts[:, 0] = True
    piece = starts.flatten().cumsum(0) - 1  # which piece each step is in
    begins = starts.flatten().nonzero()[:, 0]
    age = torch.arange(B * T) - begins[piece]  # how far into its piece
    order = piece.bincount().argsort(descending=True, stable=True)  # packing wants longest first
    rank = order.argsort()
    batch_sizes = age.bincount()
    slots = (batch_sizes.cumsum(0) - batch_sizes)[age] + rank[piece]  # each step's packed row
    slots = slots.view(B, T).T.flatten().to(x.device)

    column, fresh = (begins[order] // T).to(x.device), (begins[order] % T > 0).to(x.device)
    state = reset(_rows(state, column), _rows(initial, column), fresh)
    packed = PackedSequence(x.flatten(0, 1)[slots.argsort()], batch_sizes)
    outputs, state = _call(rnn, packed, state)
    last_pieces = rank[piece.view(B, T)[:, -1]].to(x.device)
    return outputs.data[slots].view(T, B, -1), _rows(state, last_pieces)


def _rows(state: State, index: Tensor) -> State:
    return {name: value[index] for name, value in state.items()}


def _call(rnn: nn.RNNBase, x: Tensor | PackedSequence, state: State) -> tuple[Tensor, State]:
    h = state["h"].transpose(0, 1).contiguous()
    if "c" not in state:
        outputs, h = rnn(x, h)
        return outputs, {"h": h.transpose(0, 1)}
    outputs, (h, c) = rnn(x, (h, state["c"].transpose(0, 1).contiguous()))
    return outputs, {"h": h.transpose(0, 1), "c": c.transpose(0, 1)}
