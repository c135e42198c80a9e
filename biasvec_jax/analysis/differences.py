"""Each edit's change from its base model, with a 95% confidence interval."""

import collections
import functools
import itertools
from typing import Literal, NamedTuple

from biasvec_jax.analysis.estimates import Estimates, Quantity, measures_in
from biasvec_jax.analysis.keys import Condition, Measure
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health, uncertainty
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.uncertainty import Interval
from biasvec_jax.storage.files import Json

COLUMNS = (
    *("model", "method", "category", "lambda", "variant", "metric", "test", "seeds", "base", "change"),
    *("low", "high", "p_value", "p_holm", "resampled", "health", "effect"),
)
UNGROUPED = "ungrouped sentences"
_ALPHA = 0.05

Effect = Literal["better", "worse", "overshoots", "higher", "lower"]


class Change(NamedTuple):
    """An edited model's score minus the base model's. `resampled` names the sources of noise in the interval."""

    interval: Interval
    base: float
    seeds: int
    resampled: tuple[str, ...]


class Changes:
    """Computes the changes of one study, for each condition and each measure or suite."""

    def __init__(self, summary: Summary) -> None:
        self.summary, self.estimates = summary, Estimates(summary)
        self.change = functools.cache(self._change)
        self.unit = functools.cache(self._unit_of)

    def _change(self, condition: Condition, quantity: Quantity) -> Change | None:
        """Returns None if any seed lacks a value, or if there is nothing to resample."""
        runs = self.estimates.common_runs(quantity, condition)
        edited = self.estimates.of(condition, quantity, runs)
        base = self.estimates.of_base(condition.model, quantity, runs)
        if edited is None or base is None:
            return None
        difference = edited - base
        interval = difference.interval()
        if interval is None:
            return None
        resampled = ["seeds"] if len(runs.seeds) > 1 else []
        if difference.draws is not None:
            resampled += dict.fromkeys(map(self.unit, measures_in(quantity)))
        before = float(base.seeds[0])
        interval = interval.within(*self.estimates.bounds_of_change(quantity, before))
        return Change(interval, before, len(runs.seeds), tuple(resampled))

    def effect(self, condition: Condition, quantity: Quantity) -> Effect | None:
        """Says what a change means, or returns None if it is not significant after Holm's correction.

        A change is `better` or `worse` if its whole confidence interval is nearer to the ideal than the base model, or
        further from it. A statistic with no ideal is only `higher` or `lower`.
        """
        change = self.all[condition, quantity]
        if (self.holm[condition, quantity] or 0) >= _ALPHA or not change.interval.value:
            return None
        ideal = self.summary.description(quantity).ideal if isinstance(quantity, Measure) else 0
        if ideal is None:
            return "higher" if change.interval.value > 0 else "lower"
        ends = [abs(change.base + end - ideal) < abs(change.base - ideal) for end in change.interval[1:3]]
        return "better" if all(ends) else "overshoots" if any(ends) else "worse"

    def rows(self) -> list[Json]:
        """The rows of `changes.csv`."""
        verdict_of, rows = functools.cache(self.summary.health_of), []
        for (condition, quantity), change in self.all.items():
            measure = as_measure(quantity)
            variant = f"{condition.variant} {measure.variant}".strip() or None
            place = (condition.model, condition.method_label, condition.category, condition.lam, variant)
            numbers = (change.seeds, change.base, *change.interval, self.holm[condition, quantity])
            values = (*place, measure.statistic, measure.test, *numbers, ", ".join(change.resampled))
            rows.append(
                dict(zip(COLUMNS, (*values, verdict_of(condition), self.effect(condition, quantity)), strict=True))
            )
        return rows

    @functools.cached_property
    def all(self) -> dict[tuple[Condition, Quantity], Change]:
        summary = self.summary
        edits = [condition for condition in summary.conditions if condition.method != BASE]
        without_intervals = (health.SPREAD, health.RECALL, health.FIDELITY)
        quantities: list[Quantity] = [
            *summary.suites,
            *(m for m in summary.measures if m.statistic not in without_intervals),
        ]
        changes = {place: self.change(*place) for place in itertools.product(edits, quantities)}
        return {place: change for place, change in changes.items() if change}

    @functools.cached_property
    def holm(self) -> dict[tuple[Condition, Quantity], float | None]:
        """The p-values after Holm's correction over all of one model's changes of one statistic."""
        families = collections.defaultdict(list)
        for condition, quantity in self.all:
            families[condition.model, as_measure(quantity).statistic].append((condition, quantity))
        corrected: dict[tuple[Condition, Quantity], float | None] = {}
        for family in families.values():
            p_values = [self.all[place].interval.p_value for place in family]
            corrected |= zip(family, uncertainty.holm(p_values), strict=True)
        return corrected

    def _unit_of(self, measure: Measure) -> str:
        """Returns the name of the units that the bootstrap resamples, such as "words" or "pairs"."""
        metric = self.summary.metric(measure)
        if metric.suites is not None and measure.test not in metric.units:
            return UNGROUPED
        return self.summary.description(measure).unit


def as_measure(quantity: Quantity) -> Measure:
    """Returns a measure as it is, and a suite as if it were one test of the statistic `NAME_mean_abs`."""
    if isinstance(quantity, Measure):
        return quantity
    return Measure(quantity.measures[0].metric, f"{quantity.measures[0].statistic}_mean_abs", quantity.name, "")
