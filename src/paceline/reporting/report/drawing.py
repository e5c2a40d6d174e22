"""Draws charts with matplotlib, without pyplot, so that no window opens and no global state changes."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from paceline.reporting.report.charts import BarChart, Chart, Line, LineChart
from paceline.reporting.report.text import figure, printable, shorten, tick

INK, MUTED = "#1c2430", "#5b6675"
_MAX_DOTS = 40
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#c3cad4",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
    "xtick.color": "#c3cad4",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.left": False,
    "legend.frameon": False,
}


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # the user's own settings may send text through LaTeX
        matplotlib.rcParams.update(_STYLE)
        yield


def height(chart: Chart, usual: float) -> float:
    """In inches."""
    return 0.6 + 0.42 * len(chart.bars) if isinstance(chart, BarChart) else usual


def to_svg(chart: Chart, large: bool, unique: str) -> str:
    """An element to put straight into a page. Its ids come from `unique`."""
    drawing = Figure((4.6, height(chart, 2.8)) if large else (3.5, height(chart, 2.2)), layout="constrained")
    draw(drawing.add_subplot(), chart)
    stream = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": unique}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        drawing.savefig(stream, format="svg", transparent=True)
    svg = stream.getvalue()
    size = re.findall(r'viewBox="[^"]*"', svg)[0]
    body = svg[svg.index("</metadata>") + len("</metadata>") :]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # it would apply to the whole page
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # every chart has the same ones
    body = re.sub(r' d="M[-\d\s.MLCz]*"(?=[^<>]*>)', _with_short_numbers, body)
    return f'<svg role="img" {size}>' + re.sub(r">\s+<", "><", body)


def _with_short_numbers(path: re.Match[str]) -> str:
    """A hundredth of a point is finer than any screen."""
    return " " + " ".join(re.sub(r"(\.\d\d)\d+", r"\1", path[0]).split())


def draw(axes: Axes, chart: Chart) -> None:
    _set_ticks(axes.xaxis, 6)
    if isinstance(chart, BarChart):
        _draw_bars(axes, chart)
    else:
        _draw_lines(axes, chart)


def _set_ticks(axis: Axis, most: int) -> None:
    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick(value, max(map(abs, axis.get_view_interval())))))


def _draw_lines(axes: Axes, chart: LineChart) -> None:
    for line in chart.lines:
        _draw_line(axes, line, chart.marked)
    if chart.level:
        name, level = shorten(printable(chart.level[0]), 40), chart.level[1]
        axes.axhline(level, color=MUTED, linewidth=1, linestyle="--")
        axes.annotate(name, (1, level), (0, 3), ("axes fraction", "data"), "offset points", ha="right", color=MUTED)
    axes.update_datalim([(0, value) for value in chart.reach])
    _set_ticks(axes.yaxis, 7)
    axes.grid(axis="y")
    axes.set_xlim(chart.span or (0, 1.03 * max(1, *(line.curve.steps[-1] for line in chart.lines))))
    axes.set_xlabel(chart.across)


def _draw_line(axes: Axes, line: Line, marked: bool) -> None:
    steps, mean, low, high, seeds = line.curve
    if len(steps) == 1:  # a band needs two points
        axes.vlines(steps, low, high, color=line.colour, alpha=0.3, linewidth=4)
    elif (high > low).any():
        axes.fill_between(steps, low, high, color=line.colour, alpha=0.16, linewidth=0)
    complete = seeds == seeds.max()
    if not complete.all():
        axes.plot(steps, mean, color=line.colour, linewidth=1.3, linestyle=":")
    with_dots = len(steps) <= _MAX_DOTS if marked else complete.sum() == 1
    whole = np.where(complete, mean, np.nan)
    axes.plot(steps, whole, color=line.colour, linewidth=1.5, marker="o" if with_dots else "", markersize=3)


def _draw_bars(axes: Axes, chart: BarChart) -> None:
    """Each label has a line of its own above its bar, where even a long one fits."""
    across, start = axes.get_yaxis_transform(), 0.5 if chart.is_probability else 0
    for row, bar in enumerate(chart.bars):
        mean, low, high = bar.estimate
        axes.barh(row, mean - start, left=start, height=0.36, color=bar.colour, alpha=0.85)
        if high > low:
            axes.plot([low, high], [row, row], color=INK, linewidth=1, marker="|", markersize=5)
        label = shorten(printable(bar.label), 56)
        axes.text(0.005, row - 0.29, label, transform=across, fontsize=8.5, in_layout=False)
        axes.text(1, row - 0.29, figure(mean), transform=across, fontsize=8.5, ha="right", weight="bold")
    if chart.is_probability:
        axes.set(xlim=(0, 1), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.set_ylim(len(chart.bars) - 0.6, -0.7)
    axes.set_yticks([])
    axes.grid(axis="x")
    axes.set_xlabel(chart.unit)
