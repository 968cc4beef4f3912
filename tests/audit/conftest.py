import ast
import difflib
import functools
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from recurl.auditing.script import audit_in_this_process
from recurl.auditing.session import Limits

CORPUS = Path(__file__).parent / "corpus"
BRIEFLY = {"updates": 4, "episodes": 6, "seconds": 600}
LIMITS = {"meta_trials": {"trial_episodes": 3}, "r2d2_burn_in": {"updates": 20}}
CELLS = {"own_cell": ["Leaky"]}


def edited(name, edits):
    source = (CORPUS / f"{name}.py").read_text()
    for old, new in dict(edits).items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def planted_lines(name, edits):
    """The numbers of the lines of every statement that the edits change."""
    before, after = (CORPUS / f"{name}.py").read_text().splitlines(), edited(name, edits)
    blocks = difflib.SequenceMatcher(None, before, after.splitlines(), False).get_opcodes()
    changed = {n + 1 for kind, _, _, a, b in blocks if kind != "equal" for n in range(a, b)}
    simple = (
        s for s in ast.walk(ast.parse(after)) if isinstance(s, ast.stmt) and not hasattr(s, "body")
    )
    spans = (set(range(s.lineno, s.end_lineno + 1)) for s in simple)
    return changed.union(*(span for span in spans if span & changed))


def tiered(planted):
    """The first case of each code is in the quick tier."""
    firsts = {case.code: name for name, case in reversed(planted.items())}
    return [
        pytest.param(name, marks=() if firsts[case.code] == name else pytest.mark.slow)
        for name, case in planted.items()
    ]


@pytest.fixture
def audit_corpus(tmp_path, monkeypatch):
    """Audits a script of the corpus, after replacing some of its text."""
    monkeypatch.syspath_prepend(CORPUS)

    def run(name, edits=(), *, cells=None, seed=0, **limits):
        (path := tmp_path / f"{name}.py").write_text(edited(name, edits))
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)
        limits = Limits(**BRIEFLY | LIMITS.get(name, {}) | limits)
        cells = CELLS.get(name, ()) if cells is None else cells
        return audit_in_this_process(path, (), limits, cells)

    yield run
    sys.modules.pop("worlds", None)


@pytest.fixture
def audit_state(audit_corpus):
    """Following rewards takes as long as all the rest."""
    return functools.partial(audit_corpus, only="state")
