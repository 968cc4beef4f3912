"""When an operator's plain PyTorch form runs instead of its kernel."""

from collections.abc import Callable, Sequence

import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd import forward_ad

from recurl import kernels


def can_use_kernel(*tensors: Tensor) -> bool:
    """`kernels.accepts`, unless something watches or transforms PyTorch's operators.

    A core takes its kernels even then, since its plain form is many times slower.
    """
    return (
        not torch.overrides.has_torch_function(tensors)
        and kernels.accepts(*tensors)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch.is_autocast_enabled("cpu")
        and forward_ad._current_level < 0
    )


def arrays_for_backward(gradients: Sequence[Tensor]) -> list[ndarray] | None:
    """None if a kernel cannot pass them on: for `create_graph=True`, or batched by `vmap`."""
    if torch.is_grad_enabled():
        return None
    try:
        return [gradient.numpy(force=True) for gradient in gradients]
    except RuntimeError:
        return None


def plain_backward(
    plain: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor],
    d_outputs: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradients of `inputs`, by autograd on `plain(*inputs)`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or an input that is given twice would get its whole gradient twice.
        inputs = [x.view_as(x) for x in inputs]
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(plain(*inputs), wanted, d_outputs, None, create_graph))
    return [next(found) if x.requires_grad else None for x in inputs]
