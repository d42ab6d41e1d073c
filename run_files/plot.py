"""Loss curves as an SVG, for loss.svg, report.html and compare.py. Drawing by hand spares a plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from run_files.measures import LOSS, Measure
from system.console import printable

Points = list[tuple[int, float]]  # steps and their losses
COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#a6761d", "#666666")
DASHES = ("none", "7 3", "2 3")
_MOST_POINTS, _MOST_DOTS = 500, 40  # on one curve; more dots would hide it


@dataclass(frozen=True)
class Curve:
    points: Points
    label: str
    colour: str
    dash: str = "none"
    measured: bool = False  # a validation loss gets a dot at each of its points, and a large one at the best
    faint: bool = False
    measure: Measure = LOSS

    @property
    def style(self) -> str:
        weight = 'opacity="0.35"' if self.faint else 'stroke-width="1.5"'
        return f'fill="none" stroke="{self.colour}" stroke-dasharray="{self.dash}" {weight}'


def ticks(low: float, high: float, least_gap: float) -> list[float]:
    """Round numbers, 1, 2 or 5 times a power of ten apart, from `low` or just below it to `high` or just above."""
    wanted = max((high - low) / 8, least_gap)
    power = 10.0 ** math.floor(math.log10(wanted))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _averaged(points: Points) -> Points:
    """The means of runs of points, so that there are no more than can be seen."""
    stride = len(points) // _MOST_POINTS + 1
    groups = [points[i : i + stride] for i in range(0, len(points), stride)]
    return [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups]


def _short(step: float) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k" if step >= 1e3 else f"{step:g}"


def draw(curves: Sequence[Curve], legend: Sequence[tuple[str, Curve]] = (), heading: str = "") -> str:
    """The curves, from back to front, over a line for each entry of the legend. `heading` is SVG."""
    lines = [_averaged([point for point in each.points if math.isfinite(point[1])]) for each in curves]
    steps, losses = zip(*([point for line in lines for point in line] or [(0, 0.0)]), strict=True)
    last, levels = max(*steps, 1), ticks(min(losses), max(losses), max(map(abs, losses)) / 1000 or 1)

    def x(step: float) -> float:
        return round(60 + 560 * step / last, 1)

    def y(loss: float) -> float:
        return round(310 - 270 * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    height = 360 + (18 * len(legend) + 8) * bool(legend)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="640" height="{height}" fill="white"/>{heading}',
        '<text x="340" y="352" text-anchor="middle">step</text>',
    ]
    for loss in levels:
        parts.append(f'<path d="M60 {y(loss)}H620" stroke="#ddd"/>')
        parts.append(f'<text x="52" y="{y(loss) + 4}" text-anchor="end">{loss:g}</text>')
    for step in (step for step in ticks(0, last, 1) if step <= last):
        parts.append(f'<path d="M{x(step)} 310v5" stroke="#ddd"/>')
        parts.append(f'<text x="{x(step)}" y="332" text-anchor="middle">{_short(step)}</text>')
    for each, line in zip(curves, lines, strict=True):
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in line)
        parts.append(f'<polyline points="{path}" {each.style}/>')
        most = _MOST_DOTS if each.measured else 1  # a line through one point is invisible
        radii = dict.fromkeys(line if len(line) <= most else (), 2.5)
        if line and each.measured:
            radii[each.measure.best(line)] = 4.5
        for (step, loss), radius in radii.items():
            parts.append(f'<circle cx="{x(step)}" cy="{y(loss)}" r="{radius}" fill="{each.colour}"/>')
    for number, (text, each) in enumerate(legend):
        parts.append(f'<path d="M60 {370 + 18 * number}h24" {each.style}/>')
        parts.append(f'<text x="92" y="{374 + 18 * number}">{escape(printable(text))}</text>')
    return "\n".join([*parts, "</svg>\n"])
