"""`recurl audit`: measure where gradient, state and reward go."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from recurl.cli.flags import Parser
from recurl.cli.terminal import env_for, open_agent
from recurl.errors import RecurlError
from recurl.storage.files import require_writable, writing

if TYPE_CHECKING:
    from recurl.auditing import Report

STATUS = {"clean": 0, "faulty": 1, "unchecked": 3}


def main(argv: Sequence[str]) -> int:
    argv = list(argv)
    split = argv.index("--") if "--" in argv else len(argv)
    flags, script_args = _parser().parse(argv[:split]), argv[split + 1 :]
    if not flags.target.exists():
        raise RecurlError(f"There is no script or run at {flags.target}.")
    # Settled now: the script may change directory, and may take a minute.
    json_file, html_file = (path and path.absolute() for path in (flags.json, flags.html))
    files = [path for path in (json_file, html_file) if path]
    for path in files:
        require_writable(path, or_stream=True)

    with contextlib.ExitStack() as stack:
        if any(map(_is_stdout, files)):  # so that a pipe gets the file alone
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        report = _audit(flags, script_args)
        stack.callback(_show, report)  # also if a file cannot be written
        if json_file:
            _write(json_file, json.dumps(report.to_dict(), indent=1) + "\n")
        if html_file:
            _write(html_file, report.to_html())
    return STATUS[report.verdict]


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def _write(path: Path, text: str) -> None:
    with writing(path):
        path.write_text(text, "utf-8", "replace")  # in place, as it may be a stream


def _show(report: "Report") -> None:
    from rich.console import Console

    from recurl.auditing.terminal import render

    Console().print(render(report))


def _audit(flags: argparse.Namespace, script_args: list[str]) -> "Report":
    if flags.target.is_dir():
        return _audit_run(flags, script_args)
    if flags.env or flags.env_kwargs or flags.allow_import or flags.best:
        raise RecurlError("--env, --env-kwargs, --allow-import and --best are for a saved run.")
    try:
        compile(flags.target.read_bytes(), flags.target, "exec")
    except (SyntaxError, ValueError, OSError) as error:
        raise RecurlError(
            f"{flags.target} is no run folder and no Python script: {error}."
        ) from error

    from recurl.auditing.script import audit_in_this_process, audit_script
    from recurl.auditing.session import Limits

    limits = Limits(flags.updates, flags.episodes, flags.seconds, flags.trial_episodes, flags.only)
    audit = audit_in_this_process if flags.no_sandbox else audit_script
    return audit(flags.target, script_args, limits, flags.cell)


def _audit_run(flags: argparse.Namespace, script_args: list[str]) -> "Report":
    if script_args or flags.cell or flags.trial_episodes > 1:
        raise RecurlError(
            "--cell, --trial-episodes and arguments after -- are for a script, not a run."
        )

    from recurl.auditing import audit
    from recurl.auditing.compiled import kernel_cache
    from recurl.auditing.sandbox import process

    def open_and_audit(sandbox: bool) -> "Report":
        agent = open_agent(flags.target, flags)
        limits = {name: getattr(flags, name) for name in ("updates", "episodes", "seconds", "only")}
        return audit(agent, env_for(agent, flags), **limits, sandbox=sandbox)

    if flags.allow_import and not flags.no_sandbox:  # the import itself may write
        report = process.run(lambda: open_and_audit(False), flags.seconds, but=kernel_cache())
    else:
        report = open_and_audit(not flags.no_sandbox)
    report.target = f"{flags.target} ({report.target})"
    return report


def _parser() -> Parser:
    parser = Parser(
        "audit",
        "Measure where gradient, state and reward go, in a saved run or in any PyTorch script. "
        "Your code runs in a sandbox, and leaves every file as it was.",
    )
    parser.usage = "%(prog)s TARGET [options] [-- SCRIPT ARGS]"
    parser.epilog = "Exit status: 0 clean, 1 faulty, 2 bad call, 3 unchecked."
    add, number = parser.add_argument, parser.add_number
    add("target", type=Path, metavar="TARGET", help="a training script, or a run folder")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--html", type=Path, metavar="FILE", help="write the report as a self-contained page")
    add("--cell", action="append", default=[], metavar="CLASS", help="a hand-written cell")
    add("--only", choices=["state"], help="check state and gradient, and follow no rewards")
    add("--no-sandbox", action="store_true", help="let your code work on the real files")
    number("--trial-episodes", int, "memory is meant to last N episodes [1]", 1, least=1)
    number("--updates", int, "how many to see [20]", 20, least=1)
    number("--episodes", int, "how many episode ends to see [10]", 10, least=1)
    number("--seconds", float, "the time limit [120]", 120.0, least=0.1)
    parser.add_run_flags(best=True)
    return parser
