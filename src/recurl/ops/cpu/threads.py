"""Shares a kernel's work among PyTorch's own threads, without the interpreter.

Python hands out a job's shares. A thread that finds none left stays, and takes pieces of what the
others post: large products, which have no order in time. So a batch of one sequence uses all cores.

A second pool would fight PyTorch's for the cores, whose workers spin between operators. Where
PyTorch's OpenMP runtime cannot be reached, kernels run on the calling thread.
"""

import ctypes
import functools
import platform
from typing import Any

import torch
from llvmlite import ir

from recurl.ops.cpu import tuning
from recurl.ops.cpu.jit import Kernel, address_of, inline
from recurl.ops.cpu.pointers import Integers, Record, call, emitted, external

WORK_PER_PIECE = 200_000  # multiply-adds; fewer take less time than moving them to another core

# The board has the number of idle threads, and then the posts, each on cache lines of its own.
_POSTS, _LINE = 16, 16
_OWNERS, _LEFT, _DONE, _KERNEL, _JOB = range(5)  # the words of a post
_TAKEN, _THREADS, _FINISHED = range(3)  # a team's counters
_SPINS_PER_YIELD = 256
board = (ctypes.c_int64 * (_LINE * (1 + _POSTS)))()
_board = address_of(board, Integers)


class _Team(Record):
    counters: Integers
    shares: int
    kernel: int
    job: int
    give_way: int  # the address of `sched_yield`


def share_out(kernel: Kernel, job: Record, shares: int, work: int = 0) -> None:
    """Calls `kernel(job, share, thread)` for each of `shares`, which must not depend on each other.

    The threads that take a share are numbered from 0. Others help even with a single share, if its
    `work` is so many multiply-adds that this pays.
    """
    threads = tuning.thread_count() if shares > 1 or work > 10 * WORK_PER_PIECE else 1
    if threads > 1 and (runtime := _openmp()):
        counters, (fork, give_way) = (ctypes.c_int64 * 3)(), runtime
        at = ctypes.addressof
        team = _Team(at(counters), shares, kernel.address, at(job), give_way)
        # Always the whole team: OpenMP would stop the threads that a smaller one leaves out.
        fork(_work.address, at(team), threads, 0)
    else:
        for share in range(shares):
            kernel.function(ctypes.addressof(job), share, 0)


@functools.cache
def _openmp() -> tuple[Any, int] | None:
    """`GOMP_parallel` as PyTorch links it; GNU's, LLVM's and Intel's runtimes all export it."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        fork, give_way = library.GOMP_parallel, ctypes.cast(library.sched_yield, ctypes.c_void_p)
    except (OSError, AttributeError):
        return None
    fork.argtypes, fork.restype = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2], None
    return fork, give_way.value or 0


@emitted(int, Integers, int)
def _add(builder: Any, word: Any, amount: Any) -> Any:
    """Atomically; returns what the word was."""
    return builder.atomic_rmw(
        "add", builder.bitcast(word, amount.type.as_pointer()), amount, "acq_rel"
    )


@emitted(None, Integers, int)
def _write(builder: Any, word: Any, value: Any) -> None:
    builder.atomic_rmw("xchg", builder.bitcast(word, value.type.as_pointer()), value, "acq_rel")


@emitted(int, Integers)
def _read(builder: Any, word: Any) -> Any:
    return builder.load_atomic(builder.bitcast(word, ir.IntType(64).as_pointer()), "acquire", 8)


@emitted(None)
def _pause(builder: Any) -> None:
    """Leaves the core to its other hardware thread for a moment."""
    if platform.machine() in ("x86_64", "AMD64"):
        external(builder, "llvm.x86.sse2.pause", ir.VoidType())


@Kernel
def _take_pieces(post: Integers) -> None:
    while _read(post + _LEFT) > 0:
        piece = _add(post + _LEFT, -1) - 1
        if piece >= 0:  # then the post lasts until this piece is done
            call(post[_KERNEL], (post[_JOB], piece))
            _add(post + _DONE, 1)


@inline
def pieces_for(work: int) -> int:
    """Into how many pieces to cut so many multiply-adds now. The result must not depend on it."""
    return 1 if work < 2 * WORK_PER_PIECE else min(work // WORK_PER_PIECE, 1 + _read(_board()))


@Kernel
def in_pieces(kernel: int, job: int, pieces: int) -> None:
    """`kernel(job, piece)` for each of `pieces`, with the help of threads that are idle."""
    for index in range(_POSTS if pieces > 1 else 0):
        post = _board() + _LINE * (1 + index)
        if _add(post + _OWNERS, 1) == 0:
            post[_KERNEL], post[_JOB], post[_DONE] = kernel, job, 0
            _write(post + _LEFT, pieces)
            _take_pieces(post)
            while _read(post + _DONE) < pieces:
                _pause()
            _add(post + _OWNERS, -1)
            return
        _add(post + _OWNERS, -1)
    for piece in range(pieces):
        call(kernel, (job, piece))


@Kernel
def _work(team: _Team) -> None:
    share = _add(team.counters + _TAKEN, 1)
    thread = _add(team.counters + _THREADS, 1) if share < team.shares else 0
    while share < team.shares:
        call(team.kernel, (team.job, share, thread))
        _add(team.counters + _FINISHED, 1)
        share = _add(team.counters + _TAKEN, 1)
    _add(_board(), 1)
    spins = 0
    while _read(team.counters + _FINISHED) < team.shares:
        post, spins = _board() + _LINE * (1 + spins % _POSTS), spins + 1
        if _read(post + _LEFT) > 0:
            _take_pieces(post)
        if spins % _POSTS == 0:
            _pause()
        if spins % (_POSTS * _SPINS_PER_YIELD) == 0:  # the thread that is awaited may need the core
            call(team.give_way, ())
    _add(_board(), -1)
