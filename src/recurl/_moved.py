"""Keeps the module paths of earlier releases importable. Each is the module that took its place."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "recurl.agents.acting": "recurl.policy.acting",
    "recurl.envs.source": "recurl.envs.maker",
    "recurl.files": "recurl.storage.files",
    "recurl.layers": "recurl.networks.layers",
    "recurl.memory": "recurl.settings.ram",
    "recurl.runs.journal": "recurl.envs.journal",
    "recurl.watching": "recurl.reporting.watching",
}


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])


sys.meta_path.append(_Finder())
