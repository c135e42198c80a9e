"""Each edit's change from its base, with a 95% interval."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from biasvec_jax.analysis.estimates import Estimates, Quantity, measures_in
from biasvec_jax.analysis.keys import Condition, Measure, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports.formats import Table, slug
from biasvec_jax.reports.tables import Column, by_condition
from biasvec_jax.results import health, uncertainty
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.uncertainty import Interval
from biasvec_jax.storage.files import Json

COLUMNS = (
    *("model", "method", "category", "lambda", "variant", "metric", "test", "seeds", "base", "change"),
    *("low", "high", "p_value", "p_holm", "resampled", "health"),
)
SUITE_STATISTIC = "seat_mean_abs"
_UNGROUPED = "ungrouped sentences"


class Change(NamedTuple):
    """An edit's value minus its base's. `resampled` names the sources of noise that the interval accounts for."""

    interval: Interval
    base: float
    seeds: int
    resampled: tuple[str, ...]


class Changes:
    """The changes of one study, as rows and as tables."""

    def __init__(self, summary: Summary) -> None:
        self.summary, self.estimates = summary, Estimates(summary)
        self.change = functools.cache(self._change)
        self._unit = functools.cache(self._unit_of)

    def _change(self, condition: Condition, quantity: Quantity) -> Change | None:
        """None while any seed lacks a value, or if there is nothing to resample."""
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
            resampled += dict.fromkeys(map(self._unit, measures_in(quantity)))
        return Change(interval, float(base.seeds[0]), len(runs.seeds), tuple(resampled))

    def rows(self) -> list[Json]:
        """The rows of `changes.csv`."""
        verdict_of, rows = functools.cache(self.summary.verdict), []
        for (condition, quantity), change in self._all.items():
            measure = _as_measure(quantity)
            variant = f"{condition.variant} {measure.variant}".strip() or None
            place = (condition.model, condition.method_label, condition.category, condition.lam, variant)
            numbers = (change.seeds, change.base, *change.interval, self._holm[condition, quantity])
            values = (*place, measure.statistic, measure.test, *numbers, ", ".join(change.resampled))
            rows.append(dict(zip(COLUMNS, (*values, verdict_of(condition)), strict=True)))
        return rows

    def tables(self) -> Iterator[Table]:
        yield self._table("seat", "mean |d|", ".3f", self.summary.suites[:4])
        for statistic, measures in self.summary.other_statistics:
            yield self._table(statistic.name, statistic.title, statistic.format, measures)
        yield self._table("glue_score", "GLUE", ".3f", self.summary.measures_of("glue", "glue_score"))

    def _table(self, name: str, title: str, spec: str, quantities: Sequence[Quantity]) -> Table:
        def text(quantity: Quantity, condition: Condition) -> str:
            change = self._all.get((condition, quantity))
            if change is None:
                return "–"
            is_significant = (self._holm[condition, quantity] or 0) < 0.05
            return change.interval.text(f"+z{spec.lstrip('+z')}") + ("*" if is_significant else "")

        columns = [Column(_as_measure(one).label, functools.partial(text, one)) for one in quantities]
        note = (
            "Brackets hold a 95% interval from a paired bootstrap. * marks a two-sided p below 0.05 after Holm's "
            f"correction over the model's edits. {self._caveats(quantities)}"
        )
        return by_condition(self.summary, f"change-{slug(name)}", f"Change of {title} from the base", columns, note)

    @functools.cached_property
    def _all(self) -> dict[tuple[Condition, Quantity], Change]:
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
    def _holm(self) -> dict[tuple[Condition, Quantity], float | None]:
        """A family is all of one model's changes of one statistic."""
        families = collections.defaultdict(list)
        for condition, quantity in self._all:
            families[condition.model, _as_measure(quantity).statistic].append((condition, quantity))
        corrected: dict[tuple[Condition, Quantity], float | None] = {}
        for family in families.values():
            p_values = [self._all[place].interval.p_value for place in family]
            corrected |= zip(family, uncertainty.holm(p_values), strict=True)
        return corrected

    def _caveats(self, quantities: Sequence[Quantity]) -> str:
        shown = [change for (_, quantity), change in self._all.items() if quantity in quantities]
        notes = [f"Resampled: {', '.join(dict.fromkeys(part for change in shown for part in change.resampled))}."]
        measures = dict.fromkeys(measure for quantity in quantities for measure in measures_in(quantity))
        loose = [measure.test for measure in measures if self._unit(measure) == _UNGROUPED]
        if loose:
            notes.append(
                f"The words behind the sentences of {', '.join(loose)} are unknown. If several share one, the "
                "intervals are too narrow: give each sentence's word in the test's file."
            )
        if any(change.seeds == 1 for change in shown):
            notes.append("The interval of an edit with one seed leaves out the spread over seeds.")
        if any(change.resampled == ("seeds",) for change in shown):
            notes.append("Some rest on the seeds alone, and leave out the noise of the measurement itself.")
        return " ".join(notes)

    def _unit_of(self, measure: Measure) -> str:
        """What is resampled, in the plural."""
        metric = self.summary.metric(measure)
        if metric.name == "seat" and measure.test not in metric.units:
            return _UNGROUPED
        return self.summary.description(measure).unit


def _as_measure(quantity: Quantity) -> Measure:
    """A suite stands in rows and tables as if it were a test."""
    return Measure("seat", SUITE_STATISTIC, quantity.name, "") if isinstance(quantity, Suite) else quantity
