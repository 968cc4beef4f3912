"""Charts as SVG: curves over steps, scatter plots and intervals."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recurl.reporting.groups import Series
from recurl.stats import Estimate

_POINTS = 240  # of a line; a longer series is averaged down to this
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 10, 38
_ROW = 18  # pixels, of a line of text
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c8c8c", "#b8a900")

Summary = Callable[[ndarray], tuple[ndarray, ndarray, ndarray]]
"""Values [seeds, steps] -> a band's lower edge, its line and its upper edge."""


class Line(NamedTuple):
    label: str
    colour: str
    css_class: str
    seeds: list[Series]


class Dot(NamedTuple):
    x: float
    y: float
    colour: str
    label: str


def colour(place: int) -> str:
    return _COLOURS[place] if place < len(_COLOURS) else f"hsl({place * 137 % 360},55%,48%)"


def _mean_and_range(table: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    return table.min(0), table.mean(0), table.max(0)


def chart(
    title: str,
    lines: Sequence[Line],
    width: int,
    height: int,
    summary: Summary = _mean_and_range,
    stands_alone: bool = False,
) -> str:
    """For each line the `summary` of its seeds. One that `stands_alone` has title and legend."""
    lines = [line._replace(seeds=list(map(_thinned, line.seeds))) for line in lines if line.seeds]
    steps, values = map(
        np.concatenate, zip(*(s for line in lines for s in line.seeds), strict=True)
    )
    legend = _ROW * (1 + len(lines)) * stands_alone
    top, height = _TOP + legend, height + legend
    across = _Axis(0, steps.max(), _LEFT, width - _RIGHT, width // 70, snap=False)
    down = _Axis(values.min(), values.max(), height - _BOTTOM, top, height // 45, snap=True)
    shapes = [_draw(line, across, down, summary, not stands_alone) for line in lines]
    for row, line in enumerate(lines if stands_alone else (), 1):
        y = _TOP + _ROW * row
        shapes.append(f'<path d="M{_LEFT} {y}h20" stroke="{line.colour}" stroke-width="3"/>')
        shapes.append(_text(line.label, _LEFT + 26, y + 4, width - _RIGHT))
    shapes += [_text(title, _LEFT, _TOP + 4, width, is_title=True)] * stands_alone
    return _framed(title, "env steps", across.ticks(), down, shapes, width, height)


def intervals(
    title: str, estimates: Mapping[str, Estimate], width: int, is_probability: bool = False
) -> str:
    """A row for each estimate: its label, a bar over its interval, and a mark at its value."""
    numbers = np.array(list(estimates.values()))
    numbers = np.where(np.isnan(numbers), numbers[:, :1], numbers)
    low, high = (0, 1) if is_probability else (numbers.min(), numbers.max())
    across = _Axis(low, high, 2 * _RIGHT, width - 2 * _RIGHT, width // 100, snap=True)
    top, bottom = _TOP + _ROW, _TOP + _ROW * (1 + 2 * len(estimates)) + 6
    shapes = [_text(title, _RIGHT, _TOP + 4, width, is_title=True)]
    shapes += [
        f'<path d="M{x:.1f} {top}V{bottom}" stroke="currentColor" opacity=".13"/>'
        f'<text x="{x:.1f}" y="{bottom + 15}" text-anchor="middle">{text}</text>'
        for x, text in across.ticks()
    ]
    if is_probability:  # no difference
        path = f"M{width / 2} {top}V{bottom}"
        shapes.append(f'<path d="{path}" stroke="currentColor" stroke-dasharray="4" opacity=".6"/>')
    for row, (label, (x, left, right)) in enumerate(zip(estimates, across(numbers), strict=True)):
        y = top + _ROW * (2 * row + 1)
        shapes += [
            _text(label, 2 * _RIGHT + 4, y - 3, width),
            f'<path d="M{left:.1f} {y + 9}H{right:.1f}" stroke="{_COLOURS[0]}" stroke-width="12" '
            f'opacity=".5"/><path d="M{x:.1f} {y + 1}v16" stroke="currentColor" stroke-width="2"/>',
        ]
    return _svg(title, shapes, width, bottom + _ROW + 4)


def as_file(svg: str) -> str:
    """With what a page would have given it: a size and a font. XML allows no control character."""
    sized = r'\g<0> width="\1" height="\2" font-family="Helvetica, Arial, sans-serif"'
    svg = re.sub(r'viewBox="0 0 (\d+) (\d+)"', sized, svg, count=1)
    return re.sub(r"[\0-\x1f\ufffe\uffff]", " ", svg) + "\n"


def scatter(
    title: str,
    caption: str,
    dots: Sequence[Dot],
    width: int,
    height: int,
    labels: Sequence[str] = (),
    line: Series | None = None,
) -> str:
    """With `labels`, those stand at x = 0, 1, 2... in place of numbers."""
    xs, ys = np.array([dot[:2] for dot in dots]).clip(-1e30, 1e30).T
    last = len(labels) - 1 if labels else max(xs.max(), 1)
    across = _Axis(-0.5, last + 0.5, _LEFT, width - _RIGHT, width // 70, snap=False)
    down = _Axis(ys.min(), ys.max(), height - _BOTTOM, _TOP, height // 45, snap=True)
    ticks = [(x, text) for x, text in across.ticks() if "." not in text or "k" in text]
    if labels:
        room = max(3, (width - _LEFT - _RIGHT) // len(labels) // 6)  # in letters
        texts = [text if len(text) <= room else f"{text[: room - 1]}." for text in labels]
        ticks = list(zip(across(np.arange(len(labels))).tolist(), texts, strict=True))
    shapes = []
    if line and len(line[0]):
        points = zip(across(line[0]), down(line[1]), strict=True)
        path = "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
        shapes.append(f'<path d="M{path}" fill="none" stroke="currentColor" opacity=".5"/>')
    shapes += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{dot.colour}" opacity=".8">'
        f"<title>{escape(dot.label)}</title></circle>"
        for dot, x, y in zip(dots, across(xs), down(ys), strict=True)
    ]
    return _framed(title, caption, ticks, down, shapes, width, height)


def _framed(
    title: str,
    caption: str,
    ticks: list[tuple[float, str]],
    down: "_Axis",
    content: list[str],
    width: int,
    height: int,
) -> str:
    shapes = [
        f'<path d="M{_LEFT} {y:.1f}H{width - _RIGHT}" stroke="currentColor" opacity=".13"/>'
        f'<text x="{_LEFT - 7}" y="{y + 4:.1f}" text-anchor="end">{text}</text>'
        for y, text in down.ticks()
    ]
    shapes += [
        f'<text x="{x:.1f}" y="{height - _BOTTOM + 17}" text-anchor="middle">{escape(text)}</text>'
        for x, text in ticks
    ]
    shapes.append(
        f'<text x="{(_LEFT + width - _RIGHT) / 2}" y="{height - 4}" text-anchor="middle" '
        f'opacity=".65">{caption}</text>'
    )
    return _svg(title, shapes + content, width, height)


def _text(text: str, x: float, y: float, end: float, is_title: bool = False) -> str:
    """In smaller letters, if it would not fit between `x` and `end`."""
    size = min(12.0, (end - x) / max(1, len(text)) / 0.56)
    weight = ' font-weight="bold"' * is_title
    return f'<text x="{x}" y="{y}" font-size="{size:.1f}"{weight}>{escape(text)}</text>'


def _svg(title: str, shapes: list[str], width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-size="12" fill="currentColor">{"".join(shapes)}</svg>'
    )


def band(
    seeds: Sequence[Series], summary: Summary = _mean_and_range
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Steps, and the `summary` of the values at each; only where every seed has data.

    Past a seed's end the mean of the others would flatter or wrong the group.
    """
    start, end = max(steps[0] for steps, _ in seeds), min(steps[-1] for steps, _ in seeds)
    grid = np.unique(np.concatenate([steps for steps, _ in seeds]))
    grid = grid[(grid >= start) & (grid <= end)]
    grid = grid if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
    table = np.array([np.interp(grid, *seed) for seed in seeds])
    return grid, *(summary(table) if len(grid) else (grid, grid, grid))


def _brief(number: float) -> str:
    """12500 -> 12.5k."""
    for size, letter in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(number) < 1e12:
            return f"{number / size:.6g}{letter}"
    return f"{number + 0:.6g}"


class _Axis:
    """Maps `low` to `high` onto the pixels `start` to `end`, with about `count` round ticks."""

    def __init__(
        self, low: float, high: float, start: float, end: float, count: int, snap: bool
    ) -> None:
        if high - low <= 1e-4 * max(abs(low), abs(high), 1e-30):
            low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
        power = 10.0 ** math.floor(math.log10((high - low) / count))
        self.step = next(k * power for k in (1, 2, 5, 10, 20) if (high - low) <= k * power * count)
        if snap:
            low = math.floor(low / self.step) * self.step
            high = math.ceil(high / self.step) * self.step
        self.values, self.pixels = (low, high), (start, end)

    def __call__(self, values: ndarray) -> ndarray:
        return np.interp(values, self.values, self.pixels)

    def ticks(self) -> list[tuple[float, str]]:
        low, high = (bound / self.step for bound in self.values)
        values = np.arange(math.ceil(low - 1e-6), math.floor(high + 1e-6) + 1) * self.step
        return list(zip(self(values).tolist(), [_brief(v) for v in values], strict=True))


def _draw(line: Line, across: _Axis, down: _Axis, summary: Summary, shows_seeds: bool) -> str:
    def points(steps: ndarray, values: ndarray) -> str:
        pairs = zip(across(steps), down(values), strict=True)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)

    def stroke(series: Series, width: float, opacity: float) -> str:
        if len(series[0]) == 1:  # a dot: a line of no length with round ends
            series, width = (series[0].repeat(2), series[1].repeat(2)), 3 * width
        return f'<polyline points="{points(*series)}" stroke-width="{width}" opacity="{opacity}"/>'

    steps, low, mean, high = band(line.seeds, summary)
    shapes = []
    if len(line.seeds) > 1:
        outline = f"{points(steps, low)} {points(steps[::-1], high[::-1])}"
        shapes += [
            f'<polygon points="{outline}" fill="{line.colour}" stroke="none" opacity=".16"/>'
        ]
        shapes += [stroke(seed, 0.8, 0.45) for seed in line.seeds if shows_seeds]
    return (
        f'<g class="{line.css_class}" fill="none" stroke="{line.colour}" stroke-linecap="round" '
        f'stroke-linejoin="round"><title>{escape(line.label)}</title>'
        f"{''.join(shapes)}{stroke((steps, mean), 2, 1)}</g>"
    )


def _thinned(series: Series) -> Series:
    steps, values = series[0], series[1].clip(-1e30, 1e30)
    if len(steps) <= _POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), _POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / counts, np.add.reduceat(values, starts) / counts
