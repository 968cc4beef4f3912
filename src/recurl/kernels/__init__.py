"""Compiled loops for the CPU: float32 arrays in, float32 arrays out.

Use a submodule only once `available()` is true; `kernels.dense` and the like compile on first use.
The public functions there check shapes and allocate the outputs; the private loops behind them
trust what they are given.
"""

import contextvars
import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from recurl.kernels import categorical, dense, matmul, optim, rowwise  # noqa: F401

PROCESS = os.getpid()
"""The process that imported this; a child forked from it has lost the OpenMP threads."""

own_threads: contextvars.ContextVar[int] = contextvars.ContextVar("own_threads", default=0)
"""How many threads the kernels use, where that differs from PyTorch's number; else 0."""


def __getattr__(name: str) -> Any:
    if name in ("categorical", "dense", "matmul", "optim", "rowwise"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@functools.cache
def available() -> bool:
    """Whether Numba can compile on this machine."""
    try:
        import numba
    except (ImportError, OSError):
        return False
    return not numba.config.DISABLE_JIT


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernels can take these tensors: float32, on the CPU, and not being traced."""
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return False
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and available()


def thread_count() -> int:
    return own_threads.get() or torch.get_num_threads()
