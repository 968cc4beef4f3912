"""A tree of tensors and plain values on disk, as JSON plus safetensors. Nothing is pickled.

`NAME.json` names the tensor file and holds the checksums of both. It is replaced last, in one
rename, so a reader finds the old pair or the new pair, whenever the writer is stopped.
"""

import contextlib
import hashlib
import io
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from recurl.errors import RecurlError
from recurl.storage import tensors as tensor_files
from recurl.storage.files import commit, partial_name, write_atomically, writing
from recurl.storage.locks import exclusive

logger = logging.getLogger("recurl")

FORMAT_VERSION = 1
MAX_JSON_BYTES = 16 * 2**20
MAX_DEPTH = 100
_LARGE = 64 * 2**20  # bytes; a larger file is not read into memory at once
_SLOW = 2**30  # bytes; the wait for more is announced
_SPILLED = "$json"
_MISREADINGS = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError


class DamagedFile(RecurlError):
    """A file is cut short, altered, or not what its name says."""

    def __init__(self, file: Path | str, reason: str) -> None:
        self.cause = f"{file} is damaged: {reason}."
        super().__init__(f"{self.cause} Restore the folder from a copy.")


def write(path: Path, tree: dict[str, Any]) -> None:
    """Saves `tree`: nested dicts, lists and tuples of tensors, arrays, text, numbers and None.

    Writers take turns, as each deletes the tensor files that are not its own.
    """
    tensors: dict[str, Tensor] = {}
    content = _encode(tree, "", tensors)
    if len(json.dumps({"content": content}, indent=1)) > MAX_JSON_BYTES - 1000:
        text = bytearray(json.dumps(content).encode())
        content = {_SPILLED: _encode(np.frombuffer(text, np.uint8), _SPILLED, tensors)}
    _announce("Writing", path, sum(tensor.nbytes for tensor in tensors.values()))
    lock = path.with_name(f".{path.stem}.lock")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock, wait=True):
            try:
                _write_pair(path, content, tensors)
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()


def read(path: Path) -> dict[str, Any]:
    """The tree that `write` saved; `DamagedFile` unless it is whole."""
    document = _read_document(path)
    tensor_path = _tensor_path(path, document["tensors_sha256"])
    try:
        with _opened(tensor_path) as file:
            _announce("Reading", path, tensor_path.stat().st_size)
            if hashlib.file_digest(file, "sha256").hexdigest() != document["tensors_sha256"]:
                raise DamagedFile(tensor_path, "its checksum is wrong")
            is_large = file.tell() > _LARGE
            file.seek(0)
            tensors = tensor_files.mapped(tensor_path) if is_large else load(file.read())
    except OSError as error:
        if _read_document(path) != document:  # a writer has replaced the pair meanwhile
            return read(path)
        raise DamagedFile(tensor_path, f"it cannot be read ({error.strerror})") from error
    except (SafetensorError, KeyError) as error:
        raise DamagedFile(tensor_path, f"it is not a safetensors file ({error})") from error
    with well_formed(path):
        if _SPILLED in (content := document["content"]):
            content = json.loads(_decode(content[_SPILLED], tensors, 0).tobytes())
        return dict(_decode(content, tensors, MAX_DEPTH).items())


def pack(tree: Any) -> bytes:
    """`tree` as bytes for another process, which will `unpack` them."""
    tensors: dict[str, Tensor] = {}
    data = io.BytesIO()
    data.write(json.dumps(_encode(tree, "", tensors)).encode() + b"\n")
    tensor_files.write(data, tensors)
    return data.getvalue()


def unpack(data: bytes) -> Any:
    text, _, blob = data.partition(b"\n")
    return _decode(json.loads(text), load(blob), MAX_DEPTH)


@contextlib.contextmanager
def well_formed(path: Path | str) -> Iterator[None]:
    """Around code that takes a tree apart: checksums do not stop a file from being nonsense."""
    try:
        yield
    except RecurlError:
        raise
    except (*_MISREADINGS, RecursionError, EOFError) as error:
        raise DamagedFile(path, f"its content is malformed ({error!r:.200})") from error


