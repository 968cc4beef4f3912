"""Seconds of `recurl train` for one update, with an empty compile cache and then with a full one.

python benchmarks/first_run.py [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from time_to_solve import TRAIN, timed

CORES = ("gru", "mingru", "transformer", "mixed")  # the other cores use the same kernels as these
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 3


def first_and_second_run(core):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder
        flags = "--core", core, "--hidden-size", 128, "--steps", 1
        return [timed(*TRAIN, *flags, "--out", Path(folder, run))[0] for run in ("1", "2")]


def main():
    for core in CORES:
        runs = [first_and_second_run(core) for _ in range(ROUNDS)]
        first, second = map(statistics.median, zip(*runs, strict=True))
        print(f"{core}: {first:.1f} s, then {second:.1f} s: {first - second:.1f} s of compiling")


if __name__ == "__main__":
    main()
