"""Line charts, one above the other, as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 640, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 600, 40, 230


class Chart(NamedTuple):
    """One curve, with its title and the name of its horizontal axis."""

    title: str
    x_label: str  # x is a count
    points: Sequence[tuple[float, float]]


def draw(charts: Sequence[Chart]) -> str:
    groups = "".join(
        f'<g transform="translate(0 {i * _HEIGHT})">\n{"".join(_elements(chart))}</g>\n'
        for i, chart in enumerate(charts)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT * len(charts)}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">\n'
        f'<rect width="100%" height="100%" fill="white"/>\n{groups}</svg>\n'
    )


def _elements(chart: Chart) -> Iterator[str]:
    middle = (_LEFT + _RIGHT) / 2
    yield f'<text x="{middle}" y="{_TOP - 16}" font-size="15">{escape(chart.title)}</text>\n'
    yield f'<text x="{middle}" y="{_BOTTOM + 38}">{escape(chart.x_label)}</text>\n'
    points = [(x, y) for x, y in chart.points if math.isfinite(y)]
    if not points:
        return
    xs, ys = zip(*points, strict=True)
    across = _ticks(0, max(xs), least_gap=1)
    up = _ticks(min(ys), max(ys), least_gap=1e-3)
    for tick in across:
        x = _place(tick, across, _LEFT, _RIGHT)
        yield f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{_BOTTOM + 18}">{tick:,.0f}</text>\n'
    for tick in up:
        y = _place(tick, up, _BOTTOM, _TOP)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{tick:g}</text>\n'
    line = [f"{_place(x, across, _LEFT, _RIGHT)},{_place(y, up, _BOTTOM, _TOP)}" for x, y in points]
    # With its first point twice, a line of one point shows as a dot.
    yield (
        f'<polyline points="{line[0]} {" ".join(line)}" fill="none" stroke="#1f66b0" stroke-width="2" '
        'stroke-linecap="round" stroke-linejoin="round"/>\n'
    )


def _ticks(low: float, high: float, least_gap: float) -> list[float]:
    """A few round numbers, two at least, that reach from `low` to `high`."""
    rough = max((high - low) / 6, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [i * gap for i in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _place(value: float, ticks: list[float], start: int, end: int) -> float:
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
