"""Time and memory at some size, and at ten times the sequence length, the envs or the replay.

python benchmarks/scaling.py [WORD ...]     only the rows with every WORD; needs Linux with glibc

Each size has a process of its own, on one thread. Memory is its peak, less what it held after the
same work at a tiny size: so the libraries, which do not grow, do not flatter the ratio.
"""

import ctypes
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch
from workloads import masked_cartpole

import recurl

CORES = ("gru", "lstm", "mingru", "lru", "transformer")
ROUNDS = 5


def ppo(**settings):
    agent = recurl.PPO(masked_cartpole, seed=0, **settings)
    return lambda: agent.learn(1)


def full_replay(size):
    """Updates of R2D2, whose sampling by priority must not slow down as the replay grows."""
    settings = dict(buffer_size=size, learning_starts=size, num_envs=16, train_every=64, seed=0)
    agent = recurl.R2D2(masked_cartpole, **settings).learn(size)
    return lambda: agent.learn(1024)


# What grows: the size, and a function of it that returns the work to time.
ROWS = {
    **{
        f"sequence length, {core}": (256, lambda n, core=core: ppo(core=core, rollout_length=n))
        for core in CORES
    },
    "envs, lstm": (64, lambda n: ppo(core="lstm", num_envs=n)),
    "replay size, R2D2": (50_000, full_replay),
}


def mebibytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def serve(row, size, pipe):
    """Does the work whenever asked; answers with its seconds, and the memory that it has added."""
    torch.set_num_threads(1)
    usual, make = ROWS[row]
    make(usual // 16)()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed memory, and not count it
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, work = mebibytes("VmRSS"), make(size)
    while pipe.recv():
        start = time.perf_counter()
        work()
        pipe.send((time.perf_counter() - start, mebibytes("VmHWM") - before))


def measure(row):
    """Median seconds and peak memory of the small and the large size, which take turns."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for factor in (1, 10):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(row, factor * ROWS[row][0], theirs)).start()
        theirs.close()
        pipes.append(ours)
    answers = {pipe: [] for pipe in pipes}
    for _, pipe in itertools.product(range(1 + ROUNDS), pipes):
        pipe.send(True)
        answers[pipe].append(pipe.recv())
    for pipe in pipes:
        pipe.send(False)
    return [(statistics.median(s for s, _ in got[1:]), got[-1][1]) for got in answers.values()]


def main():
    for row, (size, _) in ROWS.items():
        if all(word.lower() in row.lower() for word in sys.argv[1:]):
            (seconds, memory), (more_seconds, more_memory) = measure(row)
            print(
                f"{row}, {size:,} to {10 * size:,}: {seconds:.2f} to {more_seconds:.2f} s, "
                f"{more_seconds / seconds:.1f}x; {memory:.0f} to {more_memory:.0f} MiB, "
                f"{more_memory / memory:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
