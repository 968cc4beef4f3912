"""Modules for a list of entities, given as rows [N, most, 1 + F] that begin with 1 if present.

Their weights are shared by all rows, so nothing depends on the list's order or on its padding.
"""

import torch
from torch import Tensor, nn

from recurl.errors import RecurlError
from recurl.networks.layers import ACTIVATIONS, MLP, initialized
from recurl.networks.preprocessing import Tensors

_WIDTH = 32  # each row pays for it, so these layers are narrower than the others


class SetEncoder(nn.Module):
    """With e = MLP(row): the mean of e, the maximum of e, and log(1 + count) (Zaheer et al. 2017).

    An empty list gives zeros.
    """

    def __init__(self, row_size: int) -> None:
        super().__init__()
        self.mlp = MLP(row_size - 1, (_WIDTH, _WIDTH))
        self.output_size = 2 * _WIDTH + 1

    def forward(self, rows: Tensor) -> Tensor:
        present = (rows[..., :1] > 0.5).to(rows.dtype)
        codes = self.mlp(rows[..., 1:]) * present  # none is negative, so padding is no maximum
        count = present.sum(1)
        return torch.cat([codes.sum(1) / count.clamp(min=1), codes.amax(1), (1 + count).log()], 1)


class Pointer(nn.Module):
    """An "action" head with a score for each row of the feature `name` (Vinyals et al. 2015):

    score[i] = MLP(activation(A row[i] + B memory))
    """

    def __init__(
        self, name: str, row_size: int, memory_size: int, actions: int, activation: str
    ) -> None:
        super().__init__()
        self.name, self.actions = name, actions
        self.of_row = initialized(nn.Linear(row_size - 1, _WIDTH, bias=False), 1.0)
        self.of_memory = initialized(nn.Linear(memory_size, _WIDTH), 1.0)
        self.activation = ACTIVATIONS[activation]()
        self.score = MLP(_WIDTH, (_WIDTH,), 1, 0.01, activation)

    def forward(self, memory: Tensor, features: Tensors | None = None) -> Tensor:
        """memory [T, B, H], features [T * B, ...] -> [T, B, actions]."""
        if features is None:
            raise RecurlError(
                "With action_selects the action head reads the list, which a dueling head and "
                "HybridDQN's cannot. Use another algorithm, or dueling=False."
            )
        rows = features[self.name][:, : self.actions, 1:]
        joined = self.of_row(rows) + self.of_memory(memory).flatten(0, 1)[:, None]
        scores = self.score(self.activation(joined)).squeeze(-1)
        scores = nn.functional.pad(scores, (0, self.actions - scores.shape[1]))
        return scores.unflatten(0, memory.shape[:2])
