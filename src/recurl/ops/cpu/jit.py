"""How kernels are compiled, kept on disk, and called.

The kernels of a module are one object file, which is loaded when the first of them is needed.
The environment's settings for Numba, which compiles envs, hold for kernels too.
"""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import itertools
import json
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from recurl.ops import cpu
from recurl.ops.cpu.pointers import as_word, c_type, emitted, kind_of

logger = logging.getLogger("recurl")

_CPU = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "")
if "NUMBA_CPU_FEATURES" not in os.environ and _CPU != "generic":
    _FEATURES = llvm.get_host_cpu_features().flatten()
VECTOR_BITS = next(
    (n for f, n in [("+avx512f", 512), ("+avx", 256)] if f in _FEATURES.split(",")), 128
)
HAS_BFLOAT16 = VECTOR_BITS == 512 and "+avx512bf16" in _FEATURES.split(",")

_waiting = defaultdict[str, list["Kernel"]](list)  # by module: the kernels that are not loaded
_loading = threading.RLock()


def inline(function: Any) -> Callable[..., Any]:
    """An annotated helper, which is compiled into the kernels that call it. Python may too."""
    function.source = function
    return function


class Kernel:
    """Decorates an annotated function in the language of `compiler.py`.

    Other kernels call it by name. Python calls it without the interpreter's lock, and for a pointer
    passes a contiguous tensor, a record or an address.
    """

    def __init__(self, source: Callable[..., Any]) -> None:
        *self._kinds, self._result = map(kind_of, inspect.get_annotations(source).values())
        self.source, self.__name__ = source, f"{source.__module__}.{source.__qualname__}"
        _waiting[source.__module__].append(self)

    @functools.cached_property
    def address(self) -> int:
        with _loading:
            _load(self.source.__module__)
            return _engine().get_function_address(self.__name__)

    @functools.cached_property
    def function(self) -> Any:
        """It takes numbers and addresses."""
        return ctypes.CFUNCTYPE(c_type(self._result), *map(c_type, self._kinds))(self.address)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*itertools.starmap(as_word, zip(arguments, self._kinds, strict=True)))


def address_of(thing: Any, hint: Any = int) -> Any:
    """For kernels: a function that gives the address of a kernel, or of the process's one array.

    They find it by name, since the address in a cached kernel would be that of another process.
    """
    name = getattr(thing, "__name__", "recurl.shared")
    if not isinstance(thing, Kernel):
        llvm.add_symbol(name, ctypes.addressof(thing))

    def emit(builder: Any) -> Any:
        module, kind = builder.module, kind_of(hint).llvm
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
        return builder.ptrtoint(symbol, kind) if hint is int else builder.bitcast(symbol, kind)

    return emitted(hint)(emit)


def _load(module: str) -> None:
    """The kernels that wait in `module`, after those that they call."""
    if not (kernels := _waiting.get(module)):
        return
    described = f"{_source_key()} {module} {[kernel.__name__ for kernel in kernels]}"
    name = f"{module.rpartition('.')[2]}-{hashlib.sha256(described.encode()).hexdigest()[:16]}"
    # The key knows nothing of any other source.
    is_kept = module.startswith(cpu.__name__)
    found = (_read(folder / f"{name}.kernels") for folder in _folders() if is_kept)
    if not (content := next(filter(None, found), None)):
        content = _compile(kernels)
        if is_kept and (folder := cache_folder()):
            # A process that reads it meanwhile finds it damaged, as after a full disk.
            with contextlib.suppress(OSError):
                (folder / f"{name}.kernels").write_bytes(hashlib.sha256(content).digest() + content)
    called, _, code = content.partition(b"\n")
    for other in json.loads(called):
        _load(other)
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    del _waiting[module]


def _compile(kernels: list[Kernel]) -> bytes:
    """A line with the modules whose kernels these call, and their object file."""
    _announce()
    machine, module = _machine(), llvm.parse_assembly(cpu.compiler.translate(kernels))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels have their own vectors. These two would double the time, and gain nothing.
    options.loop_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    lacking = {one.name for one in module.functions if one.is_declaration}
    called = {name.rpartition(".")[0] for name in lacking if name.startswith(cpu.__name__)}
    return f"{json.dumps(sorted(called))}\n".encode() + machine.emit_object(module)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"  # as a JIT needs it
    return target.create_target_machine(_CPU, _FEATURES, 2, relocation, jit=True)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


@functools.cache
def _source_key() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {sys.platform} {_CPU} {_FEATURES}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_folder() -> Path | None:
    """Where new kernels are kept. If no folder can be written, each process compiles its own."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "recurl")]
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(own, "recurl")]


def _read(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return data[32:]
    return None


@functools.cache
def _announce() -> None:
    logger.info("Compiling kernels for this CPU; later runs load them from the cache.")
