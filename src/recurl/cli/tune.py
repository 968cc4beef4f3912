"""Search for good settings, and write them as STUDY/best.json. Those that you give stay fixed.

The same command, or `recurl resume STUDY`, carries on a study that was stopped.
"""

import contextlib
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recurl.cli import experiment
from recurl.cli.flags import Parser
from recurl.cli.terminal import as_word, conclude, import_flags, show_notices
from recurl.errors import RecurlError
from recurl.runs import folder
from recurl.runs.plan import ENV_ARGUMENTS
from recurl.settings.trust import require_imported_cores
from recurl.tuning.plan import MAY_CHANGE, StudyPlan
from recurl.tuning.space import read_space


def main(argv: Sequence[str]) -> int:
    asked = experiment.parse(argv, _parser, StudyPlan, "the study", ["space"])
    if not asked.env:
        raise RecurlError("Name the env on which the trials are scored, as ENV.")
    keywords = {"env": asked.env, "algo": asked.algorithm} | vars(asked.plan) | asked.given
    if "space" in asked.config:
        keywords["space"] = read_space(asked.config["space"], asked.settings_class)
        require_imported_cores(keywords["space"])
    stem = asked.out.with_name(f"{asked.out.name}-study") if not asked.is_named else None
    with folder.numbered(stem) if stem else contextlib.nullcontext(asked.out) as out:
        return _follow(out, keywords, asked.modules, asked.args.ray)


def resume(path: Path, changes: dict[str, Any], modules: list[str], ray: str | None) -> int:
    for name in changes.keys() - {*MAY_CHANGE, *ENV_ARGUMENTS}:
        raise RecurlError(
            f"{name} cannot change in a study, or its scores would not compare. "
            f"These can: {', '.join(MAY_CHANGE)}."
        )
    from recurl.tuning.opening import saved_keywords

    return _follow(path, saved_keywords(path, changes), modules, ray)


def _parser(add_help: bool = True) -> Parser:
    parser = Parser("tune", __doc__, add_help=add_help)
    parser.add_argument("--out", metavar="STUDY", help="the study's folder [under runs/]")
    parser.add_ray("the trials")
    return parser


def _follow(out: Path, keywords: dict[str, Any], modules: list[str], ray: str | None) -> int:
    from recurl.tuning.api import tune

    show_notices()
    try:
        tuned = tune(out=out, ray=ray, allow_import=modules, **keywords)
    except KeyboardInterrupt:
        if not folder.is_study(out):
            raise
        return conclude("Saved the finished trials", out, signal.SIGINT, modules, ray)
    config, flags = out / folder.BEST_CONFIG, import_flags(modules)
    print(f"{tuned}\nWrote {config}")
    print("To train with it:", shlex.join(["recurl", "train", "--config", as_word(config), *flags]))
    print("To see the study:", shlex.join(["recurl", "report", as_word(out), *flags]))
    return 0
