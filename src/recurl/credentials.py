"""Finds keys, passwords and tokens among an env's arguments, so that none is stored or shown.

A value is a credential by the name that it stands under (`api_key`, `password`), at any depth; or
by its form: part of a URL or a connection string, or a token in a known format.
"""

import contextlib
import functools
import itertools
import re
import types
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import numpy as np

MASK = "<credential>"

_MAX_DEPTH = 24
_SHORTEST_IN_TEXT = 4  # characters; a shorter one would match all over a message

# These match a name in the form `lower_case_words`.
_ABOUT_ONE = re.compile(
    r"(^|_)(file|filename|path|dir|folder|env|var|name|type|mode|method|url|uri|len|length|size"
    r"|count|id|ids)$|^(n|num|max|min)_"
    r"|(^|_)(pad|eos|bos|unk|mask|sep|cls|start|end|stop|special|blank|empty|player)_token$"
)
_CERTAIN = re.compile(
    r"pass_?(word|wd|phrase|code)|credential|authori[sz]ation"
    r"|(api|app|access|account|auth|client|consumer|encryption|licen[cs]e|master|private|secret"
    r"|service|signing|ssh|subscription)_?(key|token|secret)"
)
_USUALLY = re.compile(
    r"(^|_)(secret|token|auth|pass|pwd?|creds|cookies?|bearer|jwt|pat|sig|signature)(_\d+)?$|^pin$"
)
_PERHAPS = re.compile(r"(^|_)(keys?|secrets?|tokens?|auth|session|sessionid|appid|login)(_|$)")

_WORDS = re.compile(r"(?:[A-Z]?+[a-z]{1,15}+\d{0,2}+(?:[ _/.]++|$)|\d{1,4}+(?:[ _/.]++|$))++")
_HYPHEN = re.compile(r"(?<=[a-z]{3})-(?=[a-z]{3})")  # between words, as in `object-state`
_TELLING = re.compile(r"key|secret|token|pass|api|live|test", re.IGNORECASE)
_FORMATS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-)(?=[\w-]*[\dA-Z])[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z\d]{16}\b|\bAIza[\w-]{30,}|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|(?<=\b[Bb]earer )[\w.~+/=-]{8,}"
)
_LOGIN = re.compile(  # user:password@host, with a scheme or without; or scheme://token@host
    r"://[^\s:/]*+:(?!\d+/)(\S+)@|://([^\s:/@]{16,}+)@|(?<![^\s'\"=])[\w.-]++:(?!//)(\S+)@(?=\w)"
    r"|\bjdbc:oracle:\w+:\w+/(\S+)@"
)
_URL = re.compile(r"\b(?:http|ws)s?://[^\s?'\"]++")
# As in a webhook's path. Forty hex digits are a commit.
_RANDOM = re.compile(
    r"(?<=[/:])(?![a-f\d]{40}\b)(?=[\w-]*[A-Za-z\d]{20})(?=[\w-]*\d)[\w-]{24,}+(?!\.\w)"
)
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]++)["']?(?:[ \t]*+[=:][ \t]*+|(?<=\w)[ \t]++)""")
_VALUE = re.compile(
    r""""((?:\\.|[^"\\])*+)"|'([^']*+)'|\{([^}]*+)\}|((?:(?:Basic|Bearer|Token) )?[^\s;&'"]++)"""
)


class _Suspicion(IntEnum):
    """What a name says of the values under it."""

    NONE = 0
    PERHAPS = 1  # `key` may be a key of a dict, or one that opens a door
    CERTAIN = 2


class Arguments(dict[str, Any]):
    """Keyword arguments that print without their credentials."""

    def __repr__(self) -> str:
        return repr(masked(dict(self)))


def found_in(value: object) -> list[str]:
    """The credentials in `value`. For an argument's name to count, pass `{name: value}`."""
    found: list[str] = []
    _mask(value, _Suspicion.NONE, found, _MAX_DEPTH, set())
    return found


def masked(value: Any) -> Any:
    """`value` with `MASK` in place of each credential; itself if it has none."""
    return _mask(value, _Suspicion.NONE, [], _MAX_DEPTH, set())


