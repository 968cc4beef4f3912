"""`nn.Linear` whose products over a sequence run on the compiled kernels, which are faster."""

from torch import Tensor, nn

from recurl.operators.dense import Dense, dense_stack


class Affine(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.weight, self.bias)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x @ weight.T + bias. A single step, [B, D] or [1, B, D], is always plain PyTorch."""
    if x.ndim == 3 and len(x) > 1:
        return dense_stack(x, [Dense(weight, bias)])
    return nn.functional.linear(x, weight, bias)
