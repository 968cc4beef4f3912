"""One input for the networks of a compiled program, of which each reads its own columns."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from recurl.networks.encoders import Encoder
from recurl.networks.preprocessing import Tensors
from recurl.ops.fusion import NotFusable
from recurl.ops.program import Layer, Program


class Joined:
    """All the features that some encoders read, side by side."""

    def __init__(self, *encoders: nn.Module) -> None:
        """`NotFusable` unless they only join features, with no weight on the way."""
        plain = [one for one in encoders if type(one) is Encoder]
        if len(plain) < len(encoders):
            raise NotFusable("your own encoder runs in PyTorch")
        self.widths = {name: width for one in plain for name, width in one.widths.items()}
        self.joined_size = sum(self.widths.values())

    def joined(self, features: Tensors) -> Tensor:
        """The program's input [N, joined_size]."""
        parts = [features[name].flatten(1) for name in self.widths]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def select(self, program: Program, x: int, encoder: Any) -> int:
        """Adds the layers that turn the input x into what `encoder` joins."""
        if list(encoder.widths) == list(self.widths):
            return x
        starts = dict(
            zip(self.widths, [0, *itertools.accumulate(self.widths.values())], strict=False)
        )
        spans: list[list[int]] = []  # each a start and a width
        for name, width in encoder.widths.items():
            if spans and sum(spans[-1]) == starts[name]:
                spans[-1][1] += width
            else:
                spans.append([starts[name], width])
        parts = [program.add(Layer("constant", (x,), width, option=at)) for at, width in spans]
        return functools.reduce(program.join, parts)
