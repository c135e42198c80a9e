"""Draws a chart with Matplotlib, at the width of a paper's column. Sizes are in inches, and font sizes in points."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from biasvec_jax.reports.charts import Chart, HeatMap, Line, Look, Panels, Sweep, TradeOff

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
    "axes.xmargin": 0.07,
    "axes.ymargin": 0.1,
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

_CHANCE_COLOUR, _OVER_BUDGET_COLOUR = "#f1e9d2", "#8080801c"
_CHARACTERS_A_LINE = 56
_LINE_HEIGHT = 0.125
_MOST_LABELLED = 10  # In a panel with more points than this, only the best edit is labelled with its λ.
_REACH_OF_INTERVALS = 1.5  # The axis cuts off an interval that extends beyond this many times the values' range.
_TICKS, _ROUND = 5, (1, 2, 5, 10)


def draw(chart: Chart) -> Figure:
    """Draws a chart. The rcParams in `STYLE` must be active, both now and when the figure is saved."""
    if isinstance(chart, HeatMap):
        return _heat_map(chart)
    if isinstance(chart, TradeOff):
        return _tradeoff(chart)
    if isinstance(chart, Sweep):
        return _sweep(chart)
    return _training_losses(chart)


def _training_losses(chart: Panels) -> Figure:
    figure, all_axes = _lay_out(chart, keys=[], share=False)
    for axes, panel in zip(all_axes, chart.panels, strict=True):
        for line in panel.lines:
            axes.plot(line.x, line.y, color=line.look.colour, linewidth=0.8, marker="." if len(line.x) == 1 else "")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(_TICKS, steps=_ROUND, integer=True))
    return figure


def _tradeoff(chart: TradeOff) -> Figure:
    lines = [line for panel in chart.panels for line in panel.lines]
    keys = [*_keys(chart), _key("base", "black", "", marker="*", markersize=8), _key("budget", "black", "-.")]
    if any(line.chosen is not None for line in lines):
        keys.append(_key("best choice", "black", "", marker="o", markersize=7, fillstyle="none"))
    figure, all_axes = _lay_out(chart, keys)

    # The cost axis is linear within the budget, where the choice is made, and logarithmic beyond it.
    linear = chart.budget or 1
    highest = _finite([linear], *(line.x for line in lines)).max()
    decades = int(math.log10(highest / linear))
    step = math.ceil(decades / 2)  # At most two ticks fit beyond the budget.
    beyond = 10.0 ** np.arange(step, decades + 1, step) if decades else (2, 5)
    shared = all_axes[0]
    shared.set_xscale("symlog", linthresh=linear, linscale=max(1, decades))
    shared.xaxis.set_major_locator(ticker.FixedLocator([linear * multiple for multiple in (0, 0.5, 1, *beyond)]))
    _plain_numbers(shared.xaxis)

    for axes, panel in zip(all_axes, chart.panels, strict=True):
        axes.axvspan(chart.budget, 1.6 * highest, color=_OVER_BUDGET_COLOUR, linewidth=0, zorder=0.5)
        axes.axvline(chart.budget, color="black", linestyle="-.", linewidth=0.7)
        if panel.base is not None:
            axes.plot(0, panel.base, "*", color="black", markersize=11, zorder=1.9)
        points = sum(len(line.lambdas) for line in panel.lines if not line.look.is_control)
        for line in panel.lines:
            _path(axes, line, panel.base)
            _name_points(axes, line, all_of_them=len(chart.panels) == 1 and points <= _MOST_LABELLED)
    shared.update_datalim([(0, 0)])
    shared.set(xlim=(None, 1.6 * highest), ylim=(0, None))
    return figure


def _path(axes: Axes, line: Line, base: float | None) -> None:
    """Connects a curve's points in the order of λ, passing through the base model at λ = 0."""
    x, y = line.x, line.y
    if line.lambdas and base is not None:
        at = int(np.searchsorted(line.lambdas, 0))
        x, y = np.insert(x, at, 0), np.insert(y, at, base)
    axes.plot(x, y, color=line.look.colour, linestyle=_style(line.look))
    _points(axes, line, line.x)
    if line.chosen is not None:
        cost, bias, low, high = (values[line.chosen] for values in (line.x, line.y, line.low, line.high))
        axes.plot([cost, cost], [low, high], color=line.look.colour, linewidth=3, alpha=0.25)
        axes.plot(cost, bias, "o", color="black", markersize=8, fillstyle="none", markeredgewidth=0.8, zorder=6)