def among(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are or hold a credential."""
    return {name: value for name, value in kwargs.items() if found_in({name: value})}


def missing_from(kwargs: Mapping[str, Any]) -> list[str]:
    """Of arguments that were read from a file, those in which a credential was masked."""
    return [name for name, value in kwargs.items() if _has_mask(value)]


def is_their_name(name: str) -> bool:
    """Whether an argument or a file of this name is for credentials: `key_file`, `secrets`."""
    name = re.sub(r"_(file|filename|path|dir|folder)$", "", _spelled(name))
    return name in ("key", "secrets") or _suspicion(name) == _Suspicion.CERTAIN


def without(secrets: list[str], text: str) -> str:
    """`text` with these credentials masked, also as `repr` and URLs spell them."""
    forms = {
        f for s in secrets for f in (s, repr(s)[1:-1], quote(s, ""), quote_plus(s), unquote(s))
    }
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, MASK) if len(form) >= _SHORTEST_IN_TEXT else text
    return text


@contextlib.contextmanager
def kept_out_of_errors(*arguments: object) -> Iterator[None]:
    """Masks the `arguments`' credentials in any error raised within, and in its causes."""
    try:
        yield
    except Exception as error:
        clean = functools.partial(without, found_in(arguments))
        chain: list[BaseException] = [error]
        for link in chain:
            linked = link.__cause__, link.__context__, *getattr(link, "exceptions", ())
            chain += [other for other in linked if other is not None and other not in chain]
            link.args = tuple(a if clean(str(a)) == str(a) else clean(str(a)) for a in link.args)
            if hasattr(link, "__notes__"):
                link.__notes__ = list(map(clean, link.__notes__))
        if all(clean(str(link)) == str(link) for link in chain):
            raise
        text = clean(f"{type(error).__name__}: {error}")  # an OSError, for one, words itself
        raise RuntimeError(text).with_traceback(error.__traceback__) from None


def _mask(value: Any, suspicion: _Suspicion, found: list[str], depth: int, seen: set[int]) -> Any:
    """Appends to `found`. `seen` has the objects that were already searched in vain."""
    before = len(found)
    if isinstance(value, str | bytes | bytearray):
        text = value if isinstance(value, str) else value.decode("latin-1")
        result: Any = _mask_text(text, suspicion, found)
    elif isinstance(value, int | np.integer):  # the command line reads 123456 as a number
        found += [str(value)] if suspicion == _Suspicion.CERTAIN and value >= 1000 else []
        result = MASK
    elif isinstance(value, float | None) or depth < 0 or (not suspicion and id(value) in seen):
        return value
    else:
        inner = functools.partial(_mask, found=found, depth=depth - 1, seen=seen)
        if isinstance(value, Mapping):
            result = {
                inner(key, _Suspicion.NONE): inner(item, max(suspicion, _suspicion(key)))
                for key, item in value.items()
            }
        elif isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_asdict"):
            items = list(value)
            result = [
                inner(item, max(suspicion, _after(previous, len(items))))
                for previous, item in itertools.pairwise([None, *items])
            ]
            result = tuple(result) if isinstance(value, tuple) else result
        else:
            seen.add(id(value))
            _mask(_contents(value), suspicion, found, depth - 6, seen)
            result = MASK
            if len(found) > before:
                seen.remove(id(value))
    return result if len(found) > before else value


def _contents(value: Any) -> Any:
    """Of an array of texts, or of an object such as a dataclass or a client."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "USO" else None
    if isinstance(value, functools.partial):
        return value.args, value.keywords
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if type(value).__module__.startswith("pandas") and getattr(value, "ndim", 0) == 1:
        return dict(value.items()) if hasattr(value, "items") and value.dtype.kind == "O" else None
    return None if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", None)


def _after(previous: object, length: int) -> _Suspicion:
    """In a list, an item may be named by the one before: a flag, or the first of a pair."""
    if not isinstance(previous, str) or not re.fullmatch(r"[\w-]{1,40}", previous):
        return _Suspicion.NONE
    if previous.startswith("-") or (length == 2 and _CERTAIN.search(_spelled(previous))):
        return _suspicion(previous)
    return min(_suspicion(previous), _Suspicion.PERHAPS) if length == 2 else _Suspicion.NONE


def _mask_text(text: str, suspicion: _Suspicion, found: list[str]) -> str:
    spans = [match.span() for match in _FORMATS.finditer(text)]
    if "@" in text:
        spans += [match.span(match.lastindex or 0) for match in _LOGIN.finditer(text)]
    for url in _URL.finditer(text):
        spans += [match.span() for match in _RANDOM.finditer(text, *url.span())]
    for name in _ASSIGNED.finditer(text):
        is_named = name[1].startswith("--") or name[0].rstrip()[-1] in "=:"
        if is_named and (value := _VALUE.match(text, name.end())):
            span = value.span(value.lastindex or 0)
            spans += [span] if _is_one(text[slice(*span)], _suspicion(name[1])) else []
    if _is_one(text, suspicion):
        spans.append((0, len(text)))
    pieces, done = [], 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if MASK not in text[start:end]:
            found.append(text[start:end])
            pieces += [text[done:start], MASK] if start >= done else []
            done = max(done, end)
    return "".join([*pieces, text[done:]])


def _is_one(text: str, suspicion: _Suspicion) -> bool:
    if suspicion == _Suspicion.PERHAPS:
        words = _HYPHEN.sub("_", text) if not _TELLING.search(text) else text
        return len(text) >= 8 and not _WORDS.fullmatch(words)
    return suspicion == _Suspicion.CERTAIN and text.strip(". ").lower() not in ("", "none")


@functools.lru_cache(1024)
def _suspicion(name: object) -> _Suspicion:
    if not isinstance(name, str) or _ABOUT_ONE.search(name := _spelled(name)):
        return _Suspicion.NONE
    if _CERTAIN.search(name) or _USUALLY.search(name):
        return _Suspicion.CERTAIN
    return _Suspicion.PERHAPS if _PERHAPS.search(name) else _Suspicion.NONE


def _spelled(name: str) -> str:
    """`X-Api-Key` and `xApiKey` as `x_api_key`."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()


def _has_mask(value: object) -> bool:
    if isinstance(value, Mapping):
        return _has_mask([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_has_mask, value))
    return isinstance(value, str) and MASK in value
