"""Write one self-contained page that shows and compares runs, or the trials of a study."""

import argparse
import functools
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from recurl.cli.flags import Parser
from recurl.cli.terminal import env_for, open_agent
from recurl.errors import RecurlError
from recurl.reporting.groups import Record, read_groups
from recurl.reporting.page import page
from recurl.runs import folder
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
    parser.add_run_flags()
    args = parser.parse(argv)
    groups = read_groups(path for path in args.runs if not folder.is_study(path))
    sections = ""
    for path in filter(folder.is_study, args.runs):
        from recurl.reporting import study
        from recurl.tuning.study import Study

        found = Study.read(path)
        sections += study.section(found)
        groups += study.groups(found)
    out = args.out or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    require_writable(out)
    text = page(groups, None if args.no_audit else functools.partial(_gradients, args), sections)
    with writing(out):
        write_atomically(out, text.encode(errors="replace"))
    print(f"Wrote {out}")
    return 0


def _gradients(args: argparse.Namespace, record: Record) -> str:
    """A short audit of the run's latest agent. If that cannot be done, the page says why."""
    from recurl.auditing import audit
    from recurl.auditing.page import fragment

    try:
        agent = open_agent(record.path, args)
        report = audit(agent, env_for(agent, args), updates=2, episodes=2, seconds=20)
    except RecurlError as error:
        print(f"No gradient map for {record.path}: {error}", file=sys.stderr)
        return f"<p>No gradient map: {escape(str(error))}</p>"
    words = [f"A short audit of a copy of the agent says: {report.verdict}."]
    if report.gradient_reach:
        words.append(f"One loss reaches {counted(report.gradient_reach, 'step')}.")
    words += [finding.message for finding in report.faults] + report.unchecked
    picture = fragment(report.gradient_map) if report.gradient_map else ""
    return f"<p>{escape(' '.join(words))}</p>{picture}"
