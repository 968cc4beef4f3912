"""A tree of tensors and plain values on disk, as JSON plus safetensors. Nothing is pickled.

`NAME.json` names the tensor file and holds the checksums of both. It is replaced last, in one
rename, so a reader finds the old pair or the new pair, whenever the writer is stopped.
"""

import contextlib
import hashlib
import io
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from recurl.errors import RecurlError
from recurl.storage.files import commit, write_atomically, writing

FORMAT_VERSION = 1
MAX_JSON_BYTES = 16 * 2**20
MAX_DEPTH = 100
_LARGE = 64 * 2**20  # bytes; more than this is not copied in memory on its way to or from the disk
_MISREADINGS = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError


class DamagedFile(RecurlError):
    """A file is cut short, altered, or not what its name says."""

    def __init__(self, file: Path | str, reason: str) -> None:
        self.cause = f"{file} is damaged: {reason}."
        super().__init__(f"{self.cause} Restore the folder from a copy.")


def write(path: Path, tree: dict[str, Any]) -> None:
    """Saves `tree`: nested dicts, lists and tuples of tensors, arrays, text, numbers and None."""
    tensors: dict[str, Tensor] = {}
    content = _encode(tree, "", tensors)
    partial = path.with_name(f"{path.stem}-{'0' * 16}.safetensors.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            digest = _write_tensors(partial, tensors)
            document = {
                "format_version": FORMAT_VERSION,
                "tensors_sha256": digest,
                "content": content,
            }
            text = json.dumps(document | {"sha256": _digest(document)}, indent=1).encode()
            if len(text) > MAX_JSON_BYTES:
                raise RecurlError(f"Cannot save {path}: it passes {MAX_JSON_BYTES:,} bytes.")
            commit(partial, tensor_path := _tensor_path(path, digest))
        finally:
            partial.unlink(missing_ok=True)
        write_atomically(path, text)
    ours = re.compile(re.escape(path.stem) + r"-[0-9a-f]{16}\.safetensors(\.\d+\.partial)?")
    for other in path.parent.iterdir():
        if other != tensor_path and ours.fullmatch(other.name):
            with contextlib.suppress(OSError):
                other.unlink()


def read(path: Path) -> dict[str, Any]:
    """The tree that `write` saved; `DamagedFile` unless it is whole."""
    document = _read_document(path)
    tensor_path = _tensor_path(path, document["tensors_sha256"])
    try:
        with _opened(tensor_path) as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != document["tensors_sha256"]:
                raise DamagedFile(tensor_path, "its checksum is wrong")
            is_large = file.tell() > _LARGE
            file.seek(0)
            tensors = load_file(tensor_path) if is_large else load(file.read())
    except OSError as error:
        if _read_document(path) != document:  # a writer has replaced the pair meanwhile
            return read(path)
        raise DamagedFile(tensor_path, f"it cannot be read ({error.strerror})") from error
    except (SafetensorError, KeyError) as error:
        raise DamagedFile(tensor_path, f"it is not a safetensors file ({error})") from error
    with well_formed(path):
        return dict(_decode(document["content"], tensors, MAX_DEPTH).items())


def pack(tree: Any) -> bytes:
    """`tree` as bytes for another process, which will `unpack` them."""
    tensors: dict[str, Tensor] = {}
    return json.dumps(_encode(tree, "", tensors)).encode() + b"\n" + save(tensors)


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
    except _MISREADINGS as error:
        raise DamagedFile(path, f"its content is malformed ({error!r:.200})") from error


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum."""
    if sum(tensor.nbytes for tensor in tensors.values()) <= _LARGE:
        path.write_bytes(save(tensors))
    else:
        try:
            save_file(tensors, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def _encode(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """What JSON lacks becomes an object with one key: $tensor, $array, $float, $tuple, $items."""
    if isinstance(value, np.ndarray):
        return {"$array": _encode(torch.from_numpy(value.copy()), where, tensors)["$tensor"]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, Tensor):
        name = where if where not in tensors else f"{where}#{len(tensors)}"
        value = value.detach().cpu().contiguous()
        start = value.untyped_storage().data_ptr()
        is_own = value.nbytes == value.untyped_storage().nbytes() > _LARGE // 16 and all(
            other.untyped_storage().data_ptr() != start for other in tensors.values()
        )
        tensors[name] = value if is_own else value.clone()  # safetensors refuses shared memory
        return {"$tensor": name}
    if isinstance(value, dict):
        items = {k: _encode(v, f"{where}/{k}".lstrip("/"), tensors) for k, v in value.items()}
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
        return items if is_plain else {"$items": [list(item) for item in items.items()]}
    if isinstance(value, list | tuple):
        parts = [_encode(item, f"{where}/{index}", tensors) for index, item in enumerate(value)]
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
    return {key: _decode(item, tensors, depth - 1) for key, item in items}
