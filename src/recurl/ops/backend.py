"""Whether kernels may stand in for PyTorch's operators, and which ones on each device."""

import contextlib
import contextvars
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from recurl.ops import cpu

_PLAIN, _FLOAT, _STRIDED = (Tensor, nn.Parameter), torch.float32, torch.strided

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

KERNELS: dict[str, dict[str, str]] = {}
"""For a type of device, the kernel `module:function` of each `Operator` that has one there.

The module raises ImportError where it cannot run. The CPU's kernels run a whole `Program` instead.
"""

rounds_gradients = contextvars.ContextVar("rounds_gradients", default=False)


class Operator(Generic[Arguments, Result]):
    """Decorates a sequence operator's definition in PyTorch; a call goes to its device's kernel."""

    def __init__(self, definition: Callable[Arguments, Result]) -> None:
        self.definition, self.name = definition, definition.__name__
        functools.update_wrapper(self, definition)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        return (self.kernel_for(*tensors) or self.definition)(*args, **kwargs)

    def kernel_for(self, *tensors: Tensor) -> Callable[Arguments, Result] | None:
        """None unless the tensors are plain, on one device, and if floats, float32."""
        device = tensors[0].device
        path = KERNELS.get(device.type, {}).get(self.name)
        if path is None or is_traced() or torch.is_autocast_enabled(device.type):
            return None
        is_plain = all(
            type(x) in _PLAIN
            and x.device == device
            and (x.dtype is _FLOAT or not x.is_floating_point())
            for x in tensors
        )
        return _imported(path) if is_plain else None


@functools.cache
def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except ImportError:
        return None


@functools.cache
def available() -> bool:
    """Whether kernels can be compiled on this machine, and may."""
    try:
        import llvmlite.binding  # noqa: F401
    except (ImportError, OSError):
        return False
    return os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")


def description() -> dict[str, Any]:
    """What decides how the kernels round: the compiler's version, and the CPU's vectors."""
    if not available():
        return {"llvmlite": None, "vector_bits": None}
    return {"llvmlite": cpu.jit.llvmlite.__version__, "vector_bits": cpu.jit.VECTOR_BITS}


def has_bfloat16() -> bool:
    """Whether the CPU's kernels can multiply in that format."""
    return available() and cpu.jit.HAS_BFLOAT16


@contextlib.contextmanager
def bfloat16_gradients(is_wanted: bool) -> Iterator[None]:
    """In here, if the CPU can, backward kernels round the factors of their larger products."""
    token = rounds_gradients.set(is_wanted and has_bfloat16())
    try:
        yield
    finally:
        rounds_gradients.reset(token)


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
    """A context without the caller's autocast and TF32, so that acting equals learning."""
    if device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    return _in_float32(device.type)


@contextlib.contextmanager
def _in_float32(kind: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for where in {"cpu", kind}:
            if torch.is_autocast_enabled(where):
                stack.enter_context(torch.autocast(where, enabled=False))
        if kind != "cpu":
            _turn_off_tf32(stack)
        yield


def _turn_off_tf32(stack: contextlib.ExitStack) -> None:
    """PyTorch has two interfaces for it, and refuses to read the older while they disagree."""
    backends: Any = torch.backends
    cudnn, newer = backends.cudnn, list[Any]()
    if hasattr(cudnn, "fp32_precision"):  # from PyTorch 2.9
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    for part in newer:
        stack.callback(_set_precision, part, part.fp32_precision)
    with contextlib.suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            stack.callback(torch.set_float32_matmul_precision, precision)
    with contextlib.suppress(RuntimeError):
        if cudnn.allow_tf32:
            cudnn.allow_tf32 = False
            stack.callback(setattr, cudnn, "allow_tf32", True)
    for part in newer:
        if part.fp32_precision != "none":
            _set_precision(part, "ieee")


def _set_precision(part: Any, precision: str) -> None:
    if part.fp32_precision != precision:
        part.fp32_precision = precision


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