def _name_points(axes: Axes, line: Line, all_of_them: bool) -> None:
    for at, lam in enumerate(line.lambdas):
        if at == line.chosen or (all_of_them and not line.look.is_control):
            place, offset = (line.x[at], line.y[at]), (5, 3) if at == line.chosen else (3, 3)
            axes.annotate(f"λ={lam:.3g}", place, offset, textcoords="offset points", fontsize=6, zorder=7)


def _sweep(chart: Sweep) -> Figure:
    lines = [line for panel in chart.panels for line in panel.lines]
    keys = [*_keys(chart), _key("base", "black", "-", linewidth=0.7)]
    if chart.ideal is not None:
        keys.append(_key("ideal", "black", ":", linewidth=0.8))
    if any(np.isfinite(line.low).any() for line in lines):
        keys.append(_key("95% interval", "grey", "-", linewidth=5, alpha=0.25))
    figure, all_axes = _lay_out(chart, keys)

    lambdas = sorted({lam for line in lines for lam in line.lambdas}) or [1.0]
    _lambda_axis(all_axes[0], lambdas)
    for axes, panel in zip(all_axes, chart.panels, strict=True):
        for level, style in ((panel.base, "-"), (chart.ideal, ":")):
            if level is not None:
                axes.axhline(level, linestyle=style, color="black", linewidth=0.7)
        for number, line in enumerate(panel.lines):
            _curve(axes, line, lambdas, aside=(number - (len(panel.lines) - 1) / 2) / max(10, len(panel.lines)))
    _value_axis(all_axes[0], chart)
    return figure


def _curve(axes: Axes, line: Line, lambdas: Sequence[float], aside: float) -> None:
    """Draws one method's values. In a figure with only one λ, the point moves right by `aside`, to avoid overlap."""
    colour, style = line.look.colour, _style(line.look)
    if len(line.lambdas) > 1:
        axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.11, linewidth=0)
        axes.plot(line.x, line.y, color=colour, linestyle=style)
        _points(axes, line, line.x)
        return
    x = np.array(line.lambdas or lambdas[:1]) + (aside if len(lambdas) == 1 else 0)
    if not line.lambdas:  # A method with no λ is a horizontal line.
        axes.axhline(line.y[0], color=colour, linestyle=style, linewidth=0.8)
    axes.plot([x[0], x[0]], [line.low[0], line.high[0]], color=colour, linewidth=4, alpha=0.2)
    _points(axes, line, x)


def _lambda_axis(axes: Axes, lambdas: Sequence[float]) -> None:
    """Uses a log scale if λ spans more than a factor of ten, or a symlog scale if some λ is also 0 or negative."""
    sizes = [abs(lam) for lam in lambdas if lam] or [1.0]
    if len(lambdas) == 1:
        axes.set_xlim(lambdas[0] - 0.5, lambdas[0] + 0.5)
    elif max(sizes) > 10 * min(sizes):
        axes.set_xscale("log") if lambdas[0] > 0 else axes.set_xscale("symlog", linthresh=min(sizes))
    if len(lambdas) <= _TICKS:
        axes.xaxis.set_major_locator(ticker.FixedLocator(lambdas))
    elif axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(_TICKS, steps=_ROUND))
    else:
        is_short = lambdas[0] > 0 and lambdas[-1] < 100 * lambdas[0]  # Such an axis may hold only one power of ten.
        axes.locator_params("x", numticks=_TICKS, subs=(1, 3) if is_short else (1,))
    _plain_numbers(axes.xaxis)


def _value_axis(axes: Axes, chart: Sweep) -> None:
    """Adjusts Matplotlib's automatic limits, so that neither a huge value nor a wide interval flattens the curves."""
    levels = [chart.ideal, chart.floor, *(panel.base for panel in chart.panels)]
    chances = [panel.chance for panel in chart.panels if panel.chance]
    values = _finite(np.array(levels, float), *chances, *(line.y for panel in chart.panels for line in panel.lines))
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if chart.ideal != 0 and chart.floor is None and high > 200 * low > 0:
        axes.set(yscale="log", ylim=(low / 2, high * 2))
        _plain_numbers(axes.yaxis)
    elif reach := _REACH_OF_INTERVALS * (high - low):
        axes.set_ylim(*np.clip(axes.get_ylim(), low - reach, high + reach))
    axes.set_ylim(bottom=chart.floor)


def _points(axes: Axes, line: Line, x: np.ndarray) -> None:
    """Draws healthy models with the method's marker, and damaged or collapsed models with a cross."""
    look, damaged = line.look, line.is_damaged
    if not damaged.all():
        fill = "white" if look.is_control else look.colour
        axes.plot(x[~damaged], line.y[~damaged], look.marker, color=look.colour, markerfacecolor=fill, mew=0.7)
    if damaged.any():
        axes.plot(x[damaged], line.y[damaged], "x", color=look.colour, markersize=3.5, mew=0.9)


