"""Fills a page's `<!-- generated: NAME -->` with what the source declares."""

import contextlib
import dataclasses
import html
import io
import os
import re
from unittest import mock

from recurl import cli
from recurl.runs.plan import Plan
from recurl.settings import ALGORITHMS, BY_ALGORITHM, Settings
from recurl.settings.fields import describe
from recurl.tuning.plan import StudyPlan


def filled_in(markdown):
    parts = {"agents": _agents, "settings": _settings, "commands": _commands}
    return re.sub(r"<!-- generated: (\w+) -->", lambda marker: parts[marker[1]](), markdown)


def _agents():
    return "\n\n".join(
        f"::: recurl.{_class_name(name)}\n"
        "    options: {members: false, merge_init_into_class: false}\n\n"
        f"[Its settings](settings.md#{name}). On the command line: `--algo {name}`."
        for name in ALGORITHMS
    )


def _settings():
    common = _rows(Settings)
    sections = {"Every algorithm": common}
    for name, settings_class in BY_ALGORITHM.items():
        sections[_class_name(name)] = [row for row in _rows(settings_class) if row not in common]
    sections["A run"] = _rows(Plan)
    sections["A study"] = _rows(StudyPlan)
    header = "| Setting | Default | Meaning | Values |\n|---|---|---|---|\n"
    return "\n\n".join(f"## {name}\n\n{header}{''.join(rows)}" for name, rows in sections.items())


def _rows(settings_class):
    defaults = dataclasses.asdict(settings_class())
    return [
        f"| `{name}` | `{defaults[name]!r}` | {html.escape(rule.help)} | {_values(rule)} |\n"
        for name, (_, rule) in describe(settings_class).items()
    ]


def _values(rule):
    bounds = {"≥": rule.least, "&gt;": rule.above, "≤": rule.most}
    limits = [f"{sign}&nbsp;{bound}" for sign, bound in bounds.items() if bound is not None]
    return ", ".join([*limits, *(f"`{choice}`" for choice in rule.choices)])


def _class_name(algorithm):
    return ALGORITHMS[algorithm].name


def _commands():
    return "\n\n".join(f"## recurl {name}\n\n```text\n{_help(name)}```" for name in cli.COMMANDS)


def _help(command):
    with (
        mock.patch.dict(os.environ, COLUMNS="82", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        cli.main([command, "--help"])
    return printed.getvalue().partition("\nsettings of ")[0]  # these have a page of their own
