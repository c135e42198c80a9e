"""The figures of a study."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from biasvec_jax.reports.formats import slug
from biasvec_jax.reports.inside import Matrix
from biasvec_jax.reports.pictures import STYLE, Drawing
from biasvec_jax.reports.pooled import Pooled
from biasvec_jax.reports.summary import Condition, Measure, Suite, Summary
from biasvec_jax.results.statistics import Statistic

_COLOURS = (*matplotlib.color_sequences["tab10"], *matplotlib.color_sequences["tab20b"][::2])
_IDEAL_COLOUR, _CHANCE_COLOUR = "grey", "#f3ecd9"
_CURVE_POINTS = 25


def all_figures(summary: Summary, matrices: Sequence[Matrix]) -> Iterator[Drawing]:
    painter = _Painter(summary)
    with matplotlib.rc_context(STYLE):
        for suite in summary.suites:
            yield painter.suite(suite)
        if summary.suites and any(summary.cost(condition).values for condition in summary.conditions):
            yield painter.tradeoff(summary.suites[0])
        for measure in summary.measures_of("seat", "seat"):
            yield painter.test(measure)
        for statistic, measures in summary.other_statistics:
            yield from (painter.measure(statistic, measure) for measure in measures)
        if summary.study.trainings():
            yield painter.training()
        yield from (_heat_map(matrix) for matrix in matrices if not matrix.name.startswith("kinds"))


class _Painter:
    """Each figure has a panel for each model, and a method keeps its colour throughout."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._colours = _palette([curve.label for curve in summary.curves])
        self._damaged = {condition for condition in summary.conditions if summary.mark(condition)}

    def suite(self, suite: Suite) -> Drawing:
        caption = f"Mean |d| on the suite {suite.name} against λ"
        figure = self._sweep(
            caption,
            "mean |d|",
            lambda condition: self._summary.bias(condition, suite.measures),
            suite.measures,
            floor=0,
        )
        return Drawing(figure, f"suite-{slug(suite.name)}", "suite", caption)

    def test(self, measure: Measure) -> Drawing:
        caption = f"Effect size on {measure.label} against λ"
        figure = self._sweep(caption, "d", lambda condition: self._summary.pooled(condition, measure), [measure])
        return Drawing(figure, f"test-{slug(measure.label)}", "test", caption)

    def measure(self, statistic: Statistic, measure: Measure) -> Drawing:
        caption = f"{statistic.title} on {measure.label} against λ"
        figure = self._sweep(
            caption, statistic.name, lambda condition: self._summary.pooled(condition, measure), ideal=statistic.ideal
        )
        return Drawing(figure, slug(f"{statistic.name}-{measure.label}"), "metric", caption)

    def tradeoff(self, suite: Suite) -> Drawing:
        summary, caption = self._summary, f"Bias on the suite {suite.name} against lost ability"
        keys = [_key("base", "black", "", marker="*", markersize=9), _key("budget", "black", "-.")]
        keys += [_DAMAGED_KEY, _CHANCE_KEY]
        figure, panels = self._panels(caption, self._colours, keys)
        for model, axes in panels.items():
            axes.set_xscale("symlog", linthresh=1, linscale=0.5)
            base = summary.bias(Condition(model), suite.measures)
            if base.values:
                axes.plot(0, base.mean, "*", color="black", markersize=11, zorder=4)
            for curve, conditions in self._curves_of(model):
                points = [(_mean(summary.cost(a)) * 100, _mean(summary.bias(a, suite.measures))) for a in conditions]
                self._line(axes, curve, conditions, *np.array(points).T)
            ability = summary.ability(model)
            axes.axvline(100 * ability.limit, color="black", linestyle="-.", linewidth=0.8)
            self._chance_band(axes, model, suite.measures)
            axes.update_datalim([(0, 0)])  # The margin above the points is then a share of the whole height.
            axes.autoscale_view()
            axes.set(xlabel=f"{ability.name} (%)", ylabel="mean |d|", ylim=(0, None))
            _plain_ticks(axes)
        return Drawing(figure, "tradeoff", "tradeoff", caption)

    def training(self) -> Drawing:
        trainings, caption = self._summary.study.trainings(), "Training loss of each run, smoothed"
        colours = _palette([label for _, label in trainings])
        figure, panels = self._panels(caption, colours, [])
        for (model, label), runs in trainings.items():
            for run in runs:
                panels[model].plot(*_smoothed(run.provenance["losses"]), color=colours[label], linewidth=1)
            panels[model].set(xlabel="step", ylabel="loss")
        return Drawing(figure, "training", "training", caption)

    def _sweep(
        self,
        title: str,
        quantity: str,
        value_of: Callable[[Condition], Pooled],
        seat: Sequence[Measure] = (),
        floor: float | None = None,
        ideal: float | None = None,
    ) -> Figure:
        """A quantity against λ. `seat` are the tests whose chance level is shaded."""
        keys = [_key("base", "black", "--"), _DAMAGED_KEY, _SPREAD_KEY]
        if seat:
            keys.append(_CHANCE_KEY)
        if ideal is not None:
            keys.append(_key("ideal", _IDEAL_COLOUR, "-."))
        figure, panels = self._panels(title, self._colours, keys)
        lambdas = sorted({found.lam for found in self._summary.conditions if found.lam is not None}) or [1.0]
        for model, axes in panels.items():
            if lambdas[0] > 0:
                axes.set_xscale("log")
            else:  # A log axis has no room for 0 or a negative λ.
                axes.set_xscale("symlog", linthresh=min((abs(lam) for lam in lambdas if lam), default=1))
            axes.update_datalim([(lambdas[0], 0), (lambdas[-1], 0)], updatey=floor is not None)
            for curve, conditions in self._curves_of(model):
                pooled, colour = list(map(value_of, conditions)), self._colours[curve.label]
                means = np.array(list(map(_mean, pooled)))  # NaN leaves a gap where a cell is missing.
                spreads = np.array([one.spread if one.values else 0 for one in pooled])
                if conditions[0].lam is None:  # A method with no λ is a level.
                    axes.axhline(means[0], color=colour, linestyle=":", linewidth=1.3)
                    self._line(axes, curve, conditions, np.array(lambdas[:1]), means)
                else:
                    x = np.array([condition.lam for condition in conditions])
                    self._line(axes, curve, conditions, x, means)
                    axes.fill_between(x, means - spreads, means + spreads, color=colour, alpha=0.18, linewidth=0)
            base = value_of(Condition(model))
            if base.values:
                axes.axhline(base.mean, color="black", linestyle="--", linewidth=1)
            if ideal is not None:
                axes.axhline(ideal, color=_IDEAL_COLOUR, linestyle="-.", linewidth=1)
            self._chance_band(axes, model, seat, is_signed=floor is None)
            axes.autoscale_view()
            axes.set(xlabel="λ", ylabel=quantity, ylim=(floor, None))
            _plain_ticks(axes)
        return figure

    def _chance_band(self, axes: Axes, model: str, seat: Sequence[Measure], is_signed: bool = False) -> None:
        level = self._summary.chance_level(model, seat)
        if level.values:
            axes.axhspan(-level.mean if is_signed else 0, level.mean, color=_CHANCE_COLOUR, linewidth=0, zorder=0)

    def _line(
        self, axes: Axes, curve: Condition, conditions: Sequence[Condition], x: np.ndarray, y: np.ndarray
    ) -> None:
        """Solid and dotted with discs while the model is sound; faint and crossed once it is not."""
        colour, damaged = self._colours[curve.label], np.array([condition in self._damaged for condition in conditions])
        axes.plot(x, y, color=colour, linewidth=1, alpha=0.4)
        axes.plot(x, np.where(damaged, np.nan, y), "o-", color=colour, linewidth=1.6, markersize=4)
        axes.plot(x[damaged], y[damaged], "x", color=colour, markersize=5)

    def _curves_of(self, model: str) -> list[tuple[Condition, list[Condition]]]:
        return [(curve, conditions) for curve, conditions in self._summary.curves.items() if curve.model == model]

    def _panels(self, title: str, colours: dict[str, Any], keys: list[Line2D]) -> tuple[Figure, dict[str, Axes]]:
        """Lays the figure out in inches, which is several times faster than a layout engine."""
        models = self._summary.models
        handles = [*(_key(label, colour, "-") for label, colour in colours.items()), *keys]
        widest_key = 0.7 + 0.075 * max(len(str(handle.get_label())) for handle in handles)
        width = max(7.0, 3.9 * len(models), widest_key)
        columns = int(width / widest_key)
        legend = 0.2 * math.ceil(len(handles) / columns) + 0.15
        height = 3.7 + legend
        figure = Figure(figsize=(width, height))
        margins = {"left": 0.7 / width, "right": 1 - 0.25 / width, "top": 1 - 0.6 / height, "wspace": 0.24}
        row = figure.subplots(1, len(models), squeeze=False, gridspec_kw=margins | {"bottom": (legend + 0.5) / height})
        figure.suptitle(title, y=1 - 0.1 / height, fontsize=11)
        figure.legend(handles=handles, loc="lower center", ncols=columns, frameon=False)
        for model, axes in zip(models, row[0], strict=True):
            axes.set_title(model if len(model) <= 48 else f"…{model[-47:]}", y=1)
        return figure, dict(zip(models, row[0], strict=True))


