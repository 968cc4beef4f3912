"""Comparisons as tables and figures: in the page, in the terminal, and as files for a paper."""

import csv
import io
import math
import re
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from recurl import stats
from recurl.reporting import chart, tables
from recurl.reporting.comparison import Comparison, Task
from recurl.wording import as_cell

FILES = re.compile(r"(scores|iqm|improvement)\.(csv|md|tex)|(iqm|improvement|curves)-.*\.svg")
"""The names that `files` may give."""

_WIDTH = 640
_NOTE = (
    "The interquartile mean (IQM) leaves out the lowest and the highest quarter of the runs. "
    "Intervals are 95%, from a bootstrap over each task's seeds; with fewer than five seeds they "
    "are too narrow. On each task, all runs are scored as far as the shortest got."
)
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"*": "{*}"}


class Table(NamedTuple):
    """Its last column holds `Estimate`s, unless it is the table of scores."""

    head: list[str]
    rows: list[list[Any]]

    def as_text(self) -> list[list[str]]:
        """With the head, rounded, and each cell on one line."""
        lines = [self.head, *self.rows]
        return [[" ".join(_rounded(cell).split()) for cell in line] for line in lines]


def means_table(comparisons: Sequence[Comparison]) -> Table:
    rows = []
    for each in comparisons:
        task = each.tasks[0]
        what = ["normalised", ""] if each.tasks[1:] else [task.metric, task.steps]
        for agent, mean in each.means.items():
            runs = sum(map(len, each.scores[agent].values()))
            rows.append([each.name, agent, *what, runs, mean])
    return Table(["Task", "Agent", "Score", "Steps", "Runs", "IQM"], rows)


def improvement_table(comparisons: Sequence[Comparison]) -> Table:
    rows = [[c.name, *pair, chance] for c in comparisons for pair, chance in c.improvements.items()]
    return Table(["Task", "X", "Y", "P(X > Y)"], rows)


def summary(comparisons: Sequence[Comparison]) -> str:
    """For the terminal."""
    parts = []
    for table in means_table(comparisons), improvement_table(comparisons):
        lines = table.as_text()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        parts += ["\n".join(padded)] if table.rows else []
    return "\n\n".join(parts)


def section(comparisons: Sequence[Comparison]) -> str:
    """For the page: all tables, and the figures of the broadest comparison."""
    if not comparisons:
        return ""
    parts = [f'<h2>Comparison</h2><p class="note">{_NOTE}</p>']
    for table in means_table(comparisons), improvement_table(comparisons):
        head, *rows = table.as_text()
        parts += [tables.table(head, rows, "overview")] if rows else []
    if (first := comparisons[0]).tasks[1:]:
        ranges = (f"{t.name} from {t.bounds[0]:.4g} to {t.bounds[1]:.4g}" for t in first.tasks)
        parts.append(f'<p class="note">Normalised from 0 to 1: {escape("; ".join(ranges))}.</p>')
    figures = "".join(f"<figure>{svg}</figure>" for svg in _intervals(first).values())
    return f'<section>{"".join(parts)}<div class="intervals">{figures}</div></section>\n'


def files(comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Each file's text, by its name."""
    found = {"scores.csv": _csv(_scores_table(comparisons))}
    named = {"iqm": means_table(comparisons), "improvement": improvement_table(comparisons)}
    for name, table in named.items():
        if table.rows:
            found[f"{name}.csv"], found[f"{name}.md"] = _csv(table), _markdown(table)
            found[f"{name}.tex"] = _latex(table)
    stems: set[str] = set()
    for number, each in enumerate(comparisons):
        stem = re.sub(r"[^a-z\d]+", "-", each.name.lower())[:80].strip("-")
        stems.add(stem := f"{stem}-{number}" if stem in stems else stem)
        figures = _intervals(each) | ({} if each.tasks[1:] else {"curves": _curves(each.tasks[0])})
        found |= {f"{kind}-{stem}.svg": chart.as_file(svg) for kind, svg in figures.items()}
    return found


def _scores_table(comparisons: Sequence[Comparison]) -> Table:
    rows = []
    for task in (each.tasks[0] for each in comparisons if not each.tasks[1:]):
        for agent, scores in task.scores.items():
            for (record, *score), share in zip(scores, task.normalized(agent), strict=True):
                run = str(record.path), record.config.get("seed")
                rows.append([task.name, agent, *run, task.metric, *score, share])
    return Table(["Task", "Agent", "Run", "Seed", "Metric", "Steps", "Score", "Normalised"], rows)


def _intervals(each: Comparison) -> dict[str, str]:
    score = "the normalised score" if each.tasks[1:] else each.tasks[0].metric
    found = {"iqm": chart.intervals(f"{each.name}: IQM of {score}", each.means, _WIDTH)}
    if chances := {f"{a} > {b}": chance for (a, b), chance in each.improvements.items()}:
        title = f"{each.name}: probability of improvement"
        found["improvement"] = chart.intervals(title, chances, _WIDTH, is_probability=True)
    return found


def _curves(task: Task) -> str:
    lines = [
        chart.Line(agent, chart.colour(place), "", [s.record.series[task.metric] for s in scores])
        for place, (agent, scores) in enumerate(task.scores.items())
    ]
    title = f"{task.name}: IQM of {task.metric}"
    return chart.chart(title, lines, _WIDTH, 340, _iqm_band, stands_alone=True)


def _iqm_band(table: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Of [seeds, steps]. Every step has the same resamples, so the band is as smooth as they."""
    mean, low, high = np.array([stats.interquartile_mean(x, resamples=2000) for x in table.T]).T
    return np.fmin(low, mean), mean, np.fmax(high, mean)


def _rounded(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else str(cell)


def _csv(table: Table) -> str:
    head = [name.lower().replace("p(x > y)", "probability") for name in table.head]
    has_intervals = isinstance(table.rows[0][-1], stats.Estimate)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(head + ["low", "high"] * has_intervals)
    for *cells, last in table.rows:
        cells += ["" if math.isnan(x) else x for x in (last if has_intervals else [last])]
        writer.writerow(as_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()


def _markdown(table: Table) -> str:
    head, *rows = (
        [re.sub(r"[\\`*_<>|&~$]|\](?=[(\[])", r"\\\g<0>", cell) for cell in line]
        for line in table.as_text()
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *rows))


def _latex(table: Table) -> str:
    escapes = str.maketrans(_LATEX)
    head, *rows = (
        " & ".join(cell.translate(escapes) for cell in line) + r" \\" for line in table.as_text()
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(table.head)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
