"""Kernels for the CPU, compiled through LLVM when they are first needed.

A kernel is a C function on pointers, and trusts what it is given: its caller checks the shapes.
Only `recurl.ops.backend` decides whether kernels run.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
