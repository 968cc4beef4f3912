"""Blocks for people who keep their own loop: cut a [T, B] rollout into sequences, and put it back.

With any recurrent module:

    pieces = split(first, length=16)
    h = pieces.start_states(stored_h, initial=0.0)            # [N, H]
    outputs, _ = gru(pieces.pack(features), h[None])
    loss = masked_mean(loss_of(pieces.unpack(outputs)), valid)  # [T, B] again, like the targets
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from recurl.errors import RecurlError
from recurl.losses import masked_mean, masked_normalize

__all__ = ["Split", "masked_mean", "masked_normalize", "split"]


@dataclass(frozen=True)
class Split:
    """N sequences of at most L steps, ordered by env and then by time. None spans two episodes."""

    shape: tuple[int, int]
    """The rollout's T and B."""
    time: Tensor
    """[N]: the rollout step at which each sequence begins."""
    env: Tensor
    """[N]: the env that it belongs to."""
    lengths: Tensor
    """[N], on the CPU, as packing requires."""
    first: Tensor
    """[N]: it begins an episode, so it starts from the initial state."""
    mask: Tensor
    """[L, N]: true at real steps, false at padding."""

    def __len__(self) -> int:
        return len(self.lengths)

    def pad(self, x: Tensor, value: float = 0.0) -> Tensor:
        """x [T, B, ...] -> [L, N, ...], with `value` after each sequence's end."""
        _check("x", x, self.shape, "[T, B, ...]")
        padded = x.new_full((*self.mask.shape, *x.shape[2:]), value)
        return padded.index_put((self.mask.to(x.device),), x[self._sources()])

    def unpad(self, padded: Tensor) -> Tensor:
        """[L, N, ...] -> [T, B, ...], in the rollout's order. Steps that were left out are 0."""
        _check("padded", padded, tuple(self.mask.shape), "[L, N, ...]")
        restored = padded.new_zeros((*self.shape, *padded.shape[2:]))
        return restored.index_put(self._sources(), padded[self.mask.to(padded.device)])

    def pack(self, x: Tensor) -> PackedSequence:
        """x [T, B, ...] for `nn.GRU` and its kin. States, in and out, keep this split's order."""
        return pack_padded_sequence(self.pad(x), self.lengths, enforce_sorted=False)

    def unpack(self, packed: PackedSequence) -> Tensor:
        """The packed steps as [T, B, ...], in the rollout's order. Use this, not `packed.data`."""
        padded, lengths = pad_packed_sequence(packed)
        if not torch.equal(lengths, self.lengths):
            raise RecurlError("These sequences were not packed by this split: the lengths differ.")
        return self.unpad(padded)

    def start_states(self, states: Tensor, initial: Tensor | float = 0.0) -> Tensor:
        """states [T, B, ...], each as it was before its step -> each sequence's, [N, ...].

        Where a sequence begins an episode it gets `initial` instead, gradient included.
        """
        _check("states", states, self.shape, "[T, B, ...]")
        stored = states[self.time, self.env]
        first = self.first.to(states.device).view(-1, *[1] * (stored.ndim - 1))
        return torch.where(first, initial, stored)

    def _sources(self) -> tuple[Tensor, Tensor]:
        """The time and env of each real step, in the order of `mask`."""
        offset, sequence = self.mask.nonzero(as_tuple=True)
        return self.time[sequence] + offset, self.env[sequence]


def split(first: Tensor, length: int | None = None, valid: Tensor | None = None) -> Split:
    """Cuts each env's steps where `first` [T, B] starts an episode, and every `length` steps after.

    Steps where `valid` [T, B] is false, such as autoreset rows, are left out, and end a sequence.
    """
    first = torch.as_tensor(first).bool()
    if first.ndim != 2:
        raise RecurlError(f"first must be [T, B], time first; got {list(first.shape)}.")
    if length is not None and (not isinstance(length, int) or length < 1):
        raise RecurlError(f"length must be a whole number, at least 1, or None; got {length!r}.")
    steps, envs = first.shape
    valid = torch.ones_like(first) if valid is None else torch.as_tensor(valid).bool().to(first)
    if valid.shape != first.shape:
        raise RecurlError(f"valid must be [T, B] = {[steps, envs]}; got {list(valid.shape)}.")
    if not valid.any():
        raise RecurlError("There is no valid step to make a sequence of.")

    time = torch.arange(steps, device=first.device)[:, None]
    opens = first | (time == 0) | ~valid.roll(1, 0)
    age = time - torch.where(opens, time, 0).cummax(0).values
    begins = valid & (age % (length or steps) == 0)

    env, start = begins.T.nonzero(as_tuple=True)
    sequence = begins.T.flatten().cumsum(0) - 1
    lengths = torch.bincount(sequence[valid.T.flatten()])
    mask = torch.arange(int(lengths.max()), device=first.device)[:, None] < lengths
    return Split((steps, envs), start, env, lengths.cpu(), first[start, env], mask)


def _check(name: str, x: Tensor, leading: tuple[int, ...], layout: str) -> None:
    if tuple(x.shape[:2]) != leading:
        raise RecurlError(
            f"{name} must be {layout}, beginning {list(leading)}; got {list(x.shape)}."
        )
