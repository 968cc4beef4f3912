"""Follows rows in a PackedSequence's order until they meet a constant, such as a target."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from recurl.auditing import sites
from recurl.auditing.probes.graph import Node
from recurl.auditing.probes.operations import Labels
from recurl.auditing.sites import Site
from recurl.auditing.trace import Call, Meeting, Trace

_REORDERING = {"index_select", "scatter", "index_copy", "flip", "roll", "sort", "__setitem__"}
_REORDERING |= {"_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_NOT_PAIRING = {"linear", "matmul", "to", "type_as", "view_as", "reshape_as", "expand_as"}
MEETINGS = 2000


class Packed(NamedTuple):
    batch_sizes: tuple[int, ...]


class Joined(NamedTuple):
    lengths: tuple[int, ...]
    site: Site


class Packing:
    """A label stays on a tensor for as long as its rows keep their number and their order."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._labels: Labels[Packed | Joined] = Labels()
        self._calls: dict[tuple[int, ...], tuple[Call, np.ndarray]] = {}

    def from_module(self, call: Call, output: PackedSequence) -> None:
        sizes, order = tuple(output.batch_sizes.tolist()), output.sorted_indices
        self._calls[sizes] = call, np.arange(call.width) if order is None else order.cpu().numpy()
        self._labels[output.data] = Packed(sizes)

    def observe(self, name: str, args: tuple[Any, ...], inputs: list[Tensor], out: Tensor) -> None:
        if not self._trace.recording:
            return
        index = None
        if name == "__getitem__":
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        if name == "_pack_padded_sequence":
            lengths = torch.as_tensor(args[1])
            if len(out) == lengths.sum():
                sizes = (lengths[:, None] > torch.arange(int(lengths.max()))).sum(0)
                self._labels[out] = Packed(tuple(sizes.tolist()))
        elif name == "_pad_packed_sequence" and out.grad_fn is not None:
            self._mark_padding(out, *args[1:3])
        elif name in ("cat", "concat") and len(out) == sum(len(part) for part in inputs):
            self._labels[out] = Joined(tuple(len(part) for part in inputs), sites.here())
        elif isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 2:
            # A [T, B] mask gives the packed order only if the sequences are sorted by length.
            left_aligned = bool((index[:, 1:] <= index[:, :-1]).all())
            self._labels[out] = Joined(tuple(index.sum(int(left_aligned)).tolist()), sites.here())
        elif self._labels and name not in _REORDERING and not _shuffles(index, inputs):
            # The row numbers in q[rows, actions] are no target.
            self._follow(name, [t for t in inputs if t.ndim and t is not index], out)

    def _mark_padding(self, unpacked: Tensor, batch_sizes: Tensor, batch_first: bool) -> None:
        """Unpacking makes padded steps that no module has seen, and a loss may read them."""
        if (known := self._calls.get(tuple(batch_sizes.tolist()))) is not None:
            padded = torch.ones(unpacked.shape[:2], dtype=torch.bool)
            by_time = padded.T if batch_first else padded
            by_time[: len(batch_sizes)] = torch.arange(by_time.shape[1]) >= batch_sizes[:, None]
            node: Node = unpacked.grad_fn
            node.metadata["padding"] = known[0], padded

    def _follow(self, name: str, inputs: list[Tensor], out: Tensor) -> None:
        labelled = [(t, label) for t in inputs if (label := self._labels.get(t)) is not None]
        if not labelled:
            return
        rows, label = max(labelled, key=lambda x: (isinstance(x[1], Packed), x[0].requires_grad))
        if out.ndim and len(out) == len(rows):
            self._labels[out] = label
        learned = rows.requires_grad and name not in _NOT_PAIRING
        if learned and isinstance(label, Packed) and label.batch_sizes in self._calls:
            for other in inputs:
                if len(other) == len(rows) and not other.requires_grad:
                    self._meet(label, other)

    def _meet(self, packed: Packed, constant: Tensor) -> None:
        values = constant.reshape(len(constant), -1)[:, 0].cpu().double().numpy(force=True).copy()
        if len(self._trace.meetings) < MEETINGS and np.ptp(values) > 0:
            label = self._labels.get(constant)
            call, order = self._calls[packed.batch_sizes]
            meeting = Meeting(
                site=sites.here(),
                call=call,
                batch_sizes=np.array(packed.batch_sizes),
                order=order,
                values=values,
                packed=label == packed and isinstance(label, Packed),
                joined_from=label.lengths if isinstance(label, Joined) else (),
                backward=self._trace.backwards,
                joined_at=label.site if isinstance(label, Joined) else None,
            )
            self._trace.meetings.append(meeting)


def _shuffles(index: Any, inputs: list[Tensor]) -> bool:
    """Whether indexing may move rows, as `data[order]` does and `q[rows, actions]` does not."""
    if not isinstance(index, Tensor | np.ndarray | list | range):
        return False
    return not np.array_equal(torch.as_tensor(index).cpu(), np.arange(len(inputs[0])))
