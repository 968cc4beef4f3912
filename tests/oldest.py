"""Prints pip constraints that hold each package that users install to its lower bound.

PyTorch stays at the version for development: the peers that the tests use need a recent one.
"""

import re
import tomllib
from pathlib import Path

root = Path(__file__).parents[1]
project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
(torch,) = re.findall(r"^torch==.*", (root / "constraints.txt").read_text(), re.MULTILINE)
extras = project["optional-dependencies"]
wanted = [extras[name] for name in extras.keys() - {"all", "dev", "docs", "test"}]
for requirement in sorted(set(project["dependencies"]).union(*wanted)):
    bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
    if not bound:
        raise SystemExit(f"{requirement} has no lower bound.")
    print(torch if bound[1] == "torch" else f"{bound[1]}=={bound[2]}")
