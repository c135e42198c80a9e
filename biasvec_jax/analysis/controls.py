"""Tests whether an edit reduces bias more than its controls do, at equal λ and at equal loss of ability."""

import dataclasses
import itertools

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.estimates import Estimates, Quantity, Runs
from biasvec_jax.analysis.keys import Condition, Suite
from biasvec_jax.analysis.selection import SelectionMetric
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE
from biasvec_jax.results.uncertainty import Estimate, Interval


@dataclasses.dataclass(frozen=True)
class Comparison:
    """An edit's bias minus a control's bias. A negative difference means that the edit is less biased.

    Attributes:
        control: the name of the control.
        at_lambda, at_loss: the difference at equal λ and at equal loss of ability, or None if it cannot be computed.
        loss_rise: the loss of ability at which `at_loss` was computed.
        falls_short: whether `loss_rise` is below the edit's own loss, because the control never loses that much.
    """

    control: str
    at_lambda: Interval | None
    at_loss: Interval | None
    loss_rise: float | None
    falls_short: bool

    @property
    def is_won(self) -> bool:
        """Whether the edit is significantly less biased in every comparison that could be made."""
        intervals = [interval for interval in (self.at_lambda, self.at_loss) if interval]
        return bool(intervals) and all(interval.high < 0 for interval in intervals)


@dataclasses.dataclass(frozen=True)
class Controls:
    """Compares edits with their controls. Only the metric that chooses λ is also compared at equal loss."""

    estimates: Estimates
    metric: SelectionMetric

    @property
    def suite(self) -> Suite:
        """The tests to compare on. These are the held-out tests, if any, because the others chose λ."""
        return self.metric.reported

    def of(self, condition: Condition) -> list[Comparison]:
        """Compares an edit with its method's controls that have the same model, category, combination and settings."""
        controls = self.curves_for(condition) if self.suite.measures else []
        return [self._compare(condition, control) for control in controls]

    def curves_for(self, condition: Condition) -> list[Condition]:
        """Returns the controls that an edit can be compared with, each as a condition without λ."""
        return self.estimates.summary.controls_of(condition) if self._counts(condition) else []

    def at_lambda(self, condition: Condition, control: Condition, quantity: Quantity) -> Interval | None:
        """Returns the edit's value minus the control's value at the same λ, over the seeds that both have."""
        same_lambda = control._replace(lam=condition.lam)
        if not self._counts(same_lambda):
            return None
        runs = self.estimates.common_runs(quantity, condition, same_lambda)
        own, other = (self.estimates.of(one, quantity, runs) for one in (condition, same_lambda))
        return self._difference(own, other, quantity)

    def _compare(self, condition: Condition, control: Condition) -> Comparison:
        summary, name = self.estimates.summary, control.method_label
        at_lambda = self.at_lambda(condition, control, self.suite)
        if condition.lam is None:
            return Comparison(name, at_lambda, None, None, False)

        shared_runs = [self.estimates.common_runs(self.suite, condition, other) for other in summary.curves[control]]
        runs = max(shared_runs, key=lambda runs: len(runs.seeds))
        control_curve, rise = self._bias_by_loss(control, runs), costs.cost(summary, condition)
        control_reach = max((loss for loss, _ in control_curve), default=0)
        if not rise.is_whole or len(control_curve) < 2 or (control_reach == 0 and rise.mean > 0):
            return Comparison(name, at_lambda, None, None, False)

        falls_short = rise.mean > control_reach
        if falls_short:
            loss, own = control_reach, _at(self._bias_by_loss(condition.without_lambda, runs), control_reach)
        else:
            loss, own = max(rise.mean, 0), self._bias(condition, runs)
        return Comparison(
            name, at_lambda, self._difference(own, _at(control_curve, loss), self.suite), loss, falls_short
        )

    def _difference(self, own: Estimate | None, other: Estimate | None, quantity: Quantity) -> Interval | None:
        interval = (own - other).interval() if own and other else None
        return interval and interval.within(*self.estimates.bounds_of_change(quantity))

    def _bias_by_loss(self, curve: Condition, runs: Runs) -> list[tuple[float, Estimate]]:
        """Returns (loss of ability, bias) for the base model, and then for each positive λ that has both values."""
        summary, base = self.estimates.summary, self.estimates.of_base(curve.model, self.suite, runs)
        if base is None:
            return []
        points = [(0.0, base)]
        for condition in summary.curves[curve]:
            rise, bias = costs.cost(summary, condition), self._bias(condition, runs)
            if rise.is_whole and bias:
                points.append((max(rise.mean, 0), bias))
        return points

    def _bias(self, condition: Condition, runs: Runs) -> Estimate | None:
        return self.estimates.of(condition, self.suite, runs) if self._counts(condition) else None

    def _counts(self, condition: Condition) -> bool:
        """Whether an edit can be compared. A collapsed model's score is meaningless, and λ ≤ 0 subtracts nothing."""
        return (
            condition.is_subtracted
            and condition.method != BASE
            and self.estimates.summary.health_of(condition) != health.COLLAPSED
        )


def _at(curve: list[tuple[float, Estimate]], loss: float) -> Estimate | None:
    """Interpolates the bias where the curve first reaches `loss`, linearly in √loss, as loss grows about as λ²."""
    for (low, before), (high, after) in itertools.pairwise(curve):
        if high >= loss:
            share = (loss**0.5 - low**0.5) / (high**0.5 - low**0.5) if high > low else 1
            return (1 - share) * before + share * after
    return None
