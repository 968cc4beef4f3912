"""When an operator's plain PyTorch form runs instead of its compiled one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from recurl import kernels


def can_compile(*tensors: Tensor) -> bool:
    """Not if something watches or transforms PyTorch's operators, and would miss a kernel."""
    return kernels.accepts(*tensors) and not (
        torch.overrides.has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
    )


def differentiable_gradients(
    plain: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `plain(*inputs)` with a graph of their own, for `create_graph=True`."""
    # Views, or an input that is given twice would get its whole gradient twice.
    inputs = [x.view_as(x) for x in inputs]
    pairs = zip(plain(*inputs), d_outputs, strict=True)
    used = [(y, d_y) for y, d_y in pairs if y.requires_grad and d_y is not None]
    outputs, seeds = [y for y, _ in used], [d_y for _, d_y in used]
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
