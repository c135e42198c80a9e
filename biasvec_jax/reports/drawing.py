"""Draws a chart with Matplotlib, at the width of a paper's column. Sizes are in inches, and type in points."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from biasvec_jax.reports.charts import Chart, HeatMap, Line, Look, Panel, Panels, Sweep, TradeOff

COLUMN_WIDTH = 3.3
STYLE: Any = {
    "text.parse_math": False,  # A dollar in a user's name is a dollar.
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

_CHANCE_COLOUR, _OVER_BUDGET_COLOUR = "#f1e9d2", "#8080801c"
_CHARACTERS_A_LINE = 56
_LINE_HEIGHT = 0.125
_MOST_LABELLED = 10  # In a panel with more points than this, only the chosen one says its λ.
_REACH_OF_INTERVALS = 1.5  # Beyond this many times the span of the values, an interval is cut off.
_TICKS, _ROUND = 5, (1, 2, 5, 10)


def draw(chart: Chart) -> Figure:
    """It expects `STYLE` to be in force, also when the figure is saved."""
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

    # The axis is linear within the budget, where the choice is made, and logarithmic beyond it.
    linear = chart.budget or 1
    costs = _finite([0, linear], *(line.x for line in lines))
    left, right = 1.2 * costs.min() - 0.08 * linear, 1.6 * costs.max()
    chosen = [line.high[line.chosen : line.chosen + 1] for line in lines if line.chosen is not None]
    top = 1.12 * (_finite([0], *_levels(chart.panels), *(line.y for line in lines), *chosen).max() or 1)
    beyond = linear * 10.0 ** np.arange(1, math.log10(right / linear))
    ticks = [0, *([linear / 2] if len(beyond) < 2 else []), linear, *beyond[:: math.ceil(len(beyond) / 2) or 1]]
    if not len(beyond):
        ticks += [factor * linear for factor in (2, 5) if factor * linear < right]

    for axes, panel in zip(all_axes, chart.panels, strict=True):
        axes.set_xscale("symlog", linthresh=linear, linscale=max(1, len(beyond)))
        axes.set(xlim=(left, right), ylim=(0, top))
        _set_ticks(axes, ticks)
        axes.axvspan(chart.budget, right, color=_OVER_BUDGET_COLOUR, linewidth=0, zorder=0.5)
        axes.axvline(chart.budget, color="black", linestyle="-.", linewidth=0.7)
        if panel.base is not None:
            axes.plot(0, panel.base, "*", color="black", markersize=11, zorder=1.9)
        points = sum(len(line.lambdas) for line in panel.lines if not line.look.is_control)
        for line in panel.lines:
            _path(axes, line, panel.base)
            _name_points(axes, line, all_of_them=len(chart.panels) == 1 and points <= _MOST_LABELLED)
    return figure


def _path(axes: Axes, line: Line, base: float | None) -> None:
    """The curve's points in the order of λ, through the base, which is its λ = 0."""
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
    levels = [*_levels(chart.panels), [level for level in (chart.ideal, chart.floor) if level is not None]]
    values = _finite(*levels, *(line.y for line in lines))
    ends = _finite(*(end for line in lines for end in (line.low, line.high)))
    reach = _REACH_OF_INTERVALS * np.ptp(values) if len(values) else 0
    ends = ends.clip(values.min() - reach, values.max() + reach) if reach else ends
    is_log = len(values) > 0 and chart.ideal != 0 and chart.floor is None and values.max() > 200 * values.min() > 0
    limits = (values.min() / 2, values.max() * 2) if is_log else _padded(_finite(values, ends), chart.floor)

    for axes, panel in zip(all_axes, chart.panels, strict=True):
        _lambda_axis(axes, lambdas)
        if is_log:
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter=ticker.StrMethodFormatter("{x:g}"), minor_locator=ticker.NullLocator())
        axes.set_ylim(limits)
        for level, style in ((panel.base, "-"), (chart.ideal, ":")):
            if level is not None:
                axes.plot(axes.get_xlim(), [level, level], style, color="black", linewidth=0.7)
        for number, line in enumerate(panel.lines):
            _curve(axes, line, lambdas, aside=(number - (len(panel.lines) - 1) / 2) / max(10, len(panel.lines)))
    return figure


