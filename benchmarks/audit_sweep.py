"""Audits the test corpus at the default limits, on several seeds, and prints each wrong verdict.

python benchmarks/audit_sweep.py [WORD ...] [--seeds 1 2 3]    # only the cases that have a WORD
"""

import argparse
import contextlib
import io
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from recurl.auditing.script import audit_script
from recurl.auditing.session import Limits

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.audit.conftest import BRIEFLY, CELLS, CORPUS, LIMITS, edited, planted_lines
from tests.audit.planted import PLANTED, PLANTED_UPDATES
from tests.audit.rewards import PLANTED_REWARDS, RIGHT
from tests.audit.test_corpus import SCRIPTS
from tests.audit.variants import HARMLESS

FAULTY = PLANTED | PLANTED_UPDATES | PLANTED_REWARDS
CASES = {name: (name, {}, set()) for name in SCRIPTS}
CASES |= {name: (*variant, set()) for name, variant in (HARMLESS | RIGHT).items()}
CASES |= {name: (p.script, p.edits, {p.code}) for name, p in FAULTY.items()}


def audit(script, edits, seed, flags):
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed)
    brief = BRIEFLY if flags.briefly else {}
    limits = Limits(**brief | LIMITS.get(script, {}) | {"seconds": flags.seconds})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (path := Path(folder, f"{script}.py")).write_text(edited(script, edits))
        return audit_script(path, (), limits, CELLS.get(script, ()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3), help="tests use 0")
    parser.add_argument("--seconds", type=float, default=Limits.seconds)
    parser.add_argument("--briefly", action="store_true", help="at the limits of the tests")
    flags = parser.parse_args()
    sys.path.insert(0, str(CORPUS))
    results, lines = [], []
    for seed in flags.seeds:
        for name, (script, edits, codes) in CASES.items():
            if any(word in name or word == script for word in flags.words):
                started = time.monotonic()
                report = audit(script, edits, seed, flags)
                found = {fault.code for fault in report.faults}
                found -= set(PLANTED[name].also if name in PLANTED else ())
                results.append(found == codes and report.verdict != "unchecked")
                if codes and (planted := planted_lines(script, edits)):
                    lines.append(any(fault.line in planted for fault in report.faults))
                mark = "right" if results[-1] else f"WRONG\n{report}"
                print(
                    f"seed {seed}, {time.monotonic() - started:4.1f} s, {name}: {mark}", flush=True
                )
    print(f"{sum(results)} of {len(results)} right")
    print(f"{sum(lines)} of {len(lines)} findings give the planted line first")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
