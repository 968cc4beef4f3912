"""What a job needs of the user's code and data, for workers that share no disk with us.

Ray's `working_dir` can only be set by whoever connects, and a program may have done that already.
"""

import atexit
import contextlib
import hashlib
import importlib.util
import io
import logging
import modulefinder
import os
import pickle
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle

from recurl import credentials
from recurl.errors import RecurlError
from recurl.runs import folder

logger = logging.getLogger("recurl")

MAX_BYTES = 100 * 2**20  # of one file or folder

_KEY_FILES = re.compile(r".*\.(pem|key|p12|pfx|jks|ppk|env)|id_(rsa|dsa|ecdsa|ed25519)")
_unpacked: set[str] = set()


class Shipment(NamedTuple):
    """Files by their path in a worker's current folder, which is also where it imports from."""

    files: dict[str, bytes]
    digest: str

    @classmethod
    def of(cls, arguments: object, modules: Iterable[str] = (), work: object = None) -> Self:
        """The files that an env's `arguments` name, and the user's modules that the job imports.

        Those are the `modules`, those that the pickle of `work` refers to, and what they import.
        """
        if credentials.found_in(arguments):
            raise RecurlError(
                "The env's arguments hold a credential, and none is sent to a cluster. Have the "
                "env read it from an environment variable or a file on each node."
            )
        entries = [*_own_modules(modules, work), *((Path.cwd(), n) for n in _names(arguments))]
        files = {
            path.relative_to(root).as_posix(): path.read_bytes()
            for root, name in dict.fromkeys(entries)
            for path in _files(root, name)
        }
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


class _References(cloudpickle.Pickler):
    """Notes the modules that a pickle refers to, and the code that it holds by value."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()
        self.code: list[types.CodeType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self.modules.add(str(value.__module__))
        elif isinstance(value, types.CodeType):
            self.code.append(value)
        return super().reducer_override(value)


def _own_modules(modules: Iterable[str], work: object) -> Iterator[tuple[Path, str]]:
    """For each, the folder that it is imported from and its top-level file or folder."""
    (references := _References()).dump(work)
    waiting = {*modules, *references.modules, *_imported_by(references.code)}
    done = {"", "recurl", "__main__", "__mp_main__"}
    while waiting := {name.partition(".")[0] for name in waiting} - done:
        done.add(name := waiting.pop())
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            continue
        file = [str(spec.origin)] if spec and spec.has_location else []
        places = (spec and spec.submodule_search_locations) or file
        for place in filter(_is_own, map(Path, map(os.path.abspath, places))):
            yield place.parent, place.name
            for path in _files(place.parent, place.name, warns=False):
                with contextlib.suppress(SyntaxError, ValueError):
                    if path.suffix == ".py":
                        waiting |= _imported_by([compile(path.read_bytes(), path, "exec")])


def _imported_by(code: list[types.CodeType]) -> set[str]:
    """Also within functions, which may not have run yet."""
    names, waiting = set(), list(code)
    for each in waiting:
        waiting += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
        found = modulefinder.ModuleFinder().scan_opcodes(each)
        names |= {details[1] for kind, details in found if kind == "absolute_import"}
    return names


def _is_own(path: Path) -> bool:
    homes = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(map(path.is_relative_to, homes)))


def _names(value: object, key: str = "") -> Iterator[str]:
    """The texts that may be paths, but not those of files of credentials."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _names(item, key if credentials.is_their_name(key) else str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names(item, key)
    elif isinstance(value, str | os.PathLike):
        if not credentials.is_their_name(key):
            yield str(value)
        elif os.path.exists(value) and not os.path.isabs(value):
            _keep_here(Path(value))


def _files(root: Path, name: str, warns: bool = True) -> list[Path]:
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
    for file in [file for file in found if _holds_credentials(file.relative_to(root))]:
        found.remove(file)
        if warns:
            _keep_here(file)
    if sum(file.stat().st_size for file in found) <= MAX_BYTES:
        return found
    if warns:
        logger.warning(
            "%s is over %d MiB, so only its Python files go to the cluster. If the env needs "
            "more, put that on each node, and give its absolute path.",
            path,
            MAX_BYTES >> 20,
        )
    return [file for file in found if file.suffix == ".py"]


def _holds_credentials(file: Path) -> bool:
    names = [*file.parent.parts, file.stem]
    is_named = _KEY_FILES.fullmatch(file.name) or any(map(credentials.is_their_name, names))
    return bool(is_named) and file.suffix != ".py"


def _keep_here(path: Path) -> None:
    logger.warning(
        "%s is named like a file of credentials, so it does not go to the cluster. If the env "
        "needs it, put it on each node, and give its absolute path.",
        path,
    )
