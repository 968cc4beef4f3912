"""PPO's speed on the whole machine: beside JAX, on two cores, on images, in workers, at start-up.

python benchmarks/speed.py [--jax-python PYTHON] [--earlier-python PYTHON] [--only PART ...]

The earlier Python has another commit of recurl to compare with. Rivals take turns, each at its
better number of cores. It needs Linux and a quiet machine, and takes about 15 minutes on two cores.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slow_env import rounds_for
from workloads import WIDE, WORKLOADS

from recurl.settings.common import CORES as MEMORIES

HERE, CORES = Path(__file__).parent, sorted(os.sched_getaffinity(0))
COUNTS = sorted({1, len(CORES)})
IMAGES, IMAGE_SHAPE = [(10, 10, 4), (56, 56, 3), (4, 84, 84)], (8, 32, 64)
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}


def process(python, script, *arguments, cores):
    return [python, HERE / script, *arguments], cores


def recurl_on(cores, python=sys.executable, **case):
    return process(python, "rival.py", json.dumps(case), len(cores), cores=cores)


def in_turns(rivals, args):
    """Each rival's median steps a second. A rival is a list of processes that run at once."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}

    def start(command, cores):
        pin = functools.partial(os.sched_setaffinity, 0, cores)
        return stack.enter_context(subprocess.Popen(map(str, command), preexec_fn=pin, **pipes))

    def turn(team, seconds):
        time.sleep(0.02)  # until the last rival's threads have stopped spinning
        for one in team:
            print(seconds, file=one.stdin, flush=True)
        return sum(float(one.stdout.readline() or sys.exit(f"{one.args} failed")) for one in team)

    with contextlib.ExitStack() as stack:
        teams = {name: [start(*one) for one in team] for name, team in rivals.items()}
        turn([one for team in teams.values() for one in team], 0.01)  # which compiles
        rates = [[turn(team, args.seconds) for team in teams.values()] for _ in range(args.rounds)]
    return dict(zip(teams, map(statistics.median, zip(*rates, strict=True)), strict=True))


def compare(cases, args, forms, earlier=None):
    """Prints each case's rates, and recurl's ratio to each other side."""
    ratios = {}
    for name, (shape, image) in cases.items():
        rivals = {}
        for cores in (CORES[:count] for count in COUNTS):
            for side, python in {"recurl": sys.executable, "earlier": earlier}.items():
                if python:
                    rivals[side, len(cores)] = [recurl_on(cores, python, shape=shape, image=image)]
            for form in forms if args.jax_python else ():
                flags = *shape, *form, *(("--image", *image) if image else ())
                peer = process(args.jax_python, "jax_peer.py", *flags, cores=cores)
                rivals["JAX", len(cores), *form] = [peer]
        rates, best = in_turns(rivals, args), {}
        for (side, *_), rate in rates.items():
            best[side] = max(rate, best.get(side, 0))
        for side in best.keys() - {"recurl"}:
            ratios.setdefault(side, []).append(best["recurl"] / best[side])
        figures = "; ".join(f"{' '.join(map(str, k))}: {v:,.0f}" for k, v in sorted(rates.items()))
        against = ", ".join(f"{found[-1]:.2f}x {side}" for side, found in ratios.items())
        print(f"{name}: {against} ({figures})", flush=True)
    for side, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"Against {side}: geometric mean {mean:.2f}x, least {min(found):.2f}x")


def jax(args):
    """Steps a second beside JAX, by side and number of cores"""
    rng, cases = random.Random(args.seed), {k: (v, None) for k, v in (WORKLOADS | WIDE).items()}
    for _ in range(args.random_shapes):
        envs, steps, width = (round(2 ** rng.uniform(*span)) for span in [(1, 6), (4, 7), (5, 7.5)])
        cases[f"{4 * envs} envs, {steps} steps, width {width}"] = (4 * envs, steps, width), None
    compare(cases, args, [(), ("--autodiff",)])


