"""A report as HTML that needs no script, font or style sheet from elsewhere."""

import math
from collections.abc import Sequence
from html import escape

from recurl.auditing.findings import Finding
from recurl.auditing.report import (
    CREDIT_LEGEND,
    LEGEND,
    USEFUL,
    CreditMap,
    GradientMap,
    Report,
    figures,
    shade,
)

BLUE, RED, AMBER, GREEN = "#2f6fde", "#d93a3a", "#c77d00", "#1f8a4c"
COLUMNS = 128
Ticks = Sequence[tuple[float, object]]
_LEFT, _TOP, _WIDTH = 52, 14, 640
_STYLE = f"""
:root {{ color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }}
body {{ max-width: 46rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }}
h1 {{ font-size: 1.5rem }} h2 {{ font-size: 1.15rem; margin-top: 2rem }}
section {{ border-left: 4px solid; padding: 0 1rem; margin: 1.2rem 0 }}
section p {{ margin: .3rem 0; color: CanvasText }} code {{ color: CanvasText }}
th {{ text-align: left; padding-right: 1.5rem; font-weight: 500; white-space: nowrap }}
.faulty, .fault {{ color: {RED} }} .clean {{ color: {GREEN} }}
.unchecked {{ color: {AMBER} }} .note {{ color: {BLUE} }}
"""


def page(report: Report) -> str:
    rows = "".join(f"<tr><th>{name}<td>{escape(value)}" for name, value in figures(report))
    body = [
        f'<h1><span class="{report.verdict}">{report.verdict.capitalize()}</span> '
        f"{escape(report.target)}</h1>",
        *map(_finding, report.findings),
        *(
            f'<section class="unchecked"><b>unchecked</b><p>{escape(why)}</section>'
            for why in report.unchecked
        ),
        f"<table>{rows}</table>",
    ]
    if report.gradient_map is not None:
        body += ["<h2>Where the gradient goes</h2>", fragment(report.gradient_map)]
    if report.credit_map is not None:
        body += ["<h2>Where the rewards go</h2>", _credit(report.credit_map)]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>recurl audit: {escape(report.target)}</title><style>{_STYLE}</style>\n"
        + "\n".join(body)
        + "</html>\n"
    )


def fragment(found: GradientMap) -> str:
    """The gradient map and the size against distance, as two `<figure>`s for any page.

    They use no id and no class, and take their text colour from the page.
    """
    key = (
        f'<b style="color:{AMBER}">Lines</b> mark episode '
        f'starts; gradient that crosses one is <b style="color:{RED}">red</b>.'
    )
    curve = f"Mean gradient size against distance. Below {USEFUL:g}, float32 loses it."
    scale = _scale([(f"1e-{k}" if k else "1", _opacity(10.0**-k, 1)) for k in (6, 4, 2, 1, 0)])
    return _figure(*_heat_map(found), f"{LEGEND} {key} {scale}") + _figure(*_curve(found), curve)


def _finding(finding: Finding) -> str:
    source = f"<p><code>{escape(finding.source)}</code>" if finding.source else ""
    related = "".join(
        f"<p>{escape(line.role)} <code>{escape(line.file)}:{line.line}</code>"
        f"<br><code>{escape(line.source)}</code>"
        for line in finding.related
    )
    fix = f"<p><b>Fix:</b> {escape(finding.fix)}" if finding.fix else ""
    return (
        f'<section class="{finding.severity}"><b>{finding.severity} {escape(finding.code)}</b> '
        f"<code>{escape(finding.file)}:{finding.line}</code>"
        f"{source}<p>{escape(finding.message)}{related}{fix}</section>"
    )


def _credit(found: CreditMap) -> str:
    names, tall = found.columns(), 36
    width, shapes = _WIDTH / len(names), []
    for step, row in enumerate(found.size):
        for column, size in enumerate(row):
            x, y = column * width, step * tall
            shapes.append(
                f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{tall}" '
                f'fill="{BLUE if column else RED}" opacity="{0.8 * (size or 0):.2f}"/>'
                f'<text x="{x + width / 2:.1f}" y="{y + 22}" text-anchor="middle">'
                f"{'?' if size is None else f'{size:.2f}'}</text>"
            )
    across = [((column + 0.5) * width, name) for column, name in enumerate(names)]
    down = [((step + 0.5) * tall, step) for step in range(len(found.size))]
    height = tall * len(found.size)
    shapes += _axes(height, across, down, "loss step", "reward step")
    scale = _scale([(f"{size:g}", 0.8 * size) for size in (0.25, 0.5, 1)])
    return _figure(shapes, height, f"{CREDIT_LEGEND} {scale}")


