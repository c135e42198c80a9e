"""Whether a vector does better than its controls, at equal λ and at equal loss of ability."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from biasvec_jax.analysis.estimates import Estimates, Quantity, Runs
from biasvec_jax.analysis.keys import Condition, Measure, Suite
from biasvec_jax.analysis.selection import Yardstick
from biasvec_jax.reports.formats import Table, slug
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.results.uncertainty import Estimate, Interval


@dataclasses.dataclass(frozen=True)
class Comparison:
    """An edit's bias minus a control's. Below 0 the edit is less biased."""

    control: str
    at_lambda: Interval | None
    at_loss: Interval | None
    loss_rise: float | None  # At which the two were compared.
    falls_short: bool  # Whether that is less than the edit's own, because the control never loses so much.

    @property
    def is_won(self) -> bool:
        """Whether the edit is less biased at equal λ, and also at equal loss if the two can be compared there."""
        intervals = [interval for interval in (self.at_lambda, self.at_loss) if interval]
        return bool(intervals) and all(interval.high < 0 for interval in intervals)


@dataclasses.dataclass(frozen=True)
class Controls:
    """Compares edits with their controls: by a yardstick at equal λ and loss, and on all else at equal λ."""

    estimates: Estimates
    yardstick: Yardstick

    @property
    def suite(self) -> Suite:
        """The held-out part, since the λ that is compared was chosen on the other."""
        return self.yardstick.reported

    def of(self, condition: Condition) -> list[Comparison]:
        """Compares it with each of its method's controls that has its model, category, combination and settings."""
        controls = self.curves_for(condition) if self.suite.measures else []
        return [self._compare(condition, control) for control in controls]

    def in_words(self, condition: Condition) -> str:
        """The outcomes, as `at equal λ it beats anti; at equal loss it …`. Empty if it has no control."""
        comparisons = self.of(condition)
        if not comparisons:
            return ""
        at_lambda = _clauses((c.control, c.at_lambda) for c in comparisons)
        if condition.lam is None:
            return f"it {at_lambda}"
        at_loss = _clauses(
            (c.control + (f" (up to a loss change of {c.loss_rise:+.1%})" if c.falls_short else ""), c.at_loss)
            for c in comparisons
        )
        return f"at equal λ it {at_lambda}; at equal loss it {at_loss}"

    def tables_of_statistics(self) -> Iterator[Table]:
        for statistic, measures in self.estimates.summary.other_statistics:
            yield self._table_of(statistic, measures)

    def table(self, name: str, conditions: Iterable[Condition]) -> Table:
        """These edits against their controls, by the yardstick."""
        summary, spec = self.estimates.summary, self.yardstick.signed_format
        rows = []
        for condition in conditions:
            for comparison in self.of(condition):
                intervals = (comparison.at_lambda, comparison.at_loss)
                outcomes = [f"{_outcome(one)} {one.text(spec)}" if one else "–" for one in intervals]
                loss = f"{comparison.loss_rise:+.1%}" if comparison.at_loss else "–"
                if comparison.at_loss and comparison.falls_short:
                    loss += " (its most)"
                rows.append([condition.model, comparison.control, summary.marked_label(condition), *outcomes, loss])
        note = (
            f"The edit's {self.yardstick.title} minus the control's, with a paired 95% interval that is not corrected "
            "for the number of rows. For equal loss, each curve is interpolated between its values of λ. Where a "
            "control never loses as much as the edit, both are taken at the most that it does lose: add larger values "
            "of λ to go further. Collapsed models are left out."
        )
        header = ["model", "control", "edit", "at equal λ", "at equal loss", summary.cost_heading]
        return Table(name, f"Against the controls, on {self.suite.name}", header, rows, note, labels=3)

    def _table_of(self, statistic: Statistic, measures: Sequence[Measure]) -> Table:
        summary, rows = self.estimates.summary, []
        spec = f"+z{statistic.format.lstrip('+z')}"
        for condition in summary.conditions:
            for control in self.curves_for(condition):
                intervals = [self._at_lambda(condition, control, measure) for measure in measures]
                if any(intervals):
                    texts = [interval.text(spec) if interval else "–" for interval in intervals]
                    rows.append([condition.model, control.method_label, summary.marked_label(condition), *texts])
        note = (
            "The edit's value minus the control's at equal λ, with a paired 95% interval that is not corrected for the "
            "number of rows. Collapsed models are left out."
        )
        header = ["model", "control", "edit", *(measure.label for measure in measures)]
        name, title = f"controls-{slug(statistic.name)}", f"{statistic.title} against the controls"
        return Table(name, title, header, rows, note, labels=3)

    def curves_for(self, condition: Condition) -> list[Condition]:
        """Those of the edit's own controls."""
        summary = self.estimates.summary
        if not self._counts(condition) or summary.is_control(condition):
            return []
        edit = summary.conditions[condition][0]
        return [
            curve
            for curve, conditions in summary.curves.items()
            if summary.is_control(curve) and summary.study.is_control_for(summary.conditions[conditions[0]][0], edit)
        ]

    def _at_lambda(self, condition: Condition, control: Condition, quantity: Quantity) -> Interval | None:
        """The edit's value minus that of the control at the same λ, in the seeds that both have."""
        twin = control._replace(lam=condition.lam)
        if not self._counts(twin):
            return None
        runs = self.estimates.common_runs(quantity, condition, twin)
        return _difference(self.estimates.of(condition, quantity, runs), self.estimates.of(twin, quantity, runs))

    def _compare(self, condition: Condition, control: Condition) -> Comparison:
        summary, name = self.estimates.summary, control.method_label
        at_lambda = self._at_lambda(condition, control, self.suite)
        if condition.lam is None:
            return Comparison(name, at_lambda, None, None, False)

        shared_runs = [self.estimates.common_runs(self.suite, condition, other) for other in summary.curves[control]]
        runs = max(shared_runs, key=lambda runs: len(runs.seeds))
        control_curve, rise = self._bias_by_loss(control, runs), summary.cost(condition)
        control_reach = max((loss for loss, _ in control_curve), default=0)
        if not rise.is_whole or len(control_curve) < 2 or (control_reach == 0 and rise.mean > 0):
            return Comparison(name, at_lambda, None, None, False)

        falls_short = rise.mean > control_reach
        if falls_short:
            loss, own = control_reach, _at(self._bias_by_loss(condition.without_lambda, runs), control_reach)
        else:
            loss, own = max(rise.mean, 0), self._bias(condition, runs)
        return Comparison(name, at_lambda, _difference(own, _at(control_curve, loss)), loss, falls_short)

    def _bias_by_loss(self, curve: Condition, runs: Runs) -> list[tuple[float, Estimate]]:
        """The rise of the loss, and the bias, from the base on through each positive λ that has both."""
        summary, base = self.estimates.summary, self.estimates.of_base(curve.model, self.suite, runs)
        if base is None:
            return []
        points = [(0.0, base)]
        for condition in summary.curves[curve]:
            rise, bias = summary.cost(condition), self._bias(condition, runs)
            if rise.is_whole and bias:
                points.append((max(rise.mean, 0), bias))
        return points

    def _bias(self, condition: Condition, runs: Runs) -> Estimate | None:
        return self.estimates.of(condition, self.suite, runs) if self._counts(condition) else None

    def _counts(self, condition: Condition) -> bool:
        """A collapsed model's score means nothing, and a negative λ adds the vector."""
        return (
            condition.is_subtracted
            and condition.method != BASE
            and self.estimates.summary.verdict(condition) != health.COLLAPSED
        )


def _at(curve: list[tuple[float, Estimate]], loss: float) -> Estimate | None:
    """The bias where the curve first reaches `loss`. The loss grows about as λ², so its root is interpolated."""
    for (low, before), (high, after) in itertools.pairwise(curve):
        if high >= loss:
            share = (loss**0.5 - low**0.5) / (high**0.5 - low**0.5) if high > low else 1
            return (1 - share) * before + share * after
    return None


def _difference(own: Estimate | None, other: Estimate | None) -> Interval | None:
    return (own - other).interval() if own and other else None


def _outcome(difference: Interval) -> str:
    return "better" if difference.high < 0 else "worse" if difference.low > 0 else "unclear"


def _clauses(differences: Iterable[tuple[str, Interval | None]]) -> str:
    verbs = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from", "": "cannot be compared with"}
    controls = collections.defaultdict(list)
    for control, difference in differences:
        controls[_outcome(difference) if difference else ""].append(control)
    return ", and ".join(f"{verb} {_listed(controls[found])}" for found, verb in verbs.items() if controls[found])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
