import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from recurl.auditing.counterfactual.fork_server import Launcher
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


@pytest.fixture
def no_replays(monkeypatch):
    """For tests about state alone: following rewards takes as long as all the rest."""
    monkeypatch.setattr(Launcher, "after_env_step", lambda self: None)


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
