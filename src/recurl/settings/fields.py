"""Declares a setting, and turns what a user passed or typed into its value."""

import ast
import dataclasses
import functools
import inspect
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from recurl import credentials
from recurl.errors import RecurlError, unknown

T = TypeVar("T")
Names = tuple[str, ...]

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNSET: Any = object()


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a setting is for, which values it takes, and when it may change."""

    help: str = ""
    least: float | None = None
    above: float | None = None
    most: float | None = None
    choices: Sequence[str] = ()
    words: Sequence[str] = ()  # that may stand in place of a number
    importable: bool = False  # `module:Name` may stand in place of a choice
    refers: bool = False  # to a path, or to a Python object, of which only a label is kept
    fixed: Literal["weights", "agent", "replay"] | None = None
    inherited: bool = False  # by an agent that is warm-started: the policy depends on it
    when_absent: Any = _UNSET  # what a file from before this setting means

    def overriding(self, base: "Rule") -> "Rule":
        """New limits or help leave a setting as fixed as it was."""
        return dataclasses.replace(
            self,
            fixed=self.fixed or base.fixed,
            inherited=self.inherited or base.inherited,
            when_absent=base.when_absent if self.when_absent is _UNSET else self.when_absent,
        )


class Recorded(str):
    """The value that a setting which `refers` had when the agent was first made."""


def is_label(value: object) -> bool:
    """Whether `value` stands for a Python object."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def setting(default: T, help: str, **limits: Any) -> T:
    """A dataclass field with its help text, and limits `least`, `above`, `most` or `choices`.

    A setting may change at any time, unless it is `fixed`: "weights" if it shapes or initialises
    them, "agent" if it is read once, so that only `recurl.load` can change it, "replay" if
    the stored steps depend on it too. `when_absent` is the value for agents that were saved before
    the setting existed, if that is not the default.
    """
    metadata = {"rule": Rule(help, **limits)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return dataclasses.field(default=default, metadata=metadata)


def describe(settings_class: type) -> dict[str, tuple[Any, Rule]]:
    """Each setting's type and rule. A subclass that only changes a default keeps the rule."""
    return _described(settings_class)


@functools.cache
def _described(settings_class: Any) -> dict[str, tuple[Any, Rule]]:
    rules: dict[str, Rule] = {}
    for base in filter(dataclasses.is_dataclass, reversed(settings_class.__mro__)):
        for field in dataclasses.fields(base):
            if rule := field.metadata.get("rule"):
                rules[field.name] = rule.overriding(rules.get(field.name, rule))
    hints = typing.get_type_hints(settings_class)
    fields = dataclasses.fields(settings_class)
    for field in fields:  # a subclass may have given the name a meaning of its own
        rule = rules.get(field.name, Rule())
        if rule.choices and not rule.importable and field.default not in (None, *rule.choices):
            rules[field.name] = dataclasses.replace(rule, choices=())
    return {field.name: (hints[field.name], rules.get(field.name, Rule())) for field in fields}


def fixed_with(settings_class: type, *what: str) -> set[str]:
    """The names of the settings that are `fixed` in one of these ways."""
    return {name for name, (_, rule) in describe(settings_class).items() if rule.fixed in what}


def when_absent(settings_class: type) -> dict[str, Any]:
    """What older files mean by leaving settings out, where that is not today's default."""
    rules = {name: rule for name, (_, rule) in describe(settings_class).items()}
    return {k: rule.when_absent for k, rule in rules.items() if rule.when_absent is not _UNSET}


def descendants(cls: type[T]) -> list[type[T]]:
    """Its subclasses, and theirs, as far as the program has defined them."""
    return [found for child in cls.__subclasses__() for found in (child, *descendants(child))]


def keywords(settings_class: type) -> inspect.Signature:
    """An agent's signature, for `help` and editors: `env`, then every setting."""
    env = inspect.Parameter("env", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return inspect.Signature([env, *inspect.signature(settings_class).parameters.values()])


def kinds(hint: Any) -> list[Any]:
    """The plain types that an annotation allows: `tuple[int, ...] | None` -> tuple, NoneType."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    allowed = hint.__args__ if is_union else [hint]
    return [kind if kind == Names else typing.get_origin(kind) or kind for kind in allowed]


def convert(name: str, value: Any, hint: Any, rule: Rule) -> Any:
    """`value`, or the text of one, as type `hint`; an error if it is not one or breaks `rule`."""
    allowed = kinds(hint)
    says_none = isinstance(value, str) and value.strip().lower() == "none"
    is_none = value is None or (says_none and "none" not in rule.choices)
    if (is_none and type(None) in allowed) or (callable(value) and Callable in allowed):
        return None if is_none else value
    if rule.refers and not isinstance(value, str):
        name = getattr(value, "__name__", type(value).__name__).strip("<>")
        return os.fspath(value) if isinstance(value, os.PathLike) else f"<{name}>"
    if isinstance(value, str) and value.strip().lower() in rule.words:
        return value.strip().lower()
    if allowed[0] not in _READERS:
        return value
    expected, read = _READERS[allowed[0]]
    try:
        result = read(value)
    except (TypeError, ValueError, KeyError, OverflowError):
        expected = f"one of the names {', '.join(rule.choices)}" if rule.choices else expected
        expected = " or ".join([expected, *rule.words])
        shown = f"{credentials.masked(value)!r:.80}"
        raise RecurlError(f"{name} must be {expected}, not {shown}.{_hint(value)}") from None
    if rule.importable and ":" in result:
        return result.strip()
    if rule.choices:
        result = result.strip().lower()
        if result not in rule.choices:
            raise unknown(name, value, rule.choices)
    for number in result if isinstance(result, tuple) else [result]:
        _check_range(name, number, rule)
    return result


def convert_fields(settings: object) -> None:
    """Converts and checks every field of a frozen dataclass, in place."""
    for name, (hint, rule) in describe(type(settings)).items():
        object.__setattr__(settings, name, convert(name, getattr(settings, name), hint, rule))


def _hint(value: Any) -> str:
    """Other libraries write a schedule as a function, or as `lin_3e-4`."""
    is_schedule = inspect.isfunction(value) or (isinstance(value, str) and value[:4] == "lin_")
    hint = " For a schedule, give its first value, and a setting like learning_rate_schedule."
    return hint if is_schedule else ""


def _check_range(name: str, number: Any, rule: Rule) -> None:
    if rule.least is not None and number < rule.least:
        raise RecurlError(f"{name} must be at least {rule.least:g}, not {number}.")
    if rule.above is not None and number <= rule.above:
        raise RecurlError(f"{name} must be above {rule.above:g}, not {number}.")
    if rule.most is not None and number > rule.most:
        raise RecurlError(f"{name} must be at most {rule.most:.10g}, not {number}.")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise ValueError
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def _truth(value: Any) -> bool:
    if isinstance(value, bool | np.bool_ | int) and value in (0, 1):
        return bool(value)
    return {**_WORDS, "1": True, "0": False}[_text(value).strip().lower()]


def _text(value: Any) -> str:
    if not isinstance(value, str) and type(value).__name__ != "device":  # a torch.device
        raise TypeError
    return str(value)


def _sizes(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.strip("()[] ").replace(",", " ").split()
    return tuple(map(_whole, [value] if isinstance(value, numbers.Real) else value))


def _names(value: Any) -> Names:
    words = value.split(",") if isinstance(value, str) else map(_text, value)
    names = dict.fromkeys(word.strip() for word in words if word.strip())
    return tuple(sorted(names) if isinstance(value, set) else names)


def _pairs(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        pairs = {_text(key): item for key, item in value.items()}
    else:
        words = value.split() if isinstance(value, str) else value
        pairs = {k: _literal(text) for k, text in (_text(word).split("=", 1) for word in words)}
    return credentials.Arguments(pairs) if credentials.found_in(pairs) else pairs


def _literal(text: str) -> Any:
    """A number, truth value, None or list if `text` spells one; otherwise the text itself."""
    if text.lower() in ("true", "false", "none"):
        text = text.capitalize()
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _never(value: Any) -> Any:
    raise TypeError


_READERS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    int: ("a whole number", _whole),
    float: ("a finite number", _number),
    bool: ("true or false", _truth),
    str: ("a name", _text),
    tuple: ("a list of whole numbers", _sizes),
    Names: ("a list of names", _names),
    dict: ("a dict, or key=value pairs", _pairs),
    Callable: ("a torch module, passed from Python", _never),
}
