"""Charts as SVG: curves over steps, and scatter plots."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from recurl.reporting.groups import Series

_POINTS = 240  # of a line; a longer series is averaged down to this
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 10, 38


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


def chart(title: str, lines: Sequence[Line], width: int, height: int) -> str:
    """For each line its seeds' mean, in a band from the lowest to the highest."""
    lines = [line._replace(seeds=list(map(_thinned, line.seeds))) for line in lines if line.seeds]
    steps, values = map(
        np.concatenate, zip(*(s for line in lines for s in line.seeds), strict=True)
    )
    across = _Axis(0, steps.max(), _LEFT, width - _RIGHT, width // 70, snap=False)
    down = _Axis(values.min(), values.max(), height - _BOTTOM, _TOP, height // 45, snap=True)
    curves = [_draw(line, across, down) for line in lines]
    return _framed(title, "env steps", across.ticks(), down, curves, width, height)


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
    shapes += content
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-size="12" fill="currentColor">{"".join(shapes)}</svg>'
    )


def band(seeds: Sequence[Series]) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Steps, and the lowest, mean and highest value at each; only where every seed has data.

    Past a seed's end the mean of the others would flatter or wrong the group.
    """
    start, end = max(steps[0] for steps, _ in seeds), min(steps[-1] for steps, _ in seeds)
    grid = np.unique(np.concatenate([steps for steps, _ in seeds]))
    grid = grid[(grid >= start) & (grid <= end)]
    grid = grid if len(grid) <= _POINTS else np.linspace(start, end, _POINTS)
    table = np.array([np.interp(grid, *seed) for seed in seeds])
    return grid, table.min(0), table.mean(0), table.max(0)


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


def _draw(line: Line, across: _Axis, down: _Axis) -> str:
    def points(steps: ndarray, values: ndarray) -> str:
        pairs = zip(across(steps), down(values), strict=True)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)

    def stroke(series: Series, width: float, opacity: float) -> str:
        if len(series[0]) == 1:  # a dot: a line of no length with round ends
            series, width = (series[0].repeat(2), series[1].repeat(2)), 3 * width
        return f'<polyline points="{points(*series)}" stroke-width="{width}" opacity="{opacity}"/>'

    steps, low, mean, high = band(line.seeds)
    shapes = []
    if len(line.seeds) > 1:
        outline = f"{points(steps, low)} {points(steps[::-1], high[::-1])}"
        shapes += [
            f'<polygon points="{outline}" fill="{line.colour}" stroke="none" opacity=".16"/>'
        ]
        shapes += [stroke(seed, 0.8, 0.45) for seed in line.seeds]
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
