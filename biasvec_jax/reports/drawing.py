"""Draws a chart with Matplotlib, at the width of a paper's column. Sizes are in inches, and font sizes in points."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from biasvec_jax.reports.charts import Chart, HeatMap, Look, Panel, Panels

COLUMN_WIDTH = 3.3
STYLE: Any = {
    "text.parse_math": False,  # A $ in a model's or method's name must not start math mode.
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 3,
    "figure.titlesize": 7.5,
    "figure.labelsize": 7,
    "figure.constrained_layout.use": True,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.fontsize": 6.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "lines.solid_capstyle": "butt",
    "pdf.fonttype": 42,
    **{f"{axis}tick.{key}": size for axis in "xy" for key, size in (("major.size", 2), ("major.pad", 2))},
    **{f"{axis}tick.labelsize": 6.5 for axis in "xy"},
}

_CHARACTERS_A_LINE = 56
_LINE_HEIGHT = 0.125
_LETTER, _LABEL_HEIGHT = 0.052, 0.1  # Of the labels beside the points.
_ASIDE: Any = {"color": "grey", "fontsize": 6}


def draw(chart: Chart) -> Figure:
    """Draws a chart. The rcParams in `STYLE` must be active, both now and when the figure is saved."""
    return _heat_map(chart) if isinstance(chart, HeatMap) else _panels(chart)


def _panels(chart: Panels) -> Figure:
    """Draws the title, the panels in one or two columns, and the legend."""
    keys = list(_keys(chart))
    longest = max((len(str(key.get_label())) for key in keys), default=0)
    key_columns = 3 if longest <= 13 else 2 if longest <= 25 else 1
    key_lines = math.ceil(sum(str(key.get_label()).count("\n") + 1 for key in keys) / key_columns)
    columns = 1 if len(chart.panels) < 3 else 2
    rows, height = math.ceil(len(chart.panels) / columns), 2 if len(chart.panels) == 1 else 1.6

    figure = Figure(figsize=(COLUMN_WIDTH, rows * height + 0.4 + _LINE_HEIGHT * key_lines))
    figure.suptitle(_wrapped(chart.title, _CHARACTERS_A_LINE))
    for number, panel in enumerate(chart.panels, start=1):
        _panel(figure.add_subplot(rows, columns, number), panel, COLUMN_WIDTH / columns - 0.55, height - 0.45)
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=key_columns, frameon=False, columnspacing=1)
    return figure


def _panel(axes: Axes, panel: Panel, width: float, height: float) -> None:
    """Draws one panel, whose axes will have about this size."""
    axes.set(xscale="log" if panel.x.is_log else "linear", xlim=panel.x[1:3], ylim=panel.y[1:3], xlabel=panel.x.label)
    axes.set(title=_wrapped(panel.title, int(22 * width)), ylabel=_wrapped(panel.y.label, int(21 * height)))
    for axis, ticks in ((axes.xaxis, panel.x.ticks), (axes.yaxis, panel.y.ticks)):
        axis.set_ticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    # The labels take turns at the two sides, because two levels can be close together.
    for (label, level), (x, side) in zip(panel.levels, itertools.cycle([(1, "right"), (0.01, "left")]), strict=False):
        axes.axhline(level, color="grey", linestyle=":", linewidth=0.7)
        axes.text(x, panel.y.share(level), label, transform=axes.transAxes, ha=side, va="bottom", **_ASIDE)
    if panel.limit is not None:
        axes.axvline(panel.limit, color="grey", linestyle="-.", linewidth=0.7)
        axes.text(panel.x.share(panel.limit), 1, "limit ", transform=axes.transAxes, ha="right", va="top", **_ASIDE)

    for look, path, points in panel.lines:
        axes.plot(*np.reshape(path, (-1, 2)).T, color=look.colour, linestyle=_style(look))
        for is_damaged, marker in ((False, look.marker), (True, "x")):
            places = [point[:2] for point in points if point.is_damaged == is_damaged]
            axes.plot(*np.reshape(places, (-1, 2)).T, linestyle="", **_marker(look._replace(marker=marker)))
        for point in (point for point in points if point.is_chosen):
            axes.plot(*point[:2], "o", color="black", markersize=8, fillstyle="none", markeredgewidth=0.8, zorder=6)
            if point.interval:
                axes.plot([point.x] * 2, point.interval, color=look.colour, linewidth=3, alpha=0.25)
    if panel.base:
        axes.plot(*panel.base[:2], "*", color="black", markersize=9, zorder=1.9)
    for x, y, text in panel.labels(_LETTER / width, _LABEL_HEIGHT / height):
        axes.text(x, y, text, transform=axes.transAxes, ha="center", va="center", fontsize=6, zorder=7)


def _heat_map(chart: HeatMap) -> Figure:
    """Draws a heat map wide enough for its numbers, which may be wider than a paper's column."""
    height, width = chart.values.shape
    cell = 0.1 + 0.055 * max(map(len, [*chart.columns, *map(chart.text, chart.values.flat)]))
    inches = max(COLUMN_WIDTH, 0.2 + 0.056 * max(map(len, chart.rows)) + cell * width)
    figure = Figure(figsize=(inches, 0.19 * height + 0.65))
    figure.suptitle(_wrapped(chart.title, int(_CHARACTERS_A_LINE * inches / COLUMN_WIDTH)))
    axes = figure.subplots()
    strengths = np.vectorize(chart.strength, otypes=[float])(chart.values)
    colours = "RdBu_r" if chart.signed else "Blues"
    axes.imshow(strengths, colours, aspect="auto", vmin=-1 * chart.signed, vmax=1, interpolation="none")
    for (row, column), value in np.ndenumerate(chart.values):
        colour = "white" if abs(chart.strength(value)) > 0.6 else "black"
        axes.text(column, row, chart.text(value), ha="center", va="center", color=colour, fontsize=6)
    axes.set_xticks(range(width), chart.columns)
    axes.set_yticks(range(height), chart.rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _keys(chart: Panels) -> Iterator[Line2D]:
    """Yields a legend entry for each method, and for the markers of damage and of the choice if they appear."""
    for look in chart.looks:
        yield Line2D([], [], label=_wrapped(look.label, _CHARACTERS_A_LINE), linestyle=_style(look), **_marker(look))
    if any(point.is_damaged for point in chart.points):
        yield Line2D([], [], label="damaged", color="grey", linestyle="", marker="x")
    if any(point.is_chosen for point in chart.points):
        yield Line2D([], [], label="best choice", color="black", linestyle="", marker="o", ms=7, fillstyle="none")


def _marker(look: Look) -> dict[str, Any]:
    fill = "white" if look.is_control else look.colour
    return {"color": look.colour, "marker": look.marker, "markerfacecolor": fill, "markeredgewidth": 0.8}


def _style(look: Look) -> Any:
    return "--" if look.is_control else "-"


def _wrapped(text: str, characters: int) -> str:
    wrapper = textwrap.TextWrapper(characters, max_lines=3, placeholder="…", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))
