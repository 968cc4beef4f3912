"""Shares a kernel's rows among PyTorch's own threads, without the interpreter.

A second pool would fight PyTorch's for the cores, whose workers spin between operators. Where
PyTorch's OpenMP runtime cannot be reached, kernels run on the calling thread.
"""

import ctypes
import functools
import os
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

from recurl import kernels
from recurl.kernels import jit

_WORK_PER_THREAD = 4_000_000  # multiply-adds; below this, a thread costs more than it saves


def run_rows(kernel: Any, rows: int, work: int, args: tuple[Any, ...] = ()) -> None:
    """Calls `kernel(*args, start, stop)` over `range(rows)`: `work` multiply-adds in all.

    Rows are independent, so the result does not depend on the number of threads. Only a compiled
    kernel can be shared.
    """
    shares = min(work // _WORK_PER_THREAD, rows)
    threads = kernels.thread_count() if shares > 1 and is_jitted(kernel) else 1
    if threads < 2 or not (fork := _openmp_fork()):
        return kernel(*args, 0, rows)
    launch, entry = _launcher(kernel)
    # Always the whole team: OpenMP would stop the threads that a smaller one leaves out.
    if launch(fork, threads, entry, min(shares, threads), rows, args):
        raise RuntimeError(f"{kernel.__name__} failed; with OMP_NUM_THREADS=1 it will say why.")


@functools.cache
def _openmp_fork() -> int | None:
    """`GOMP_parallel` as PyTorch links it; GNU's, LLVM's and Intel's runtimes all export it."""
    if os.getpid() != kernels.PROCESS:
        return None  # a forked child would wait for ever for its parent's threads
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_openmp_fork.cache_clear)


@functools.cache
def _launcher(kernel: Any) -> tuple[Any, int]:
    """`_launch` compiled for this kernel's arguments, and the address of the kernel's code."""
    (compiled,) = kernel.overloads.values()
    signature = types.intp(*[types.intp] * 5, types.Tuple(compiled.signature.args[:-2]))
    entry = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return jit.kernel(signature)(_launch), entry


def _launch(fork: int, threads: int, entry: int, shares: int, rows: int, args: Any) -> int:
    return _fork(fork, threads, (0, 0, entry, shares, rows, args))


_TAKEN, _FAILED = range(2)  # the two counters at the head of a job


@intrinsic
def _fork(typing_context: Any, fork: Any, threads: Any, job: Any) -> Any:
    """Has every thread work on `job`, which lies on this one's stack; returns the failures."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, count, shared = args[0], args[1], cgutils.alloca_once_value(builder, args[2])
        worker, uint = _worker(context, builder.module, job[-1], shared.type), ir.IntType(32)
        fork_type = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, uint, uint])
        builder.call(
            builder.inttoptr(address, fork_type.as_pointer()),
            [worker, shared, builder.trunc(count, uint), uint(0)],
        )
        return builder.load(cgutils.gep_inbounds(builder, shared, 0, _FAILED))

    return types.intp(fork, threads, job), codegen


def _worker(context: Any, module: Any, arg_types: Any, job_pointer: Any) -> Any:
    """The function that each thread runs. In Python it would read:

    while (share := next(job.taken)) < shares:
        job.failed += entry(*args, rows * share // shares, rows * (share + 1) // shares)
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_pointer]), "recurl_worker")
    function.linkage = "internal"
    begin, take, work, end = (function.append_basic_block() for _ in range(4))
    builder, job = ir.IRBuilder(begin), function.args[0]
    taken, failed, *fields = (cgutils.gep_inbounds(builder, job, 0, i) for i in range(6))
    entry, shares, rows, args = map(builder.load, fields)
    values = [
        # Without its owner, an array has no reference count for the threads to fight over.
        builder.insert_value(value, value.type.elements[0](None), 0)
        if isinstance(kind, types.Array)
        else value
        for value, kind in zip(cgutils.unpack_tuple(builder, args), arg_types, strict=True)
    ]
    builder.branch(take)

    builder.position_at_end(take)
    one = shares.type(1)
    share = builder.atomic_rmw("add", taken, one, "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, shares), work, end)

    builder.position_at_end(work)
    values += [builder.sdiv(builder.mul(rows, i), shares) for i in (share, builder.add(share, one))]
    kinds = [*arg_types, types.intp, types.intp]
    callee = builder.inttoptr(
        entry, context.call_conv.get_function_type(types.none, kinds).as_pointer()
    )
    status, _ = context.call_conv.call_function(builder, callee, types.none, kinds, values)
    builder.atomic_rmw("add", failed, builder.zext(status.is_error, one.type), "monotonic")
    builder.branch(take)

    ir.IRBuilder(end).ret_void()
    return function
