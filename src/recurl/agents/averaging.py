"""Lets an agent act with a running average of the weights that it trains."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_SHARE_OF_THE_PAST = 1 / 30  # the most that an average spans, or it would slow early learning


class WeightAverage:
    """Between updates a network holds the average, which is thus what acts, is saved and exported.

    This keeps the trained weights meanwhile. An edit of a weight since, such as a decay, moves the
    trained one alike. If it is larger than the gap between the two, training goes on from
    the edited weight. It is `Stateful`.
    """

    checkpoint_only = True  # a saved agent trains on from its average

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}  # each [2, ...]: the average, and the trained weight

    @contextlib.contextmanager
    def training(self, network: nn.Module, fresh: int, steps: int, span: int) -> Iterator[None]:
        """In here `network` holds the trained weights, for an update on `fresh` steps. After it,

        average += (trained - average) min(1, fresh / min(span, steps / 30))
        """
        span = min(span, round(steps * _SHARE_OF_THE_PAST))
        weights = {k: v.detach() for k, v in network.named_parameters() if v.requires_grad}
        averages = {name: weight.clone() for name, weight in weights.items() if fresh < span}
        for name in weights.keys() & self._kept.keys():
            average, trained = self._kept[name].to(weights[name].device)
            if weights[name].shape == average.shape:
                edit = weights[name] - average
                if edit.norm() <= (trained - average).norm():
                    weights[name].copy_(trained + edit)
        self.forget()
        try:
            yield
        finally:
            for name, average in averages.items():
                average.lerp_(weights[name], fresh / span)
                self._kept[name] = torch.stack([average, weights[name]])
                weights[name].copy_(average)

    def forget(self) -> None:
        """Training will go on from the weights that the network holds."""
        self._kept = {}

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._kept)

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self._kept = {name: pair.clone() for name, pair in saved.items()}
