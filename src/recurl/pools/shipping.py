"""The user's own modules, and the files that they name, for workers that share no disk with us."""

import ast
import atexit
import contextlib
import hashlib
import importlib
import logging
import os
import pickle
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from recurl.runs import folder

logger = logging.getLogger("recurl")

MAX_BYTES = 100 * 2**20  # of one file or folder

_unpacked: set[str] = set()


class Shipment(NamedTuple):
    """Files by their path in a worker's current folder, which is also where it imports from."""

    files: dict[str, bytes]
    digest: str

    @classmethod
    def of(cls, arguments: object) -> Self:
        """The imported modules that are not installed, and what they or the `arguments` name."""
        here, files = Path.cwd(), dict[str, bytes]()
        pending = [*_own_modules(), *((here, text) for text in _texts(arguments))]
        if script := getattr(sys.modules["__main__"], "__file__", None):
            pending += _named_by(Path(script), here) if _is_own(Path(script)) else []
        seen: set[tuple[Path, str]] = set()
        while pending:
            if (entry := pending.pop(0)) in seen:
                continue
            seen.add(entry)
            for path in _files(*entry):
                name = path.relative_to(entry[0]).as_posix()
                if name not in files:
                    files[name] = path.read_bytes()
                    pending += _named_by(path, here, entry[0]) if path.suffix == ".py" else []
        return cls(files, hashlib.sha256(pickle.dumps(sorted(files.items()))).hexdigest()[:16])

    @property
    def names(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.files})

    def unpack(self) -> None:
        """In a worker, once."""
        if self.digest in _unpacked:
            return
        root = tempfile.mkdtemp(prefix="recurl-")
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, data in self.files.items():
            (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        os.chdir(root)
        sys.path.insert(0, root)
        importlib.invalidate_caches()
        _unpacked.add(self.digest)


def _own_modules() -> Iterator[tuple[Path, str]]:
    """For each, the folder that it was imported from and its top-level file or folder."""
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")  # a lazy module stays unloaded
        if not (spec and spec.has_location) or name.partition(".")[0] in ("recurl", "__main__"):
            continue
        path, top = Path(os.path.abspath(spec.origin)), spec.name.partition(".")[0]
        depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
        if depth < len(path.parents) and _is_own(path):
            yield path.parents[depth], top if depth else path.name


def _is_own(path: Path) -> bool:
    homes = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_ours = path.is_relative_to(Path(__file__).parents[1])
    return not (is_installed or is_ours or any(map(path.is_relative_to, homes)))


def _named_by(source: Path, here: Path, root: Path | None = None) -> Iterator[tuple[Path, str]]:
    """What its imports, which may not have run yet, and its string constants could stand for."""
    root = root or source.parent
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield from ((root, node.value), (here, node.value))
            elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                for alias in node.names:
                    top = (getattr(node, "module", None) or alias.name).partition(".")[0]
                    yield from ((root, top), (root, f"{top}.py")) if top != "recurl" else ()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _files(root: Path, name: str) -> list[Path]:
    """What is at the relative path `name`, without hidden files, runs and virtual environments."""
    parts, path = Path(name).parts, root / name
    if not parts or os.path.isabs(name) or any(part.startswith(".") for part in parts):
        return []
    found = [path] if os.path.isfile(path) else []
    for parent, folders, names in os.walk(path) if os.path.isdir(path) else ():
        if (
            "pyvenv.cfg" in names
            or folder.is_study(Path(parent))
            or folder.checkpoints(Path(parent))
        ):
            folders.clear()
            continue
        folders[:] = [each for each in folders if each[0] != "." and each != "__pycache__"]
        paths = (Path(parent, each) for each in names if each[0] != ".")
        found += filter(os.path.isfile, paths)
    if sum(file.stat().st_size for file in found) <= MAX_BYTES:
        return found
    logger.warning(
        "%s is over %d MiB, so only its Python files go to the cluster. If the env needs more, "
        "put that on each node, and give its absolute path.",
        path,
        MAX_BYTES >> 20,
    )
    return [file for file in found if file.suffix == ".py"]
