"""Writes the pinned data. It means something only with the released code on the path:

    git worktree add ../released 0bc6e82
    PYTHONPATH=../released/src python -m tests.released.make

`interface.json` is read off that commit's reference pages, algorithm files and `--help`.
Each folder in `v1/` is a run of `cases.RUNS`, trained to 50 steps and cut down to its last
checkpoint. Beside it, `expected.safetensors` holds what that code made of the run.
"""

import ast
import inspect
import json
import pkgutil
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import save_file

import recurl
from recurl import cli
from tests.released import observe
from tests.released.cases import ALGORITHMS, LAYOUTS, MASKED, RUNS, small
from tests.released.observe import HERE

ROOT = Path(recurl.__file__).parents[2]


def documented():
    """Each name in the reference, with its parameters; None if it shows none."""
    names = {f"recurl.{name}": None for name in recurl.__all__}
    for page in sorted((ROOT / "docs/reference").glob("*.md")):
        for name, block in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", page.read_text(), re.M):
            options = (yaml.safe_load(block) or {}).get("options", {})
            names |= _entry(name, pkgutil.resolve_name(name), options)
    return names


def _entry(name, value, options):
    is_class = inspect.isclass(value) and name != "recurl.cores.State"
    has_init = is_class and getattr(value.__init__, "__module__", "").startswith("recurl")
    is_shown = options.get("merge_init_into_class", True)
    shows_call = inspect.isroutine(value) or (has_init and is_shown)
    entries = {name: observe.parameters(value) if shows_call else None}
    if is_class or inspect.ismodule(value):
        members = options.get("members", _members(value)) or options.get("inherited_members", [])
        for member in members:
            entries |= _entry(f"{name}.{member}", getattr(value, member, None), {})
    return entries


def _members(owner):
    own = vars(owner)
    if inspect.ismodule(owner):
        own = [k for k, v in own.items() if getattr(v, "__module__", None) == owner.__name__]
    return [k for k in (*inspect.get_annotations(owner), *own) if not k.startswith("_")]


def imported():
    trees = [ast.parse(path.read_text()) for path in (HERE / "algorithms").glob("*.py")]
    lines = [node for tree in trees for node in tree.body if isinstance(node, ast.ImportFrom)]
    names = {f"{line.module}:{name.name}" for line in lines for name in line.names}
    return dict.fromkeys(sorted(name for name in names if name.startswith("recurl")))


def write(name, content):
    """JSON with a line for each entry of each section."""
    sections = [
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in content.items()
    ]
    (HERE / f"{name}.json").write_text("{" + "\n},\n".join(sections) + "\n}}\n")


def write_run(name, algorithm, env, settings):
    run = HERE / "v1" / name
    shutil.rmtree(run, ignore_errors=True)
    recurl.train(small(algorithm, env, **settings), run, steps=50)
    (run / ".lock").unlink()
    shutil.rmtree(run / "checkpoints/000000-step-0")
    played = observe.played(recurl.load(run), masked=env == MASKED)
    with tempfile.TemporaryDirectory() as scratch:
        restored = observe.restored(run, algorithm, Path(scratch, "run"))
    parts = {"played": played, "restored": restored}
    arrays = {f"{p}/{k}": np.ascontiguousarray(v) for p in parts for k, v in parts[p].items()}
    save_file(arrays, run / "expected.safetensors")


if __name__ == "__main__":
    settings = {name: getattr(recurl, name).settings_class() for name in ALGORITHMS}
    interface = {
        "names": documented() | imported(),
        "flags": {command: observe.flags(command) for command in cli.COMMANDS},
        "defaults": {name: observe.as_json(value) for name, value in settings.items()},
    }
    write("interface", interface)
    write("layouts", {k: observe.layout(small(a, e, **s)) for k, (a, e, s) in LAYOUTS.items()})
    for name, case in RUNS.items():
        write_run(name, *case)
