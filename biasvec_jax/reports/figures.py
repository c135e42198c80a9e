"""Builds the charts of a study. Each chart is about one model, and has a panel for each category.

A suite of association tests gets one chart, and its single tests get none. Other statistics get a chart only for their
main tests. The tables show every test.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from biasvec_jax.analysis.choice import Chooser
from biasvec_jax.analysis.estimates import Quantity, measures_in
from biasvec_jax.analysis.keys import Condition, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports.charts import Chart, HeatMap, Line, Look, Panel, Panels, Sweep, TradeOff
from biasvec_jax.reports.tables import chief_measures, mark
from biasvec_jax.results.formats import slug

# Okabe and Ito's colour-blind-safe palette without its yellow and black, then three colours from Paul Tol's.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#332288", "#777777")
_USUAL_COLOURS = dict(zip(("fair", "bias_vector", "contrast"), _COLOURS, strict=False))  # The same in all reports.
_MARKERS = "os^Dv<>phdP"  # Markers also tell methods apart when there are more methods than colours.
_CURVE_POINTS = 25


def all_figures(choosers: Sequence[Chooser], matrices: Sequence[HeatMap]) -> Iterator[Chart]:
    summary = choosers[0].summary
    looks = looks_of(summary)
    models = [_OfModel(choosers, model, looks) for model in summary.models]
    models = [model for model in models if model.curves]
    for model in models:
        yield from model.tradeoff()
    for suite in summary.suites:
        yield from (one.sweep(suite, "suite", f"suite-{slug(suite.name)}", f"Suite {suite.name}") for one in models)
    for statistic, measures in summary.other_statistics:
        for measure in chief_measures(measures, summary.curves):
            name, title = slug(f"{statistic.name}-{measure.label}"), f"{statistic.title}, {measure.label}"
            yield from (model.sweep(measure, "metric", name, title) for model in models)
    for model in models:
        yield from model.losses()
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
        self.curves = [curve for curve in looks if curve.model == model]
        categories = dict.fromkeys(curve.category for curve in self.curves if curve.category)
        # A method that has no category is in every panel.
        self._curves_by_category = {
            category: [curve for curve in self.curves if curve.category in (None, category)]
            for category in categories or [None]
        }

    def tradeoff(self) -> Iterator[TradeOff]:
        summary, panels, tested = self._summary, [], dict[str, None]()
        for category, curves in self._curves_by_category.items():
            chooser = next((one for one in self._choosers if one.category == category), self._choosers[0])
            whole, best = chooser.metric.whole, chooser.best(chooser.contenders(self._model))
            if not whole.measures:
                return
            lines = []
            for curve in curves:
                conditions = summary.curves[curve]
                costs = [summary.cost(condition) for condition in conditions]
                percents = np.array([100 * cost.mean if cost.count else math.nan for cost in costs])
                chosen = conditions.index(best) if best in conditions else None
                lines.append(self._line(curve, whole)._replace(x=percents, chosen=chosen))
            panels.append(self._panel(category, lines, whole))
            tested[whole.name] = None
        if any(np.isfinite(line.x + line.y).any() for panel in panels for line in panel.lines):
            ability, title = summary.ability(self._model), self._choosers[0].metric.title
            caption = f"{self._model}: {title} on {'; '.join(tested)}, against the {ability.name}."
            labels = (f"{ability.name} (%)", title)
            yield TradeOff(
                self._name("tradeoff"), "tradeoff", self._model, caption, panels, *labels, 100 * ability.limit
            )

    def sweep(self, quantity: Quantity, section: str, name: str, title: str) -> Sweep:
        panels = [
            self._panel(category, [self._line(curve, quantity) for curve in curves], quantity)
            for category, curves in self._curves_by_category.items()
        ]
        place = (self._name(name), section, f"{title}\n{self._model}", f"{self._model}: {title}, against λ.")
        if isinstance(quantity, Suite):
            return Sweep(*place, panels, "λ", "mean |d|", floor=0)
        return Sweep(*place, panels, "λ", quantity.statistic, ideal=self._summary.description(quantity).ideal)

    def losses(self) -> Iterator[Panels]:
        """Yields the training losses. Each method has its own panel, because their losses are not comparable."""
        look_of = {curve.method: look for curve, look in self._looks.items()}
        lines = collections.defaultdict(list)
        for (model, _), runs in self._summary.study.trainings().items():
            for run in runs if model == self._model else ():
                method, (steps, losses) = run.provenance["method"], _smoothed(run.provenance["losses"])
                look = look_of.get(method, Look(method, "black", ""))
                lines[method].append(Line(look, steps, losses, np.zeros(len(steps), bool), losses, losses))
        if lines:
            panels = [Panel(method, its_lines) for method, its_lines in lines.items()]
            caption = f"{self._model}: the training loss of each run, smoothed."
            yield Panels(self._name("training"), "training", self._model, caption, panels, "step", "loss")

    def _line(self, curve: Condition, quantity: Quantity) -> Line:
        """Returns a curve against λ. Its band is the base model's value plus the confidence interval of the change."""
        conditions = self._summary.curves[curve]
        changes = [self._changes.change(condition, quantity) for condition in conditions]
        ends = [(c.base + c.interval.low, c.base + c.interval.high) if c else (math.nan,) * 2 for c in changes]
        lambdas = [condition.lam for condition in conditions if condition.lam is not None]
        return Line(
            self._looks[curve],
            x=np.array(lambdas or [math.nan]),
            y=np.array([self._value(condition, quantity) for condition in conditions], float),
            is_damaged=np.array([bool(mark(self._summary, condition)) for condition in conditions]),
            low=np.array([low for low, _ in ends]),
            high=np.array([high for _, high in ends]),
            lambdas=lambdas,
        )

    def _panel(self, category: str | None, lines: Sequence[Line], quantity: Quantity) -> Panel:
        level = self._summary.chance_level(self._model, measures_in(quantity))
        chance = (0, level.mean) if level.count and isinstance(quantity, Suite) else None
        title = f"trained on {category}" if category else ""
        scored = [line for line in lines if np.isfinite(line.y).any()]
        return Panel(title, scored, self._value(Condition(self._model), quantity), chance)

    def _value(self, condition: Condition, quantity: Quantity) -> float | None:
        if isinstance(quantity, Suite):
            pooled = self._summary.bias(condition, quantity.measures)
        else:
            pooled = self._summary.pooled(condition, quantity)
        return pooled.mean if pooled.count else None

    def _name(self, stem: str) -> str:
        return f"{stem}-{slug(self._model)}" if len(self._summary.models) > 1 else stem


def _smoothed(losses: Sequence[float | None]) -> tuple[np.ndarray, np.ndarray]:
    steps = np.array([step for step, loss in enumerate(losses, start=1) if loss is not None])
    values = np.array([loss for loss in losses if loss is not None])
    parts = np.array_split(np.arange(len(steps)), max(1, min(_CURVE_POINTS, len(steps) // 4))) if len(steps) else []
    return np.array([steps[part].mean() for part in parts]), np.array([values[part].mean() for part in parts])
