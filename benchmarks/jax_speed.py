"""PPO's steps a second on the built-in CartPole, beside a PPO that JAX compiles end to end.

    pip install jax optax
    python benchmarks/jax_speed.py [--rounds 7] [--workloads A B C] [--jax-python PYTHON]

All rivals take turns, and each is given at its better number of cores; JAX also in the better of
its two forms. recurl counts only real steps, though it also computes a row for each reset.
"""

import argparse
import contextlib
import functools
import os
import runpy
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from workloads import WIDE, WORKLOADS, recurl_agent

import recurl.algorithms

CORES = sorted(os.sched_getaffinity(0))
COUNTS = sorted({1, min(2, len(CORES)), len(CORES)})
TURN_SECONDS = 0.5


def recurl_turns(shape, cores, algorithm=None):
    agent = recurl_agent(*shape, "recurl/CartPoleNoVel-v0", algorithm)

    def turn():
        torch.set_num_threads(cores)
        start, before = time.perf_counter(), agent.steps
        while (seconds := time.perf_counter() - start) < TURN_SECONDS:
            agent.learn(1)
        return (agent.steps - before) / seconds

    return turn


def jax_turns(shape, cores, form, python, stack):
    command = [python, str(Path(__file__).with_name("jax_peer.py")), *map(str, shape), *form]
    pin = functools.partial(os.sched_setaffinity, 0, CORES[:cores])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = stack.enter_context(subprocess.Popen(command, preexec_fn=pin, **pipes))

    def turn():
        print(TURN_SECONDS, file=peer.stdin, flush=True)
        return float(peer.stdout.readline() or sys.exit("This needs JAX: pip install jax optax"))

    return turn


def measure(shape, rounds, python):
    """For each rival, the median steps a second of each of its variants."""
    copy = runpy.run_path(f"{recurl.algorithms.__path__[0]}/ppo.py")["PPO"]
    turns, rates = {}, defaultdict(list)
    with contextlib.ExitStack() as stack:
        for cores in COUNTS:
            for form in [], ["--autodiff"]:
                label = " ".join([f"on {cores}", *form])
                turns["JAX", label] = jax_turns(shape, cores, form, python, stack)
            turns["recurl", f"on {cores}"] = recurl_turns(shape, cores)
            turns["a copy of ppo.py", f"on {cores}"] = recurl_turns(shape, cores, copy)
        for _ in range(1 + rounds):  # the first one compiles
            for key, turn in turns.items():
                rates[key].append(turn())
                time.sleep(0.02)  # until the last rival's threads have stopped spinning
    medians = defaultdict(dict)
    for (rival, label), found in rates.items():
        medians[rival][label] = statistics.median(found[1:])
    return medians


def main():
    workloads, ratios = WORKLOADS | WIDE, defaultdict(list)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--jax-python", default=sys.executable, help="one that has JAX")
    args = parser.parse_args()
    for name in args.workloads:
        rates = measure(workloads[name], args.rounds, args.jax_python)
        for rival, variants in rates.items():
            ratios[rival].append(max(variants.values()) / max(rates["JAX"].values()))
            figures = ", ".join(f"{rate:,.0f} {label}" for label, rate in variants.items())
            print(f"{name} {rival}: {figures}; best {ratios[rival][-1]:.2f}x", flush=True)
    for rival, found in ratios.items():
        print(f"{rival}: geometric mean {statistics.geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()
