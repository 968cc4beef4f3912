"""Lets an agent act with a running average of the weights that it trains."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

_SHARE_OF_THE_PAST = 1 / 30  # the most that an average spans, or it would slow early learning


class WeightAverage:
    """Between updates a network holds the average, which is thus what acts, is saved and exported.

    This keeps how far the trained weights are ahead of it, so weights that you load or edit between
    updates stay as you set them. It is `Stateful`.
    """

    checkpoint_only = True  # a saved agent trains on from its average

    def __init__(self) -> None:
        self._leads: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def training(self, network: nn.Module, fresh: int, steps: int, span: int) -> Iterator[None]:
        """In here `network` holds the trained weights, for an update on `fresh` steps. After it,

        average += (trained - average) min(1, fresh / min(span, steps / 30))
        """
        span = min(span, round(steps * _SHARE_OF_THE_PAST))
        weights = {k: v.detach() for k, v in network.named_parameters() if v.requires_grad}
        averages = {name: weight.clone() for name, weight in weights.items() if fresh < span}
        for name, lead in self._leads.items():
            if name in weights and weights[name].shape == lead.shape:
                weights[name] += lead.to(weights[name].device)
        self._leads = {}
        try:
            yield
        finally:
            for name, average in averages.items():
                self._leads[name] = weights[name] - average.lerp_(weights[name], fresh / span)
                weights[name].copy_(average)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._leads)

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self._leads = {name: lead.clone() for name, lead in saved.items()}
