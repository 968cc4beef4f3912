"""Shares a kernel's work among PyTorch's own threads, without the interpreter.

A second pool would fight PyTorch's for the cores, whose workers spin between operators. Where
PyTorch's OpenMP runtime cannot be reached, kernels run on the calling thread.
"""

import ctypes
import functools
from typing import Any

import torch
from numba import types

from recurl.ops.cpu import tuning
from recurl.ops.cpu.jit import Kernel
from recurl.ops.cpu.pointers import Record, call
from recurl.ops.cpu.simd import emitted


class _Team(Record):
    taken: int
    threads: int  # that have taken a share
    shares: int
    kernel: int
    job: int


def share_out(kernel: Kernel, job: Record, shares: int) -> None:
    """Calls `kernel(job, share, thread)` for each of `shares`, which must not depend on each other.

    The threads are numbered from 0, and there are at most `shares`.
    """
    threads = tuning.thread_count() if shares > 1 else 1
    if threads > 1 and (fork := _openmp_fork()):
        team = _Team(0, 0, shares, kernel.address, ctypes.addressof(job))
        # Always the whole team: OpenMP would stop the threads that a smaller one leaves out.
        fork(_work.address, ctypes.addressof(team), threads, 0)
    else:
        for share in range(shares):
            kernel.function(ctypes.addressof(job), share, 0)


@functools.cache
def _openmp_fork() -> Any:
    """`GOMP_parallel` as PyTorch links it; GNU's, LLVM's and Intel's runtimes all export it."""
    try:
        fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    fork.argtypes, fork.restype = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2], None
    return fork


@emitted(types.int64, _Team.numba_type, types.int64)
def _count(builder: Any, team: Any, field: Any) -> Any:
    """Adds one to the team's field of that index, atomically; returns what it was."""
    counter = builder.gep(builder.bitcast(team, field.type.as_pointer()), [field])
    return builder.atomic_rmw("add", counter, field.type(1), "monotonic")


@Kernel
def _work(team: _Team) -> None:
    share = _count(team, 0)
    thread = _count(team, 1) if share < team.shares else 0
    while share < team.shares:
        call(team.kernel, (team.job, share, thread))
        share = _count(team, 0)
