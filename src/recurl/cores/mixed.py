"""Three unlike memories in one stack, for when it is not known which a task needs."""

import itertools

from recurl.cores.delta import Associations
from recurl.cores.linear import LRU, MinGRU
from recurl.cores.stack import Stack


class Mixed(Stack):
    """Each of `num_layers` is a block of `LRU`, one of `MinGRU` and one of `Delta`, in that order.

    The first keeps the order of recent steps, the second holds single events, and the third looks
    values up by their keys. `heads` are the third's.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        heads: int | None = None,
        learn_initial_state: bool = False,
    ) -> None:
        makers = itertools.cycle(
            [
                lambda: LRU.memory_class(hidden_size, learn_initial_state),
                lambda: MinGRU.memory_class(hidden_size, learn_initial_state),
                lambda: Associations(hidden_size, heads, learn_initial_state),
            ]
        )
        super().__init__(input_size, hidden_size, 3 * num_layers, lambda: next(makers)())
