"""Each thread's work in a PPO update, for more threads than the machine has.

python benchmarks/threads.py [--threads 8]

The work is divided as for that many threads, and one thread runs and times every share and piece.
A share goes to the thread that is free first. Where shares are fewer than threads, the rest are
dealt out evenly as their helpers. So this leaves out what it costs to move data between cores.
"""

import argparse
import ctypes
import os
import tempfile
import time

import torch
from rival import make_agent
from workloads import WIDE, WORKLOADS

from recurl.ops import cpu
from recurl.ops.cpu import threads, tuning
from recurl.ops.cpu.jit import inline
from recurl.ops.cpu.pointers import call

UPDATES = 4
CASES = {
    "defaults": {},
    "defaults, one env": {"num_envs": 1, "rollout_length": 512},
    'core="gru"': {"core": "gru"},
    **{name: {"shape": shape} for name, shape in (WORKLOADS | WIDE).items()},
    "56x56x3 images": {"shape": (8, 32, 64), "image": (56, 56, 3)},
}
PIECE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class Count:
    """Seconds: each thread's `work`, and those of all `kernels` in a row and `at_once`."""

    def __init__(self, size):
        self.size, self.work, self.kernels, self.at_once = size, [0.0] * size, 0.0, 0.0
        self.posts = []  # of the running share: for each, its pieces' seconds
        self.timing = 0.0  # what the counting itself has taken

    def share_out(self, kernel, job, shares, work=0):
        begun, ends = time.thread_time(), [0.0] * self.size
        is_shared = shares > 1 or work > 10 * threads.WORK_PER_PIECE
        team = max(1, self.size // shares) if is_shared else 1
        threads.board[0], before = team - 1, self.kernels
        for share in range(shares):
            self.posts, self.posting, start = [], 0.0, time.thread_time()
            kernel.function(ctypes.addressof(job), share, 0)
            alone = time.thread_time() - start - self.posting
            owner = min(range(0, self.size - team + 1, team), key=ends.__getitem__)
            ends[owner] += alone + sum(map(max, self.posts))
            self.work[owner] += alone
            for pieces in self.posts:
                for helper, seconds in enumerate(pieces):
                    self.work[owner + helper] += seconds
            self.kernels += alone + sum(map(sum, self.posts))
        threads.board[0] = 0
        self.at_once += max(ends)
        self.timing += time.thread_time() - begun - (self.kernels - before)

    def in_pieces(self, kernel, job, count):
        begun, function, pieces = time.thread_time(), PIECE(kernel), []
        idle, threads.board[0] = threads.board[0], 0
        for piece in range(count):
            start = time.thread_time()
            function(job, piece)
            pieces.append(time.thread_time() - start)
        threads.board[0] = idle
        self.posts.append(pieces)
        self.posting += time.thread_time() - begun


CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *given: count.in_pieces(*given))
ADDRESS = ctypes.cast(CALLBACK, ctypes.c_void_p).value


@inline
def in_pieces(kernel: int, job: int, pieces: int) -> None:
    call(ADDRESS, (kernel, job, pieces))


def report(name, case, size):
    global count
    updates, count = make_agent(**case).updates(10**12), Count(size)
    next(updates)
    count, start = Count(size), time.thread_time()
    for _ in range(UPDATES):
        next(updates)
    python = time.thread_time() - start - count.kernels - count.timing
    each = " ".join(f"{1e3 * seconds / UPDATES:.1f}" for seconds in count.work)
    print(
        f"{name}: ms in kernels {each}; in Python {1e3 * python / UPDATES:.1f}; kernels "
        f"{count.kernels / count.at_once:.1f} times as fast, and all "
        f"{(count.kernels + python) / (count.at_once + python):.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    size = parser.parse_args().threads
    torch.set_num_threads(1)
    tuning.thread_count = lambda: size
    cpu.matmul.in_pieces = cpu.convolution.in_pieces = in_pieces
    for module in cpu.network, cpu.collecting, cpu.optim, cpu.muon:
        module.share_out = lambda *given: count.share_out(*given)
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:  # for these kernels only
        for name, case in CASES.items():
            report(name, case, size)


if __name__ == "__main__":
    main()
