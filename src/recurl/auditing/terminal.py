"""A report as text."""

import io
import os

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from recurl.auditing.findings import Finding
from recurl.auditing.maps import GradientMap
from recurl.auditing.results import Results
from recurl.auditing.summary import LEGEND, figures, shade

_COLOURS = {
    "clean": "green",
    "faulty": "red",
    "unchecked": "yellow",
    "fault": "red",
    "note": "cyan",
}
_SHADES = "·░▒▓█"
_BARS = " ▁▂▃▄▅▆▇█"
ROWS, COLUMNS = 16, 64


def render(report: Results) -> RenderableType:
    """Everything is a `Text`, so brackets in a user's words are never read as markup."""
    title = Text.assemble(
        (report.verdict.upper(), f"bold {_COLOURS[report.verdict]}"), f"  {report.target}"
    )
    parts: list[RenderableType] = [title]
    for finding in report.findings:
        parts += ["", *_finding(finding)]
    for reason in report.unchecked:
        parts += ["", Text.assemble(("unchecked", "bold yellow"), f"  {reason}")]
    parts += ["", *(Text(f"{name:<20}{value}") for name, value in figures(report))]
    if report.gradient_map is not None:
        parts += ["", *_map(report.gradient_map)]
    return Group(*parts)


def plain(report: Results) -> str:
    console = Console(
        file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False
    )
    console.print(render(report))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _finding(finding: Finding) -> list[RenderableType]:
    inside = finding.file.startswith(os.getcwd() + os.sep)
    place = f"  {os.path.relpath(finding.file) if inside else finding.file}:{finding.line}"
    label = f"{finding.severity} {finding.code}", f"bold {_COLOURS[finding.severity]}"
    body = [Text(finding.message)] + [Text.assemble(("Fix: ", "bold"), finding.fix)] * bool(
        finding.fix
    )
    return [Text.assemble(label, place), Padding(Group(*body), (0, 0, 0, 2))]


def _map(found: GradientMap) -> list[Text]:
    rows = [(step, row) for step, row in zip(found.loss_steps, found.size, strict=True) if any(row)]
    # End a little after the last episode start among the rows, so that it is in the picture.
    starts = [i for i, (step, _) in enumerate(rows) if i and step in found.episode_starts]
    rows = rows[: max(starts[-1] + ROWS // 2, ROWS) if starts else None][-ROWS:]
    if not rows:
        return []
    columns = range(max(rows[-1][0] + 1 - COLUMNS, 0), rows[-1][0] + 1)
    largest = max(map(max, found.size))
    lines = [Text(f"{LEGEND} v: an episode starts. X: gradient crosses it.")]
    lines.append(
        Text(" " * 6 + "".join("v" if s in found.episode_starts else " " for s in columns))
    )
    for step, row in rows:
        line = Text(f"{step:>5} ")
        for source in columns:
            if row[source] and found.crosses(step, source):
                line.append("X", "red")
            elif row[source]:
                line.append(_SHADES[1 + round(shade(row[source], largest) * 3)], "blue")
            else:
                line.append(_SHADES[0] if source <= step else " ", "dim")
        lines.append(line)
    sizes = found.by_distance()
    bars = (_BARS[1 + round(shade(size, max(sizes)) * 7)] for size in sizes[:COLUMNS])
    lines.append(Text(f"Size by distance, 0 to {len(sizes[:COLUMNS]) - 1} steps back (log scale)"))
    return [*lines, Text(" " * 6 + "".join(bars), "blue")]
