"""Writes the pinned data. It means something only with a release's code on the path:

    git worktree add ../first 0bc6e82 && PYTHONPATH=../first/src python -m tests.released.make v1
    git worktree add ../second 8d72444 && PYTHONPATH=../second/src python -m tests.released.make later

Each run is cut down to its last checkpoint. Beside it, `expected.safetensors` holds what that
release made of the run.
"""  # noqa: E501

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import recurl
from tests.released import later_cases, observe
from tests.released.cases import LAYOUTS, MASKED, RUNS, small
from tests.released.observe import HERE


def write_layouts():
    """JSON with a line for each entry of each layout."""
    sections = [
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(
            f" {json.dumps(key)}: {json.dumps(value)}"
            for key, value in observe.layout(small(algorithm, env, **settings)).items()
        )
        for name, (algorithm, env, settings) in LAYOUTS.items()
    ]
    (HERE / "layouts.json").write_text("{" + "\n},\n".join(sections) + "\n}}\n")


def cut_down(run):
    (run / ".lock").unlink()
    for checkpoint in sorted((run / "checkpoints").iterdir())[:-1]:
        shutil.rmtree(checkpoint)


def write_expected(run, parts):
    arrays = {f"{p}/{k}": np.ascontiguousarray(v) for p in parts for k, v in parts[p].items()}
    save_file(arrays, run / "expected.safetensors")


def write_v1(scratch):
    write_layouts()
    for name, (algorithm, env, settings) in RUNS.items():
        run = HERE / "v1" / name
        shutil.rmtree(run, ignore_errors=True)
        recurl.train(small(algorithm, env, **settings), run, steps=50)
        cut_down(run)
        played = observe.played(recurl.load(run), masked=env == MASKED)
        restored = observe.restored(run, algorithm, scratch / name)
        write_expected(run, {"played": played, "restored": restored})


def write_later(scratch):
    for name, case in later_cases.CASES.items():
        run = later_cases.LATER / name
        shutil.rmtree(run, ignore_errors=True)
        recurl.train(case.agent(), run, case.steps, **case.plan or {})
        cut_down(run)
        parts = later_cases.observed(name, run, scratch / name)
        if (run / "best").exists():
            parts["best"] = observe.played(recurl.load(run, best=True))
        write_expected(run, parts)

    study = later_cases.LATER / "study"
    shutil.rmtree(study, ignore_errors=True)
    (winner,) = recurl.tune(out=study, trials=3, **later_cases.STUDY).runs
    (study / ".lock").unlink()
    for run in study.glob("runs/*/*"):
        cut_down(run)
    write_expected(study, {"played": observe.played(recurl.load(winner))})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"v1": write_v1, "later": write_later}[sys.argv[1]](Path(scratch))
