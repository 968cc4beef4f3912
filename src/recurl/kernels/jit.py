"""How a loop is compiled, and kept on disk."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numba
from numba.core.sigutils import normalize_signature
from numba.extending import register_jitable

logger = logging.getLogger("recurl")

MATRIX = "Array(f4, 2, 'A', True)"
"""The type of a matrix that is only read, whatever its strides."""

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a helper into the kernels that call it."""
    # Not `njit`, which compiles the helper again for each constant that it is given.
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def kernel(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles a function for one signature, or loads it from the cache.

    Numba renews a cached kernel when its own file changes, not when a helper's does: delete
    `kernels/__pycache__` after editing a file that other kernels import.
    """

    def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
        with numba.core.event.install_listener("numba:compile", _Announcer()), _no_collections():
            for emptied in (False, True):  # a damaged cache is emptied, and filled again
                with contextlib.suppress(Exception):
                    return _cached(function, signature, emptied)
            # No folder can be written, or the disk is full. A real fault is raised from here.
            return numba.njit(signature, **_OPTIONS)(function)

    return compile_


def _cached(function: Callable[..., Any], signature: Any, emptied: bool) -> Callable[..., Any]:
    compiled = numba.njit(cache=True, **_OPTIONS)(function)
    if emptied:
        compiled.recompile()
    compiled.compile(signature)
    if compiled.signatures != [normalize_signature(signature)[0]]:
        raise LookupError("Two processes wrote the cache at once, and crossed its entries.")
    compiled.disable_compile()
    return compiled


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Numba makes so many objects that Python would search all of PyTorch's again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Announcer(numba.core.event.Listener):
    def on_start(self, event: object) -> None:
        _announce()

    def on_end(self, event: object) -> None:
        pass


@functools.cache
def _announce() -> None:
    logger.info("Compiling kernels for this CPU; later runs load them from the cache.")