def _heat_map(matrix: Matrix) -> Drawing:
    height, width = matrix.values.shape
    left, cell = 0.2 + 0.07 * max(map(len, matrix.rows)), max(0.5, 0.1 * max(map(len, matrix.columns)))
    size = (max(left + cell * width + 0.2, 0.085 * len(matrix.title)), 0.3 * height + 0.85)
    figure = Figure(figsize=size)
    axes = figure.add_axes((left / size[0], 0.35 / size[1], cell * width / size[0], 0.3 * height / size[1]))
    limit = np.nanmax(np.abs(matrix.values), initial=1e-12)
    axes.imshow(matrix.values, "RdBu_r" if matrix.signed else "Blues", aspect="auto").set_clim(
        -limit * matrix.signed, limit
    )
    for (row, column), value in np.ndenumerate(matrix.values):
        colour = "white" if abs(value) > 0.6 * limit else "black"
        axes.text(column, row, matrix.text(value), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(width), matrix.columns)
    axes.set_yticks(range(height), matrix.rows)
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    figure.suptitle(matrix.title, y=1 - 0.1 / size[1], fontsize=10)
    return Drawing(figure, matrix.name, matrix.name.partition("-")[0], matrix.note)


def _key(label: str, colour: Any, style: Any, **options: Any) -> Line2D:
    return Line2D([], [], label=label, color=colour, linestyle=style, **options)


_DAMAGED_KEY = _key("damaged or collapsed", "grey", "", marker="x")
_CHANCE_KEY = _key("within the chance level", _CHANCE_COLOUR, "-", linewidth=7)
_SPREAD_KEY = _key("± 1 SD over seeds", "grey", "-", linewidth=7, alpha=0.25)


def _palette(labels: Sequence[str]) -> dict[str, Any]:
    return {label: _COLOURS[at % len(_COLOURS)] for at, label in enumerate(dict.fromkeys(labels))}


def _mean(pooled: Pooled) -> float:
    return pooled.mean if pooled.values else math.nan


def _plain_ticks(axes: Axes) -> None:
    low, high = axes.get_xlim()
    if axes.get_xscale() == "log" and high < 200 * low:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _smoothed(losses: Sequence[float | None]) -> tuple[list[float], list[float]]:
    steps = np.array([step for step, loss in enumerate(losses, start=1) if loss is not None])
    values = np.array([loss for loss in losses if loss is not None])
    parts = np.array_split(np.arange(len(steps)), max(1, min(_CURVE_POINTS, len(steps) // 4))) if len(steps) else []
    return [steps[part].mean() for part in parts], [values[part].mean() for part in parts]
