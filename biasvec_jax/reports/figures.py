"""Builds the charts of a study. Each chart is about one model, and has a panel for each category.

The axes are scaled to the healthy edits, because a damaged model's scores mean little and can be far larger. Each
metric gets one chart, and the tables have every statistic and test.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.choice import Chooser, mildest
from biasvec_jax.analysis.estimates import measures_in
from biasvec_jax.analysis.headline import Headline, headlines
from biasvec_jax.analysis.keys import Condition, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports.charts import Axis, Chart, HeatMap, Line, Look, Panel, Panels, Point
from biasvec_jax.reports.tables import CHANCE, mark
from biasvec_jax.results import health
from biasvec_jax.results.formats import slug
from biasvec_jax.results.paths import shortener

# Okabe and Ito's colour-blind-safe palette without its yellow and black, then three colours from Paul Tol's.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288", "#777777")
_USUAL_COLOURS = dict(zip(("fair", "bias_vector", "contrast"), _COLOURS, strict=False))  # The same in all reports.
_MARKERS = "os^Dv<>phdP"  # Markers also tell methods apart when there are more methods than colours.
_CURVE_POINTS = 25
_REACH = 2  # A damaged edit or a limit is in view if it lies within this many times the healthy edits' range.


def all_figures(choosers: Sequence[Chooser], matrices: Sequence[HeatMap]) -> Iterator[Chart]:
    summary = choosers[0].summary
    looks = looks_of(summary)
    models = [_OfModel(choosers, model, looks) for model in summary.models]
    for charts in (_OfModel.tradeoff, _OfModel.sweeps, _OfModel.losses):
        yield from (chart for model in models if model.curves for chart in charts(model))
    yield from (matrix for matrix in matrices if not matrix.name.startswith("kinds"))


def looks_of(summary: Summary) -> dict[Condition, Look]:
    """Gives each curve its look. A method has one colour, and its variants and combinations have different markers."""
    curves = sorted(summary.curves, key=summary.is_control)
    labels: dict[str, dict[str, None]] = collections.defaultdict(dict)  # By method.
    for curve in curves:
        labels[curve.method][curve._replace(category=None).label] = None
    usual = {method: colour for method, colour in _USUAL_COLOURS.items() if method in labels}
    spare = itertools.cycle(colour for colour in _COLOURS if colour not in usual.values())
    colours = {method: usual.get(method) or next(spare) for method in labels}
    looks = {}
    for curve in curves:
        label, colour = curve._replace(category=None).label, colours[curve.method]
        marker = list(labels).index(curve.method) + list(labels[curve.method]).index(label)
        if len(labels[curve.method]) == 1:  # The legend need not name a method's only variant.
            label = curve.method_label
        looks[curve] = Look(label, colour, _MARKERS[marker % len(_MARKERS)], summary.is_control(curve))
    return looks


class _OfModel:
    """The figures of one model."""

    def __init__(self, choosers: Sequence[Chooser], model: str, looks: dict[Condition, Look]) -> None:
        self._choosers, self._model, self._looks = choosers, model, looks
        self._summary, self._changes = choosers[0].summary, choosers[0].changes
        self._title = shortener(self._summary.study)(model)
        self.curves = [curve for curve in looks if curve.model == model]
        categories = dict.fromkeys(curve.category for curve in self.curves if curve.category)
        # A method that has no category is in every panel.
        self._curves_by_category = {
            category: [curve for curve in self.curves if curve.category in (None, category)]
            for category in categories or [None]
        }

    def tradeoff(self) -> Iterator[Panels]:
        """Yields bias against cost. The bias is that of the verdict, on the held-out part."""
        panels = list(filter(None, map(self._tradeoff, self._curves_by_category)))
        if panels:
            caption = (
                f"{self._title}: bias against cost, which is the {costs.ability(self._summary, self._model).name}."
            )
            yield Panels(self._name("tradeoff"), "tradeoff", self._title, caption, panels)

    def sweeps(self) -> Iterator[Panels]:
        """Yields each headline measure against λ, if any method has several values of λ."""
        found: dict[Headline, list[Panel]] = collections.defaultdict(list)
        for category, curves in self._curves_by_category.items():
            if any(len(self._summary.curves[curve]) > 1 for curve in curves):
                for headline in headlines(self._summary, category):
                    found[headline] += filter(None, [self._sweep(category, headline)])
        for headline, panels in found.items():
            if panels:
                caption = f"{self._title}: {headline.label} against λ."
                yield Panels(self._name(slug(headline.name)), "sweep", self._title, caption, panels)

    def losses(self) -> Iterator[Panels]:
        """Yields the training losses, with a panel for each training and a line for each seed."""
        colours, panels = {curve.method: look.colour for curve, look in self._looks.items()}, []
        for (model, label), runs in self._summary.study.trainings().items():
            paths = [list(zip(*_smoothed(run.provenance["losses"]), strict=True)) for run in runs]
            if model == self._model and (points := list(itertools.chain(*paths))):
                look = Look("", colours.get(runs[0].provenance["method"], "black"), "o")
                lines = [Line(look, path, [Point(*path[0])] if len(path) == 1 else []) for path in paths]
                steps, losses = zip(*points, strict=True)
                panels.append(Panel(label, Axis.around("step", [0, *steps]), Axis.around("loss", losses), lines))
        if panels:
            caption = f"{self._title}: the smoothed training loss, with a line for each seed."
            yield Panels(self._name("training"), "training", self._title, caption, panels)

    def _tradeoff(self, category: str | None) -> Panel | None:
        summary, chooser = self._summary, self._chooser(category)
        metric, limit = chooser.metric, 100 * costs.ability(summary, self._model).limit
        tests = "held out" if metric.held_out.measures else ""
        bias = Headline("", metric.title, tests, metric.reported, metric.format, 0)
        base = self._base(bias) if metric.whole.measures else None
        points = {
            edit: point._replace(x=100 * cost.mean, interval=point.interval if point.is_chosen else None)
            for edit, point in self._points(category, bias).items()
            if base and (cost := costs.cost(summary, edit)).count
        }
        if not (base and points):
            return None
        lines = []
        for curve in self._curves_by_category[category]:
            own = {edit.lam: points[edit] for edit in summary.curves[curve] if edit in points}
            through_base = [] if None in own else sorted((own | {0: base}).items())
            lines.append(Line(self._looks[curve], [point[:2] for _, point in through_base], list(own.values())))

        shown = [base, *(points[edit] for edit in self._to_scale_by(points))]
        reach = _REACH * max(point.x for point in shown)
        # Damaged edits that cost little widen the cost axis, to show where damage begins. Their bias sets no scale.
        nearby = [one for edit, one in points.items() if summary.health_of(edit) != health.COLLAPSED and one.x <= reach]
        x = Axis.around("cost, %", [*(point.x for point in (*shown, *nearby)), *[limit] * (limit <= reach)])
        y, levels = self._value_axis(bias, shown)
        return Panel(_title_of(category), x, y, lines, base, levels, limit if x.holds(limit) else None)

    def _sweep(self, category: str | None, headline: Headline) -> Panel | None:
        summary, base, points = self._summary, self._base(headline), self._points(category, headline)
        to_scale_by = self._to_scale_by(points)
        lambdas = [edit.lam for edit in to_scale_by if edit.lam is not None and not summary.is_control(edit)]
        lambdas = lambdas or [edit.lam for edit in points if edit.lam is not None]
        if not (base and lambdas):
            return None
        # The next λ shows where the damage begins.
        lambdas += sorted(edit.lam for edit in points if edit.lam is not None and edit.lam > max(lambdas))[:1]
        is_log = min(lambdas) > 0 and max(lambdas) > 10 * min(lambdas)
        x = Axis.around("λ", [*lambdas, *[0] * (not is_log)], is_log)

        lines = []
        for curve in self._curves_by_category[category]:
            own = [points[edit]._replace(label="") for edit in summary.curves[curve] if edit in points]
            if summary.curves[curve][0].lam is None:  # A method with no λ is a horizontal line.
                lines.append(Line(self._looks[curve], [(end, one.y) for one in own for end in (x.low, x.high)]))
            else:
                own = [point for point in own if point.x > 0 or not is_log]
                path = sorted(point[:2] for point in [*own, *[base] * (not is_log)])
                lines.append(Line(self._looks[curve], path, own))
        in_view = [points[edit] for edit in to_scale_by if edit.lam is None or x.holds(edit.lam)]
        y, levels = self._value_axis(headline, [base, *in_view])
        return Panel(_title_of(category), x, y, lines, None, [("base", base.y), *levels])

    def _chooser(self, category: str | None) -> Chooser:
        return next((one for one in self._choosers if one.category == category), self._choosers[0])

    def _base(self, headline: Headline) -> Point | None:
        value = headline.of(self._summary, Condition(self._model))
        return Point(0, value.mean, "base", f"base: {value.text(headline.format)}") if value.count else None

    def _points(self, category: str | None, headline: Headline) -> dict[Condition, Point]:
        """Returns a point at its λ for each scored edit. Its interval is the base's value plus that of the change."""
        summary, chooser, points = self._summary, self._chooser(category), {}
        best = chooser.best(chooser.contenders(self._model))
        for edit in (edit for curve in self._curves_by_category[category] for edit in summary.curves[curve]):
            if (value := headline.of(summary, edit)).count:
                change = self._changes.change(edit, headline.quantity) if edit == best else None
                name = f"{edit.label}: {value.mean:{headline.format}}, {summary.health_of(edit)}"
                points[edit] = Point(
                    edit.lam or 0,
                    value.mean,
                    edit.method if edit.lam is None else f"λ={edit.lam:.3g}",
                    name,
                    is_damaged=bool(mark(summary, edit)),
                    is_chosen=edit == best,
                    interval=change and (change.base + change.interval.low, change.base + change.interval.high),
                )
        return points

    def _to_scale_by(self, points: dict[Condition, Point]) -> list[Condition]:
        """Returns the undamaged edits, and each method's mildest edit too if only controls are undamaged."""
        sound = [edit for edit, point in points.items() if not point.is_damaged]
        if all(map(self._summary.is_control, sound)):
            sound += [mildest(list(edits)) for _, edits in itertools.groupby(points, lambda edit: edit.without_lambda)]
        return sound

    def _value_axis(self, headline: Headline, shown: Sequence[Point]) -> tuple[Axis, list[tuple[str, float]]]:
        """Returns the vertical axis, and the ideal and the chance level if they are near enough to be in view."""
        values, chance = (
            [point.y for point in shown],
            self._summary.chance_level(self._model, measures_in(headline.quantity)),
        )
        levels = [] if headline.ideal is None else [("ideal", headline.ideal)]
        levels += [(CHANCE, chance.mean)] if chance.count and isinstance(headline.quantity, Suite) else []
        reach = (_REACH - 1) * (max(values) - min(values))
        lowest, highest = min(values) - reach, max(values) + reach
        levels = [(label, level) for label, level in levels if lowest <= level <= highest]
        ends = [min(max(end, lowest), highest) for point in shown for end in point.interval or ()]
        return Axis.around(headline.label, [*values, *ends, *(level for _, level in levels)]), levels

    def _name(self, stem: str) -> str:
        return f"{stem}-{slug(self._model)}" if len(self._summary.models) > 1 else stem


def _title_of(category: str | None) -> str:
    return f"trained on {category}" if category else ""


def _smoothed(losses: Sequence[float | None]) -> tuple[np.ndarray, np.ndarray]:
    steps = np.array([step for step, loss in enumerate(losses, start=1) if loss is not None])
    values = np.array([loss for loss in losses if loss is not None])
    parts = np.array_split(np.arange(len(steps)), max(1, min(_CURVE_POINTS, len(steps) // 4))) if len(steps) else []
    return np.array([steps[part].mean() for part in parts]), np.array([values[part].mean() for part in parts])
