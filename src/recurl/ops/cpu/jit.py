"""How a kernel is compiled, kept on disk, and called."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from recurl.ops.cpu.pointers import as_word, c_type, numba_type, primitive

logger = logging.getLogger("recurl")

_FEATURES: str = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
VECTOR_BITS = next(
    (n for f, n in [("+avx512f", 512), ("+avx", 256)] if f in _FEATURES.split(",")), 128
)

_OPTIONS = {"error_model": "numpy", "_nrt": False}


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a helper into the kernels that call it."""
    return register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


class Kernel:
    """Decorates an annotated function, and compiles it now or loads it from the cache.

    Other kernels call it by name, without compiling it again. Python calls it without the
    interpreter's lock, and for a pointer passes a contiguous tensor, a record or an address.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = inspect.get_annotations(function)
        result = numba_type(hints.pop("return"))
        self._kinds = kinds = tuple(map(numba_type, hints.values()))
        self.__name__ = f"{function.__module__}.{function.__name__}"
        self.compiled = _compile(function, (kinds, result))
        self.address: int = self.compiled.address
        self.function = ctypes.CFUNCTYPE(c_type(result), *map(c_type, kinds))(self.address)
        llvmlite.binding.add_symbol(self.__name__, self.address)

        @primitive(self, lambda *_: result(*kinds), *[numba.types.Type] * len(kinds))
        def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = ir.FunctionType(context.get_value_type(result), [arg.type for arg in args])
            callee = cgutils.get_or_insert_function(builder.module, kind, self.__name__)
            return builder.call(callee, args)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*itertools.starmap(as_word, zip(arguments, self._kinds, strict=True)))


def address_of(thing: Any, hint: Any = int) -> Callable[[], Any]:
    """For kernels: a function that gives the address of a kernel, or of the process's one array.

    They find it by name, since the address in a cached kernel would be that of another process.
    """
    name, result = getattr(thing, "__name__", "recurl.shared"), numba_type(hint)
    if not isinstance(thing, Kernel):
        llvmlite.binding.add_symbol(name, ctypes.addressof(thing))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        module, kind = builder.module, context.get_value_type(result)
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
        return builder.ptrtoint(symbol, kind) if hint is int else builder.bitcast(symbol, kind)

    return intrinsic(lambda typing_context: (result(), codegen))


@functools.cache
def _cache_key() -> str:
    """Numba itself looks only at a kernel's own file, though helpers in others go into it."""
    digest = hashlib.sha256(f"{numba.__version__} {_FEATURES}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(function: Callable[..., Any], signature: Any) -> Any:
    function.__qualname__ += f"_{_cache_key()}"  # which names its files in the cache

    def attempt(cache: bool, emptied: bool = False) -> Any:
        compiled: Any = CFunc(function, signature, {}, dict(_OPTIONS))
        if cache:
            compiled.enable_caching()
        if emptied:
            compiled._cache.flush()
        compiled.compile()
        if not compiled.cache_hits:
            _announce()
        return compiled

    with _no_collections():
        for emptied in (False, True):  # a damaged cache is emptied, and filled again
            with contextlib.suppress(Exception):
                return attempt(True, emptied)
        # No folder can be written, or the disk is full. A real fault is raised from here.
        return attempt(False)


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


@functools.cache
def _announce() -> None:
    logger.info("Compiling kernels for this CPU; later runs load them from the cache.")
