"""Reads a config file, as people type one, into a flat dict. Values are converted elsewhere."""

import io
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from recurl.errors import RecurlError

MAX_BYTES = 64 * 2**10
MAX_DEPTH = 20
MAX_VALUES = 100_000  # after YAML's aliases are expanded

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH}"
# A string, which stays; or a comment, a trailing comma or a digit separator, which JSON lacks.
# JSON5 has no digit separators, and silently drops the backslashes of "C:\data".
_LOOSE_JSON = re.compile(r'("(?:\\.|[^"\\])*+"?)|//.*|,(?=(?:\s|//.*+)*+[}\]])|(?<=\d)_(?=\d)')
_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?\d+(?:_\d+)*")
_TRUTHS = {
    spelling(word): word in ("yes", "on")
    for word in ("yes", "on", "no", "off")
    for spelling in (str.lower, str.title, str.upper)
}
_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\])*+"|'[^']*+')[ \t]*+){100}""")


def read_config(path: Path) -> dict[str, Any]:
    """The keys, in lower case and with underscores, and their values."""
    if path.suffix.lower() not in _PARSERS:
        raise RecurlError(f"The config {path} must end in {', '.join(_PARSERS)}.")
    try:
        text = _read_text(path)
        content = _PARSERS[path.suffix.lower()](text) if text.strip() else None
        _check_limits(content)
        if not isinstance(content, dict | None):
            raise ValueError("it must hold keys with values, such as `hidden_size: 64`")
        config = _unique((_spelling(key).lower(), value) for key, value in (content or {}).items())
        for key in "env_kwargs", "eval_env_kwargs":
            if isinstance(kwargs := config.get(key), dict):
                config[key] = _unique((_spelling(k), value) for k, value in kwargs.items())
    except RecursionError:
        raise RecurlError(f"Cannot read the config {path}: {_TOO_DEEP}.") from None
    except UnicodeError as error:
        raise RecurlError(f"Cannot read the config {path}: {error}. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RecurlError(f"Cannot read the config {path}: {cause}.") from error
    return config


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is given twice")
        result[key] = value
    return result


def _spelling(key: object) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    return text.replace("\N{NO-BREAK SPACE}", " ")


def _check_limits(content: Any) -> None:
    pending = [(content, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]
        elif not isinstance(value, str | int | float | None):
            raise ValueError(f"{value!s:.40} is not a number, truth value or text; quote it")
    raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")


def _json(text: str) -> Any:
    return json.loads(_LOOSE_JSON.sub(r"\1", text), object_pairs_hook=_unique)


def _toml(text: str) -> Any:
    if _DOTTED_KEY.search(text):  # tomllib would take quadratic time and memory
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:  # it gives the place, but not the key
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        cause = str(error).replace("Cannot overwrite a value", "a key is given twice")
        raise ValueError(f"{cause}: {line.strip()!r:.80}") from None


def _yaml(text: str) -> Any:
    """YAML 1.2, in which `3e-4` is a number; but `yes` and `no` are truth values."""
    from ruamel.yaml import YAML, SafeConstructor, YAMLError

    class Plain(SafeConstructor):
        def flatten_mapping(self, node: Any) -> None:
            """No `<<` is merged: a few lines of those can fill the memory."""

        def construct_text(self, node: Any) -> Any:
            return node.value if node.style else _TRUTHS.get(node.value, node.value)

        def construct_decimal(self, node: Any) -> Any:
            return int(node.value) if _DECIMAL.fullmatch(node.value) else node.value

    for tag in "str", "timestamp", "value":
        Plain.add_constructor(f"{_TAG}{tag}", Plain.construct_text)
    Plain.add_constructor(f"{_TAG}int", Plain.construct_decimal)  # "0x1f" may be an address
    Plain.add_constructor(f"{_TAG}python/tuple", Plain.construct_yaml_seq)  # as Python dumps sizes
    reader = YAML(typ="safe", pure=True)
    reader.Constructor, reader.max_depth = Plain, 2 * MAX_DEPTH
    try:
        return reader.load(text)
    except (YAMLError, LookupError, AttributeError, TypeError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error)
        problem = re.split(r"\n| with value |, if necessary", problem)[0]  # a value may be secret
        place = f" in line {mark.line + 1}" if mark else ""
        hint = "; use spaces, not a tab" if "'\\t'" in problem else ""
        raise ValueError(problem + place + hint) from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
}
