"""The report as one PNG: the main charts of each env, for a slide or a message."""

import io
import math
import textwrap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from paceline.reporting.report import drawing
from paceline.reporting.report.charts import Bar, BarChart, Chart, LineChart, Section
from paceline.reporting.report.estimates import Estimate
from paceline.reporting.report.text import SIGNATURE, counted, printable, shorten

_COLUMNS, _DPI, _MAX_PIXELS_HIGH, _MAX_LAYER_NAME = 3, 120, 30_000, 30
# In inches.
_WIDTH, _MARGIN, _CHART_HEIGHT, _LINE_HEIGHT = 14.4, 0.35, 2.7, 0.2
_FOR_TITLE, _FOR_X_AXIS, _FOR_Y_AXIS, _GAP = 0.4, 0.55, 0.55, 0.3


class _Strip(NamedTuple):
    """A part of the picture, from its left edge to its right."""

    height: float
    draw: Callable[[Figure, float], None]
    """Takes the height of the strip's top above the picture's bottom."""


def render_picture(sections: list[Section], problems: list[str]) -> bytes:
    strips = [strip for section in sections for strip in _strips(section)]
    strips += [_notes(problems)] if problems else []
    height = sum(strip.height for strip in strips) + _MARGIN
    stream = io.BytesIO()
    with drawing.house_style():
        figure, top = Figure((_WIDTH, height)), height - _MARGIN
        for strip in strips:
            strip.draw(figure, top)
            top -= strip.height
        figure.savefig(stream, format="png", dpi=min(_DPI, _MAX_PIXELS_HIGH / height), metadata={"Software": SIGNATURE})
    return stream.getvalue()


def _strips(section: Section) -> list[_Strip]:
    topics = [topic for topic in section.topics if not topic.folded]
    charts = [chart for topic in topics for chart in topic.charts] + _network_charts(section)
    legend_rows = math.ceil(len(section.groups) / _COLUMNS)
    strips = [_Strip(0.45 + 1.2 * _LINE_HEIGHT * legend_rows, partial(_draw_heading, section))]
    for start in range(0, len(charts), _COLUMNS):
        row = charts[start : start + _COLUMNS]
        height = max(drawing.height(chart, _CHART_HEIGHT) for chart in row) + _FOR_TITLE
        strips.append(_Strip(height, partial(_draw_row, section, row)))
    titles_by_caption: dict[str, list[str]] = {}
    for topic in topics:
        titles_by_caption.setdefault(topic.caption, []).append(topic.title)
    notes = [f"{', '.join(titles)}: {caption}" for caption, titles in titles_by_caption.items() if caption]
    return [*strips, _notes(notes if topics else ["Nothing has been logged yet."])]


def _network_charts(section: Section) -> list[Chart]:
    charts: list[Chart] = []
    for layers, groups in section.networks().items():
        shade = section.colours[groups[0]]
        bars = [
            Bar(f"{_tail(layer.name)} · {layer.type} {layer.shape}", shade, Estimate(*[layer.parameters] * 3))
            for layer in layers
            if layer.parameters
        ]
        if bars:
            users = "" if len(groups) == len(section.groups) else f": {'; '.join(group.label for group in groups)}"
            charts.append(BarChart(f"Layers{users}", bars, "Parameters"))
    return charts


def _tail(name: str) -> str:
    """The end of a dotted name is what tells layers apart."""
    return name if len(name) <= _MAX_LAYER_NAME else "…" + name[1 - _MAX_LAYER_NAME :]


def _draw_heading(section: Section, figure: Figure, top: float) -> None:
    inches = figure.dpi_scale_trans
    figure.text(_MARGIN, top, shorten(printable(section.env), 80), transform=inches, va="top", size=17, weight="bold")
    for index, group in enumerate(section.groups):
        row, column = divmod(index, _COLUMNS)
        x, y = _MARGIN + column * (_WIDTH - _MARGIN) / _COLUMNS, top - 0.5 - 1.2 * _LINE_HEIGHT * row
        figure.add_artist(Line2D([x, x + 0.22], [y, y], transform=inches, color=section.colours[group], linewidth=3))
        seeds = f" ({counted(len(group.runs), 'seed')})" if group.settings else ""
        figure.text(x + 0.32, y, shorten(printable(group.label), 48) + seeds, transform=inches, va="center", size=9.5)


def _draw_row(section: Section, charts: list[Chart], figure: Figure, top: float) -> None:
    cell, total = (_WIDTH - _MARGIN) / _COLUMNS, figure.get_figheight()
    for column, chart in enumerate(charts):
        inset = 0 if isinstance(chart, BarChart) else _FOR_Y_AXIS
        left, width = _MARGIN + column * cell + inset, cell - inset - _GAP
        height = drawing.height(chart, _CHART_HEIGHT) - _FOR_X_AXIS
        axes = figure.add_axes((left / _WIDTH, (top - _FOR_TITLE - height) / total, width / _WIDTH, height / total))
        drawing.draw(axes, chart)
        title = shorten(printable(chart.title), 46)
        axes.set_title(title, loc="left", x=-inset / width, fontsize=10.5, weight="bold", pad=8)
        if isinstance(chart, LineChart):
            _add_legend(axes, chart, section)


def _add_legend(axes: Axes, chart: LineChart, section: Section) -> None:
    """Only for lines that the heading doesn't explain."""
    explained = {(group.label, shade) for group, shade in section.colours.items()}
    if any((line.label, line.colour) not in explained for line in chart.lines):
        handles = [Line2D([], [], color=line.colour, linewidth=2) for line in chart.lines]
        axes.legend(handles, [shorten(printable(line.label), 30) for line in chart.lines], fontsize=8)


def _notes(notes: list[str]) -> _Strip:
    lines = [line for note in notes for line in textwrap.wrap(printable(note), 210)]

    def draw(figure: Figure, top: float) -> None:
        for index, line in enumerate(lines, 1):
            y = top - index * _LINE_HEIGHT
            figure.text(_MARGIN, y, line, transform=figure.dpi_scale_trans, color=drawing.MUTED, size=8.5)

    return _Strip(_LINE_HEIGHT * len(lines) + 0.35, draw)