def _scale(levels: list[tuple[str, float]]) -> str:
    swatches = (f'<span style="color:{BLUE};opacity:{o:.2f}">■</span> {text}' for text, o in levels)
    return f"<br/>Share of the largest: {' '.join(swatches)}"


def _opacity(size: float, largest: float) -> float:
    return 0.1 + 0.9 * shade(size, largest) ** 2


def _figure(shapes: list[str], height: float, caption: str) -> str:
    return (
        '<figure style="margin:1em 0">'
        f'<svg viewBox="0 0 {_LEFT + _WIDTH + 14} {height + _TOP + 42:.0f}" '
        'role="img" font-size="12" fill="currentColor" style="width:100%;max-width:706px">'
        f'<g transform="translate({_LEFT} {_TOP})">{"".join(shapes)}</g></svg>'
        f'<figcaption style="font-size:.875em">{caption}</figcaption></figure>'
    )


def _heat_map(found: GradientMap) -> tuple[list[str], float]:
    end = found.loss_steps[-1] + 1
    first = max(end - COLUMNS, 0)
    width = _WIDTH / (end - first)
    tall = max(min(width, 320 / len(found.loss_steps)), 8)
    height, largest = tall * len(found.loss_steps), max(map(max, found.size))
    shapes = []
    for i, (step, row) in enumerate(zip(found.loss_steps, found.size, strict=True)):
        for source in range(first, end):
            if row[source]:
                colour = RED if found.crosses(step, source) else BLUE
                shapes.append(
                    f'<rect x="{(source - first) * width:.1f}" y="{i * tall:.1f}" '
                    f'width="{width:.1f}" '
                    f'height="{tall:.1f}" fill="{colour}" shape-rendering="crispEdges" '
                    f'opacity="{_opacity(row[source], largest):.2f}">'
                    f"<title>loss {step}, input {source}: {row[source]:.1e}</title></rect>"
                )
    for start in (start for start in found.episode_starts if first <= start < end):
        x = (start - first) * width
        shapes.append(f'<path d="M{x:.1f} -6V{height:.1f}" stroke="{AMBER}" stroke-width="1.5"/>')
    across = [((s - first + 0.5) * width, s) for s in range(first, end, _spacing(end - first))]
    down = [((i + 0.5) * tall, step) for i, step in enumerate(found.loss_steps)]
    return shapes + _axes(
        height, across, down[:: math.ceil(24 / tall)], "input step", "loss step"
    ), height


def _curve(found: GradientMap) -> tuple[list[str], float]:
    sizes, height = found.by_distance(), 160.0
    step = _WIDTH / max(len(sizes), 1)
    points = [
        ((d + 0.5) * step, height * (1 - shade(size, max(sizes)))) for d, size in enumerate(sizes)
    ]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    shapes = [f'<polyline points="{line}" fill="none" stroke="{BLUE}" stroke-width="2"/>']
    shapes += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{BLUE}"/>' for x, y in points if step > 8
    ]
    across = [(points[d][0], d) for d in range(0, len(sizes), _spacing(len(sizes)))]
    down = [(height * (1 - shade(10.0**-k, 1)), f"1e-{k}" if k else "1") for k in (0, 2, 4, 6)]
    return shapes + _axes(height, across, down, "steps before the loss", "relative size"), height


def _axes(height: float, across: Ticks, down: Ticks, x_label: str, y_label: str) -> list[str]:
    return [
        f'<rect width="{_WIDTH}" height="{height:.1f}" fill="none" stroke="currentColor" '
        'opacity=".3"/>',
        *(
            f'<text x="{x:.1f}" y="{height + 16:.1f}" text-anchor="middle">{text}</text>'
            for x, text in across
        ),
        *(f'<text x="-6" y="{y + 4:.1f}" text-anchor="end">{text}</text>' for y, text in down),
        f'<text x="{_WIDTH / 2}" y="{height + 35:.1f}" text-anchor="middle">{x_label}</text>',
        f'<text transform="translate(-40 {height / 2:.1f}) rotate(-90)" '
        f'text-anchor="middle">{y_label}</text>',
    ]


def _spacing(count: int) -> int:
    """A round distance between ticks that gives at most a dozen."""
    return next(
        base * 10**power
        for power in range(9)
        for base in (1, 2, 5)
        if count <= 12 * base * 10**power
    )