def _write_pair(path: Path, content: Any, tensors: dict[str, Tensor]) -> None:
    partial = partial_name(_tensor_path(path, "0" * 16))
    try:
        with partial.open("wb") as file:
            digest = tensor_files.write(file, tensors)
        commit(partial, tensor_path := _tensor_path(path, digest))
    finally:
        partial.unlink(missing_ok=True)
    document = {"format_version": FORMAT_VERSION, "tensors_sha256": digest, "content": content}
    write_atomically(path, json.dumps(document | {"sha256": _digest(document)}, indent=1).encode())
    ours = re.compile(re.escape(path.stem) + r"-[0-9a-f]{16}\.safetensors(\.\d+\.partial)?")
    for other in path.parent.iterdir():
        if other != tensor_path and ours.fullmatch(other.name):
            with contextlib.suppress(OSError):
                other.unlink()


def _announce(action: str, path: Path, size: int) -> None:
    if size > _SLOW:
        logger.warning("%s %s, %.1f GiB; this takes a while.", action, path, size / 2**30)


def _opened(path: Path) -> io.BufferedReader:
    if path.exists() and not path.is_file():  # a pipe or a device might never end
        raise DamagedFile(path, "it is not a plain file")
    return path.open("rb")


def _read_document(path: Path) -> dict[str, Any]:
    try:
        with _opened(path) as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise DamagedFile(path, f"it cannot be read ({error.strerror})") from error
    if len(text) > MAX_JSON_BYTES:
        raise DamagedFile(path, f"it is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        document = json.loads(text)
        version = document["format_version"]
        is_newer = version > FORMAT_VERSION
        is_whole = is_newer or (
            document.pop("sha256") == _digest(document)
            and re.fullmatch("[0-9a-f]{64}", document["tensors_sha256"])
        )
    except RecursionError:
        raise DamagedFile(path, f"it is nested deeper than the limit of {MAX_DEPTH}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFile(path, "it is not the JSON that recurl writes") from error
    if is_newer:
        raise RecurlError(
            f"{path} has format version {version}, newer than this recurl's {FORMAT_VERSION}. "
            "Upgrade recurl to open it."
        )
    if not is_whole:
        raise DamagedFile(path, "its checksum is wrong")
    return document


def _tensor_path(path: Path, digest: str) -> Path:
    return path.with_name(f"{path.stem}-{digest[:16]}.safetensors")


def _digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _encode(value: Any, where: str, tensors: dict[str, Tensor], depth: int = MAX_DEPTH) -> Any:
    """What JSON lacks becomes an object with one key: $tensor, $array, $float, $tuple, $items."""
    if depth < 0:
        raise RecurlError(f"Cannot save {where:.80}: it is nested deeper than {MAX_DEPTH} levels.")
    if isinstance(value, np.ndarray):
        return {"$array": _encode(torch.from_numpy(value.copy()), where, tensors)["$tensor"]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, Tensor):
        name = where if where not in tensors else f"{where}#{len(tensors)}"
        tensors[name] = value.detach()
        return {"$tensor": name}
    if isinstance(value, dict):
        items = {
            key: _encode(item, f"{where}/{key}".lstrip("/"), tensors, depth - 1)
            for key, item in value.items()
        }
        if all(isinstance(key, str) and not key.startswith("$") for key in items):
            return items
        return {"$items": [[_encode(k, where, tensors, depth - 1), v] for k, v in items.items()]}
    if isinstance(value, list | tuple):
        inner = depth - (1 if isinstance(value, list) else 2)  # as `_decode` counts
        parts = [_encode(item, f"{where}/{i}", tensors, inner) for i, item in enumerate(value)]
        return parts if isinstance(value, list) else {"$tuple": parts}
    if value is None or isinstance(value, str | int | float):
        return value
    raise RecurlError(f"Cannot save {where}: a {type(value).__name__} is not a tensor or JSON.")


def _decode(value: Any, tensors: dict[str, Tensor], depth: int) -> Any:
    if depth < 0:
        raise ValueError(f"nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, list):
        return [_decode(item, tensors, depth - 1) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return tensors[value["$tensor"]]
    if "$array" in value:
        return tensors[value["$array"]].numpy()
    if "$float" in value:
        return float(value["$float"])
    if "$tuple" in value:
        return tuple(_decode(value["$tuple"], tensors, depth - 1))
    items = value["$items"] if "$items" in value else value.items()
    return {_decode(k, tensors, depth - 1): _decode(v, tensors, depth - 1) for k, v in items}
