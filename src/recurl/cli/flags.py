"""Parsing that the commands share. Values stay text here; `settings.fields` converts them."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from recurl.errors import RecurlError, unknown
from recurl.settings import BY_ALGORITHM
from recurl.settings.common import SYNONYMS
from recurl.settings.fields import Names, Rule, convert, describe, kinds


class Parser(argparse.ArgumentParser):
    """Takes `--a_b` for `--a-b`, and answers a bad call with one line that suggests a flag."""

    def __init__(self, command: str, description: str | None, **options: Any) -> None:
        prog = f"recurl {command}"
        super().__init__(prog, description=description, allow_abbrev=False, **options)
        self._takes: dict[str, Callable[[str], bool]] = {}  # of flags whose values are not counted

    def error(self, message: str) -> NoReturn:
        raise RecurlError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        words = [_with_dashes(word) for word in argv]
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag != "--" and flag not in self._option_string_actions:
                self._refuse(flag)
        return self.parse_args(self._with_operands_apart(words))

    def parse_known(self, argv: Sequence[str]) -> argparse.Namespace:
        """Only the flags added so far, for when these decide what the others are."""
        words = [_with_dashes(word) for word in argv]
        return self.parse_known_args(self._with_operands_apart(words))[0]

    def add_number(
        self, flag: str, kind: type, help: str, default: Any = None, **limits: Any
    ) -> None:
        """A flag that takes `1e6` and `1_000_000` alike."""

        def read(text: str) -> Any:
            try:
                return convert("it", text, kind, Rule(**limits))
            except RecurlError as error:
                raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None

        self.add_argument(flag, type=read, default=default, metavar="N", help=help)

    def add_list(self, flag: str, takes: Callable[[str], bool], **options: Any) -> None:
        """A flag with one value or more. A later word that it does not take is an ENV or RUN."""
        self.add_argument(flag, nargs="+", **options)
        self._takes[flag] = takes

    def add_settings(self, settings_class: type[Any], title: str | None) -> list[str]:
        """A flag for each setting, absent from the result unless given; returns their names.

        Without a `title`, the help does not list them.
        """
        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        defaults, names = dataclasses.asdict(settings_class()) if title else {}, []
        for name, (hint, rule) in describe(settings_class).items():
            kind, flag = kinds(hint)[0], name.replace("_", "-")
            if kind is Callable or f"--{flag}" in self._option_string_actions:
                continue
            choices = f": {', '.join(rule.choices)}" if rule.choices else ""
            is_unset = defaults.get(name) is None and "none" in rule.choices
            default = "" if is_unset else f" [{_shown(defaults.get(name))}]"
            help = f"{rule.help}{choices}{default}".replace("%", "%%")
            help = help if title else argparse.SUPPRESS
            group.add_argument(f"--{flag}", help=help, **_SHAPES.get(kind, {"metavar": "V"}))
            if kind in _TAKES:
                self._takes[f"--{flag}"] = _TAKES[kind]
            if kind is bool:
                hidden = argparse.SUPPRESS
                group.add_argument(f"--no-{flag}", dest=name, action="store_false", help=hidden)
            names.append(name)
        return names

    def add_run_flags(self, *, best: bool = False) -> None:
        """The flags of every command that opens a run; with `best`, of those that pick an agent."""
        if best:
            self.add_argument(
                "--best", action="store_true", help="the run's best agent, not its latest"
            )
            self.add_argument("--device", help="a torch device, in place of the saved one")
        help = "replace these of the saved arguments, or give a credential again"
        self.add_list("--env-kwargs", is_pair, action="extend", metavar="KEY=VALUE", help=help)
        self.add_argument("--env", help="use this env in place of the saved one")
        self.add_allow_import("import this module, which defines the run's env or algorithm")

    def add_ray(self, what: str) -> None:
        help = f"run {what} on this Ray cluster: HOST:PORT, or auto"
        self.add_argument("--ray", metavar="ADDRESS", help=help)

    def add_allow_import(self, help: str) -> None:
        self.add_list(
            "--allow-import", _is_module, action="extend", default=[], metavar="MODULE", help=help
        )

    def _refuse(self, flag: str) -> NoReturn:
        is_setting = any(flag[2:].replace("-", "_") in describe(s) for s in BY_ALGORITHM.values())
        if flag == "--encoder":
            self.error("An encoder is a module, and is passed from Python")
        if is_setting and self.prog not in ("recurl train", "recurl tune"):
            self.error(f"{flag} is a setting, which only `recurl train`, `resume` and `tune` take")
        if is_setting and flag not in _FLAG_SYNONYMS:
            self.error(f"{flag} is not a setting of this algorithm")
        flags = [name for name in self._option_string_actions if name[:5] != "--no-"]
        raise unknown("flag", flag, flags, _FLAG_SYNONYMS)

    def _with_operands_apart(self, words: list[str]) -> list[str]:
        """Moves behind `--` an ENV or RUN that argparse would give to the flag before it."""
        if "--" in words or not (words and words[0].startswith("-")):
            return words
        kept, operands = [], []
        for before, word in pairwise(["", *words]):
            is_required = getattr(self._option_string_actions.get(before), "nargs", None) == "+"
            if word.startswith("-"):
                takes = self._takes.get(word)
            elif takes and not is_required and not takes(word):
                operands.append(word)
                continue
            kept.append(word)
        return [*kept, "--", *operands] if operands else words


def is_pair(word: str) -> bool:
    return "=" in word


def is_numbers(word: str) -> bool:
    return word.lower() == "none" or not word.strip("0123456789eE+-._,()[] ")


def _is_truth(word: str) -> bool:
    try:
        convert("it", word, bool | None, Rule())
    except RecurlError:
        return False
    return True


def _is_module(word: str) -> bool:
    is_run = os.path.isdir(word) and not any(Path(word).glob("*.py"))
    return all(part.isidentifier() for part in word.split(".")) and not is_run


def _is_name(word: str) -> bool:
    return ":" not in word and not re.search(r"-v\d+$", word) and not os.path.isdir(word)


class _Names(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, ",".join([getattr(namespace, self.dest, ""), *words]))


class _Sizes(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(words))


_SHAPES: dict[Any, dict[str, Any]] = {
    bool: {"nargs": "?", "const": True, "metavar": "true|false"},
    tuple: {"nargs": "*", "action": _Sizes, "metavar": "N"},
    Names: {"nargs": "*", "action": _Names, "metavar": "NAME"},
    dict: {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"},
}
_TAKES: dict[Any, Callable[[str], bool]] = {
    bool: _is_truth,
    tuple: is_numbers,
    Names: _is_name,
    dict: is_pair,
}
_FLAG_SYNONYMS = {
    f"--{theirs}".replace("_", "-"): ours if " " in ours else f"--{ours}".replace("_", "-")
    for theirs, ours in SYNONYMS.items()
}


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else word


def _shown(value: Any) -> str:
    words = map(str, value) if isinstance(value, tuple | dict) else [str(value)]
    return " ".join(words).lower() or "empty"