def _curve(axes: Axes, line: Line, lambdas: Sequence[float], aside: float) -> None:
    """If the figure has only one λ, the curve's point is set `aside` by that share of the axis."""
    colour, style = line.look.colour, _style(line.look)
    if len(line.lambdas) > 1:
        axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.11, linewidth=0)
        axes.plot(line.x, line.y, color=colour, linestyle=style)
        _points(axes, line, line.x)
        return
    x = line.x if line.lambdas else np.array(lambdas[:1])
    if len(lambdas) == 1:
        x = x + aside * np.ptp(axes.get_xlim())
    if not line.lambdas:  # A method with no λ is a level.
        axes.plot(axes.get_xlim(), [line.y[0]] * 2, color=colour, linestyle=style, linewidth=0.8)
    axes.plot([x[0], x[0]], [line.low[0], line.high[0]], color=colour, linewidth=4, alpha=0.2)
    _points(axes, line, x)


def _lambda_axis(axes: Axes, lambdas: Sequence[float]) -> None:
    """Logarithmic if the values span more than a factor of ten, and then linear about 0 if they reach that."""
    sizes = [abs(lam) for lam in lambdas if lam] or [1.0]
    first, last = lambdas[0], lambdas[-1]
    if max(sizes) > 10 * min(sizes):
        axes.set_xscale("log") if first > 0 else axes.set_xscale("symlog", linthresh=min(sizes))
    scale = axes.xaxis.get_transform()
    axes.set_xlim(*scale.inverted().transform(np.array(_padded(scale.transform(np.array([first, last], float))))))
    if len(lambdas) <= _TICKS:
        _set_ticks(axes, lambdas)
    elif axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(_TICKS, steps=_ROUND))
    else:
        powers = 10.0 ** np.arange(math.ceil(math.log10(min(sizes))), math.floor(math.log10(max(sizes))) + 1)
        ticks = [tick for tick in (*-powers[::-1], 0, *powers) if first <= tick <= last]
        _set_ticks(axes, ticks[:: math.ceil(len(ticks) / (_TICKS - 1))] if len(ticks) > 1 else [first, last])


def _points(axes: Axes, line: Line, x: np.ndarray) -> None:
    """The method's marker while the model is sound, and a cross once it is not."""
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
    grid = figure.subplots(rows, columns, sharey=share, squeeze=False).ravel()
    for unused in grid[len(chart.panels) :]:
        unused.remove()
    if keys:
        figure.legend(handles=keys, loc="outside lower center", ncols=key_columns, frameon=False, columnspacing=1)
    for number, (axes, panel) in enumerate(zip(grid, chart.panels, strict=False)):
        axes.set_title(textwrap.shorten(panel.title, _CHARACTERS_A_LINE // columns + 2, placeholder="…"))
        axes.set_xlabel(
            _wrapped(chart.x_label, _CHARACTERS_A_LINE // columns) if number + columns >= len(chart.panels) else ""
        )
        axes.set_ylabel("" if number % columns else chart.y_label)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(_TICKS, steps=_ROUND))
        if panel.chance:
            axes.axhspan(*panel.chance, color=_CHANCE_COLOUR, linewidth=0, zorder=0)
    return figure, list(grid[: len(chart.panels)])


def _heat_map(chart: HeatMap) -> Figure:
    """It is as wide as its numbers need, which may be more than a column."""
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
    """One for each method, and for those of the marks that the figure has."""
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


def _set_ticks(axes: Axes, ticks: Sequence[float]) -> None:
    axes.xaxis.set(
        major_locator=ticker.FixedLocator(ticks),
        major_formatter=ticker.FixedFormatter([f"{float(f'{tick:.3g}'):g}" for tick in ticks]),
        minor_locator=ticker.NullLocator(),
    )


def _levels(panels: Sequence[Panel]) -> Iterator[Sequence[float]]:
    for panel in panels:
        yield [*(panel.chance or ()), *([] if panel.base is None else [panel.base])]


def _finite(*groups: Sequence[float] | np.ndarray) -> np.ndarray:
    values = np.concatenate([[], *groups], dtype=float)
    return values[np.isfinite(values)]


def _padded(values: np.ndarray, floor: float | None = None) -> tuple[float, float]:
    """Limits that hold the values with a margin."""
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    margin = 0.07 * (high - low) or 0.5 * abs(high) or 1
    return low - margin if floor is None else floor, high + margin


def _wrapped(text: str, characters: int) -> str:
    return "\n".join(textwrap.fill(line, characters, max_lines=3, placeholder="…") for line in text.split("\n"))
