"""Prints pip constraints that hold each package that users install to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
wanted = [extras[name] for name in extras.keys() - {"all", "dev", "docs", "test"}]
for requirement in sorted(set(project["dependencies"]).union(*wanted)):
    bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
    if not bound:
        raise SystemExit(f"{requirement} has no lower bound.")
    print(f"{bound[1]}=={bound[2]}")
