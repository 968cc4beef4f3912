"""Write one self-contained page that shows and compares runs, or the trials of a study.

With several runs, its statistics also go into a folder beside the page, as tables and figures.
"""

import argparse
import functools
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from recurl.cli.flags import Parser, is_pair
from recurl.cli.terminal import env_for, open_agent
from recurl.errors import RecurlError
from recurl.reporting import results
from recurl.reporting.comparison import compare
from recurl.reporting.groups import Record, read_groups
from recurl.reporting.page import page
from recurl.runs import folder
from recurl.settings.fields import Rule, convert
from recurl.storage.files import require_writable, write_atomically, writing
from recurl.wording import counted


def main(argv: Sequence[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="or a folder of runs, or a study"
    )
    parser.add_argument(
        "--out", "-o", metavar="FILE", type=Path, help="[RUN/report.html; for several, report.html]"
    )
    parser.add_argument("--no-audit", action="store_true", help="quicker: draw no gradient map")
    parser.add_argument("--metric", help="the score to compare [eval_return, or else return]")
    parser.add_list(
        "--score-range",
        is_pair,
        action="extend",
        default=[],
        metavar="ENV=LOW,HIGH",
        help="what counts as 0 and 1 when tasks are pooled [the lowest and highest seen]",
    )
    parser.add_run_flags()
    args = parser.parse(argv)
    groups = read_groups(path for path in args.runs if not folder.is_study(path))
    comparisons = compare(groups, args.metric, dict(map(_score_range, args.score_range)))
    sections = ""
    for path in filter(folder.is_study, args.runs):
        from recurl.reporting import study
        from recurl.tuning.study import Study

        found = Study.read(path)
        sections += study.section(found)
        groups += study.groups(found)
    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    require_writable(out)
    gradients = None if args.no_audit else functools.partial(_gradients, args)
    _write(out, page(groups, gradients, sections, results.section(comparisons)))
    if not comparisons:
        print(f"Wrote {out}")
        return 0
    beside, files = out.with_name(f"{out.stem}-files"), results.files(comparisons)
    with writing(beside):
        beside.mkdir(exist_ok=True)
        for old in beside.iterdir():  # of an earlier report, whose tasks may have been others
            if results.FILES.fullmatch(old.name) and old.name not in files:
                old.unlink()
    for name, text in files.items():
        _write(beside / name, text)
    print(f"{results.summary(comparisons)}\n\nWrote {out}, and tables and figures in {beside}")
    return 0


def _write(path: Path, text: str) -> None:
    with writing(path):
        write_atomically(path, text.encode(errors="replace"))


def _score_range(word: str) -> tuple[str, tuple[float, float]]:
    name, _, text = word.rpartition("=")
    numbers = [convert("--score-range", part, float, Rule()) for part in text.split(",")]
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise RecurlError(f"--score-range takes ENV=LOW,HIGH with LOW below HIGH, not {word!r}.")
    return name, (numbers[0], numbers[1])


def _gradients(args: argparse.Namespace, record: Record) -> str:
    """A short audit of the run's latest agent. If that cannot be done, the page says why."""
    from recurl.auditing import audit
    from recurl.auditing.page import fragment

    try:
        agent = open_agent(record.path, args)
        report = audit(agent, env_for(agent, args), updates=2, episodes=2, seconds=20, only="state")
    except RecurlError as error:
        print(f"No gradient map for {record.path}: {error}", file=sys.stderr)
        return f"<p>No gradient map: {escape(str(error))}</p>"
    words = [f"A short audit of the state in a copy of the agent says: {report.verdict}."]
    if report.gradient_reach:
        words.append(f"One loss reaches {counted(report.gradient_reach, 'step')}.")
    words += [finding.message for finding in report.faults] + report.unchecked
    picture = fragment(report.gradient_map) if report.gradient_map else ""
    return f"<p>{escape(' '.join(words))}</p>{picture}"