def cores(args):
    """Two cores in one process, as a share of two processes on one core each"""
    for core in [None, *MEMORIES][: args.cases]:
        case = {"core": core} if core else {}
        rivals = {"one": [recurl_on(CORES[:2], **case)]}
        rates = in_turns(rivals | {"two": [recurl_on([one], **case) for one in CORES[:2]]}, args)
        share = rates["one"] / rates["two"]
        print(f"{core or 'defaults'}: {share:.0%} of {rates['two']:,.0f} steps/s", flush=True)


def losses(args):
    """Your own loss, on one thread"""
    subprocess.run([sys.executable, HERE / "own_loss.py", f"--rounds={args.rounds}"], check=True)


def bfloat16(args):
    """Steps a second with bfloat16=True, as a share of those without, on one thread"""
    for name, case in ({"defaults": {}} | {k: {"shape": v} for k, v in WORKLOADS.items()}).items():
        rates = in_turns(
            {b: [recurl_on(CORES[:1], bfloat16=b, **case)] for b in (False, True)}, args
        )
        print(f"{name}: {rates[True] / rates[False]:.0%}", flush=True)


def earlier(args):
    """Steps a second beside the earlier commit, on the same settings"""
    compare({k: (v, None) for k, v in (WORKLOADS | WIDE).items()}, args, [], args.earlier_python)


def images(args):
    """Steps a second on images, by side and number of cores"""
    cases = {"x".join(map(str, image)): (IMAGE_SHAPE, image) for image in IMAGES[: args.cases]}
    compare(cases, args, [()], args.earlier_python)


def workers(args):
    """Two workers on an env that computes for 0.3 ms, as a share of two processes without"""
    for core in ["gru", None][: args.cases]:
        case = {"env_rounds": rounds_for(0.3)} | ({"core": core} if core else {})
        rivals = {"one": [recurl_on(CORES[:2], workers=2, **case)]}
        rivals["two"] = [recurl_on([one], **case) for one in CORES[:2]]
        rates = in_turns(rivals, argparse.Namespace(**vars(args) | {"seconds": 3 * args.seconds}))
        share = rates["one"] / rates["two"]
        print(f"{core or 'defaults'}: {share:.0%} of {rates['two']:,.0f} steps/s", flush=True)


def start_up(args):
    """Seconds of `recurl train` for one update beyond importing torch; empty cache, then full"""

    def seconds(*command, **changes):
        start, environment = time.perf_counter(), ENVIRONMENT | changes
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        subprocess.run(command, env=environment, capture_output=True, check=True)
        return time.perf_counter() - start

    # As `recurl` itself does, it spares torch's objects the garbage collector.
    bare = "import gc; gc.set_threshold(100_000); import torch; gc.freeze()"
    torch = min(seconds(sys.executable, "-c", bare) for _ in range(args.rounds))
    print(f"Importing torch: {torch:.2f}")
    for env in ["CartPole-v1", "recurl/CartPoleNoVel-v0"][: args.cases]:
        for side, python in {"recurl": sys.executable, "earlier": args.earlier_python}.items():
            with tempfile.TemporaryDirectory() as folder:
                train = python, "-m", "recurl", "train", env, "--steps", "1", "--out"
                runs = (f"{folder}/{run}" for run in range(1 + args.rounds) if python)
                if found := [seconds(*train, run, NUMBA_CACHE_DIR=folder) - torch for run in runs]:
                    print(f"{env}, {side}: {found[0]:.1f}, then {min(found[1:]):.2f}", flush=True)


def threads(args):
    """The work of each of 8 threads"""
    subprocess.run([sys.executable, HERE / "threads.py"], check=True)


def main():
    every = jax, cores, losses, bfloat16, earlier, images, workers, start_up, threads
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-python", help="one that has JAX and optax")
    parser.add_argument("--earlier-python")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="of a turn")
    parser.add_argument("--random-shapes", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="of those shapes")
    parser.add_argument("--cases", type=int, help="only the first few of each later part")
    args = parser.parse_args()
    for name in args.only:
        print(f"\n{parts[name].__doc__}", flush=True)
        parts[name](args)


if __name__ == "__main__":
    main()
