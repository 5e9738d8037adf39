"""A report as one HTML page. It has no script and asks for nothing, and the template escapes every value.

The template draws a chart from the places of its points, ticks and labels.
"""

import math
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import NamedTuple

import jinja2

from tokcli.analysis.layout import Chart, Section

WIDTH = 720
_LEFT, _RIGHT, _TOP, _BOTTOM, _HEIGHT = 64, 24, 12, 48, 300
_ROW = 18
_LONGEST_LABEL = 20


class Tick(NamedTuple):
    """A labelled position on an axis."""

    at: float
    label: str


class Point(NamedTuple):
    """A labelled point of a series, in the chart's coordinates."""

    x: float
    y: float
    label: str


class Plot(NamedTuple):
    """A chart that is laid out and ready to be drawn."""

    height: int
    box: tuple[int, int, int, int]  # left, top, right, bottom
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    x_label: str
    y_label: str
    series: dict[str, list[Point]]
    has_lines: bool


def plot(chart: Chart) -> Plot:
    """Categories run down the side, so that there is room for any number of names."""
    xs, ys = ([point[axis] for points in chart.series.values() for point in points] or [1] for axis in (0, 1))
    if chart.categories:
        names = [name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in chart.categories]
        left, bottom = 20 + 7 * max(map(len, names)), _TOP + _ROW * len(names)
        place, ticks = _axis(ys, left, WIDTH - _RIGHT, is_log=False)
        rows = [Tick(_TOP + _ROW * (at + 0.5), name) for at, name in enumerate(names)]
        series = {
            name: [Point(place(y), rows[int(x)].at, f"{chart.categories[int(x)]}: {y:.2f}") for x, y in points]
            for name, points in chart.series.items()
        }
        return Plot(
            bottom + _BOTTOM, (left, _TOP, WIDTH - _RIGHT, bottom), ticks, rows, chart.y_label, "", series, False
        )
    bottom = _HEIGHT - _BOTTOM
    place_x, x_ticks = _axis(xs, _LEFT, WIDTH - _RIGHT, is_log=chart.log_x)
    place_y, y_ticks = _axis(ys, bottom, _TOP, is_log=chart.log_y)
    series = {
        name: [Point(place_x(x), place_y(y), f"{int(x):,}: {round(y, 2):,}") for x, y in points]
        for name, points in chart.series.items()
    }
    return Plot(
        _HEIGHT, (_LEFT, _TOP, WIDTH - _RIGHT, bottom), x_ticks, y_ticks, chart.x_label, chart.y_label, series, True
    )


def _axis(values: list[float], start: int, end: int, *, is_log: bool) -> tuple[Callable[[float], float], list[Tick]]:
    least, most = min(values), max(values)
    if is_log:
        powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 2)
        multiples = (1,) if len(powers) > 5 else (1, 2, 5) if most > 4 * least else (1, 1.5, 2, 3, 4, 5, 6, 8)
        marks = [multiple * 10.0**power for power in powers for multiple in multiples]
        first = max(at for at, mark in enumerate(marks) if mark <= least)
        marks = marks[first : max(next(at for at, mark in enumerate(marks) if mark >= most), first + 1) + 1]
    else:
        power = 10.0 ** math.floor(math.log10((most or 1) / 5))
        step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple * 6 >= most)
        marks = [step * at for at in range(max(math.ceil(most / step), 1) + 1)]
    scale: Callable[[float], float] = math.log if is_log else float

    def place(value: float) -> float:
        return round(start + (end - start) * (scale(value) - scale(marks[0])) / (scale(marks[-1]) - scale(marks[0])), 1)

    return place, [Tick(place(mark), _short(mark)) for mark in marks]


def _short(value: float) -> str:
    suffix, scale = next((unit for unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if value >= unit[1]), ("", 1))
    return f"{value / scale:.3g}{suffix}"


def render(title: str, parts: Iterable[Section]) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    named = [(type(part).__name__, part) for part in parts]
    return template.render(title=title, parts=named, plot=plot, width=WIDTH).encode(errors="backslashreplace")