def _lay_out(chart: Panels, keys: Sequence[Line2D], share: bool = True) -> tuple[Figure, list[Axes]]:
    """Makes the title, the panels in one or two columns, and the legend. With `share`, the panels share their axes."""
    longest = max((len(str(key.get_label())) for key in keys), default=0)
    key_columns = 3 if longest <= 13 else 2 if longest <= 25 else 1
    key_lines = math.ceil(sum(str(key.get_label()).count("\n") + 1 for key in keys) / key_columns)
    columns = min(2, len(chart.panels))
    rows = math.ceil(len(chart.panels) / columns)

    figure = Figure(figsize=(COLUMN_WIDTH, rows * (2 if columns == 1 else 1.35) + 0.6 + _LINE_HEIGHT * key_lines))
    figure.suptitle(_wrapped(chart.title, _CHARACTERS_A_LINE))
    grid = figure.subplots(rows, columns, sharex=share, sharey=share, squeeze=False).ravel()
    for unused in grid[len(chart.panels) :]:
        unused.remove()
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=key_columns, frameon=False, columnspacing=1)
    for number, (axes, panel) in enumerate(zip(grid, chart.panels, strict=False)):
        axes.set_title(textwrap.shorten(panel.title, _CHARACTERS_A_LINE // columns + 2, placeholder="…"))
        axes.tick_params(labelbottom=True)
        if number // columns == rows - 1:
            axes.set_xlabel(_wrapped(chart.x_label, _CHARACTERS_A_LINE // columns))
        axes.set_ylabel("" if number % columns else chart.y_label)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(_TICKS, steps=_ROUND))
        if panel.chance:
            axes.axhspan(*panel.chance, color=_CHANCE_COLOUR, linewidth=0, zorder=0)
    return figure, list(grid[: len(chart.panels)])


def _heat_map(chart: HeatMap) -> Figure:
    """Draws a heat map wide enough for its numbers, which may be wider than a paper's column."""
    height, width = chart.values.shape
    cell = 0.1 + 0.055 * max(map(len, [*chart.columns, *map(chart.text, chart.values.flat)]))
    inches = max(COLUMN_WIDTH, 0.2 + 0.056 * max(map(len, chart.rows)) + cell * width)
    figure = Figure(figsize=(inches, 0.19 * height + 0.65))
    figure.suptitle(_wrapped(chart.title, int(_CHARACTERS_A_LINE * inches / COLUMN_WIDTH)))
    axes = figure.subplots()
    limit = chart.limit or np.nanmax(np.abs(chart.values), initial=1e-12)
    colours = "RdBu_r" if chart.signed else "Blues"
    axes.imshow(chart.values, colours, aspect="auto", vmin=-limit * chart.signed, vmax=limit, interpolation="none")
    for (row, column), value in np.ndenumerate(chart.values):
        colour = "white" if abs(value) > 0.6 * limit else "black"
        axes.text(column, row, chart.text(value), ha="center", va="center", color=colour, fontsize=6)
    axes.set_xticks(range(width), chart.columns)
    axes.set_yticks(range(height), chart.rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _keys(chart: Panels) -> Iterator[Line2D]:
    """Yields a legend entry for each method, and for the damage marker and the chance level if they appear."""
    lines = [line for panel in chart.panels for line in panel.lines]
    for look in dict.fromkeys(line.look for line in lines):
        fill = "white" if look.is_control else look.colour
        label = _wrapped(look.label, _CHARACTERS_A_LINE)
        yield _key(label, look.colour, _style(look), marker=look.marker, markerfacecolor=fill, mew=0.7)
    if any(line.is_damaged.any() for line in lines):
        yield _key("damaged", "grey", "", marker="x")
    if any(panel.chance for panel in chart.panels):
        yield _key("chance level", _CHANCE_COLOUR, "-", linewidth=5)


def _key(label: str, colour: str, style: Any, **options: Any) -> Line2D:
    return Line2D([], [], label=label, color=colour, linestyle=style, **options)


def _style(look: Look) -> str:
    return "--" if look.is_control else "-"


def _plain_numbers(axis: Axis) -> None:
    """Labels ticks as 0.354 and 1000, also on a log scale, and removes the minor ticks."""
    axis.set_major_formatter(lambda tick, _: f"{float(f'{tick:.3g}'):g}")
    axis.set_minor_locator(ticker.NullLocator())


def _finite(*groups: Sequence[float] | np.ndarray) -> np.ndarray:
    values = np.concatenate([[], *groups], dtype=float)
    return values[np.isfinite(values)]


def _wrapped(text: str, characters: int) -> str:
    wrapper = textwrap.TextWrapper(characters, max_lines=3, placeholder="…", break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))
