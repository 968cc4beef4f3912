"""Whether kernels may stand in for PyTorch's operators. Nothing outside `ops` asks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_PLAIN, _FLOAT, _STRIDED = (Tensor, nn.Parameter), torch.float32, torch.strided


@functools.cache
def available() -> bool:
    """Whether Numba can compile on this machine."""
    try:
        import numba
    except (ImportError, OSError):
        return False
    return not numba.config.DISABLE_JIT


def description() -> dict[str, Any]:
    """What decides how the kernels round: Numba's version, and the bits of the CPU's vectors."""
    if not available():
        return {"numba": None, "vector_bits": None}
    from recurl.ops.cpu import jit

    return {"numba": jit.numba.__version__, "vector_bits": jit.VECTOR_BITS}


def is_traced() -> bool:
    """Whether tensors stand for something else: in export, `torch.compile` or `torch.func`."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_watched() -> bool:
    """Whether something watches or changes PyTorch's operators or modules, as the audit does."""
    modules = nn.modules.module
    return bool(
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch.is_autocast_enabled("cpu")
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def in_float32(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context without the caller's autocast and cuDNN's TF32, so that acting equals learning."""
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    return _in_float32(device.type)


@contextlib.contextmanager
def _in_float32(kind: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for where in {"cpu", kind}:
            if torch.is_autocast_enabled(where):
                stack.enter_context(torch.autocast(where, enabled=False))
        with contextlib.suppress(RuntimeError):  # the user has set cuDNN's `fp32_precision`
            if kind != "cpu" and torch.backends.cudnn.allow_tf32:
                torch.backends.cudnn.allow_tf32 = False
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        yield


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernels can take these tensors: plain, float32 and on the CPU."""
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN
            or tensor.dtype is not _FLOAT
            or tensor.layout is not _STRIDED
        ):
            return False
        if not tensor.is_cpu:
            return False
    return not is_traced() and available()


def can_use_kernel(*tensors: Tensor) -> bool:
    """`accepts`, unless `is_watched`. Only a core ignores that, being far slower in PyTorch."""
    return not is_watched() and accepts(*tensors)


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous. One that is known to be zeros, or negated, may not hold its values."""
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg().contiguous()


def gradients_for_kernel(gradients: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """None if a kernel cannot pass them on: for `create_graph=True`, or batched by `vmap`."""
    if torch.is_grad_enabled() or not all(g is None or torch._C._has_storage(g) for g in gradients):
        return None
    return [None if gradient is None else in_memory(gradient) for gradient in gradients]


def plain_backward(
    plain: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `inputs`, by autograd on `plain(*inputs)`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or an input that is given twice would get its whole gradient twice.
        inputs = [x.view_as(x) for x in inputs]
        wanted = [x for x in inputs if x.requires_grad]
        pairs = zip(plain(*inputs), d_outputs, strict=True)
        outputs, given = zip(*((y, d) for y, d in pairs if d is not None), strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, given, None, create_graph, True, True))
    return [next(found) if x.requires_grad else None for x in inputs]
