"""Shares a kernel's work among PyTorch's own threads, without the interpreter.

A second pool would fight PyTorch's for the cores, whose workers spin between operators. Where
PyTorch's OpenMP runtime cannot be reached, kernels run on the calling thread.
"""

import ctypes
import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types

from recurl.ops.cpu import tuning
from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Record, call
from recurl.ops.cpu.simd import emitted


class _Team(Record):
    taken: int  # first, where `_take` counts
    shares: int
    kernel: int
    job: int


def share_out(kernel: Kernel, job: Record, shares: int) -> None:
    """Calls `kernel(job, share)` for each of `shares`, which must not depend on each other."""
    threads = tuning.thread_count() if shares > 1 else 1
    if threads > 1 and (fork := _openmp_fork()):
        team = _Team(0, shares, kernel.address, ctypes.addressof(job))
        # Always the whole team: OpenMP would stop the threads that a smaller one leaves out.
        fork(_work.address, ctypes.addressof(team), threads, 0)
    else:
        for share in range(shares):
            kernel.function(ctypes.addressof(job), share)


@functools.cache
def _openmp_fork() -> Any:
    """`GOMP_parallel` as PyTorch links it; GNU's, LLVM's and Intel's runtimes all export it."""
    try:
        fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    fork.argtypes, fork.restype = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2], None
    return fork


@emitted(types.int64, _Team.numba_type)
def _take(builder: Any, team: Any) -> Any:
    word = ir.IntType(64)
    return builder.atomic_rmw("add", builder.bitcast(team, word.as_pointer()), word(1), "monotonic")


@Kernel
def _work(team: _Team) -> None:
    share = _take(team)
    while share < team.shares:
        call(team.kernel, (team.job, share))
        share = _take(team)
