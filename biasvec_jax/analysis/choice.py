"""Chooses the edit to use: the edit within the budget that has the least bias on the choosing tests."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

from biasvec_jax.analysis import costs
from biasvec_jax.analysis.controls import Controls
from biasvec_jax.analysis.differences import Changes
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.selection import SelectionMetric, selection_metric
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE
from biasvec_jax.settings import Choosing

ALL_THE_DATA = "all the test data"

Rejection = Literal["control", "not_subtracted", "not_scored", "unhealthy", "no_improvement", "outdone"]


@dataclasses.dataclass(frozen=True, eq=False)
class Chooser:
    """Picks the least biased of the edits that are within the budget in every seed.

    Attributes:
        category: if set, only this category's edits compete, along with the edits of methods that have no category.
    """

    changes: Changes
    metric: SelectionMetric
    category: str | None = None

    @property
    def summary(self) -> Summary:
        return self.changes.summary

    @functools.cached_property
    def controls(self) -> Controls:
        return Controls(self.changes.estimates, self.metric)

    def covers(self, edit: Condition) -> bool:
        return edit.method != BASE and (self.category is None or edit.category in (None, self.category))

    def edits(self, model: str) -> list[Condition]:
        return list(filter(self.covers, self.summary.conditions_of(model)))

    def contenders(self, model: str) -> list[Condition]:
        """Returns the model's edits, without the controls."""
        return [edit for edit in self.edits(model) if not self.summary.is_control(edit)]

    def candidates(self, conditions: Sequence[Condition]) -> list[Condition]:
        """Returns the edits that may be chosen: λ is positive or absent, and every seed is scored and healthy."""
        everything = [*self.metric.choosing.measures, *self.metric.held_out.measures]
        sound = [one for one in conditions if self.summary.health_of(one) == health.OK and one.is_subtracted]
        return [one for one in sound if everything and self.summary.bias(one, everything).is_whole]

    def best(self, conditions: Sequence[Condition]) -> Condition | None:
        """Returns the least biased candidate, or None if none beats the base model. The lower cost breaks a tie."""
        candidates = self.candidates(conditions)
        best = min(candidates, key=lambda one: (self.merit(one), costs.cost(self.summary, one).mean), default=None)
        if best is None:
            return None
        base = self.summary.bias(Condition(best.model), self.metric.choosing.measures)
        return best if base.is_whole and self.merit(best) < base.mean else None

    def bias(self, condition: Condition) -> float:
        """Returns the mean bias on the choosing tests."""
        return self.summary.bias(condition, self.metric.choosing.measures).mean

    def merit(self, condition: Condition) -> float:
        """Returns the bias, or the chance level if that is higher: even an unbiased model scores the chance level."""
        return max(self.bias(condition), self.chance_level(condition.model))

    def chance_level(self, model: str) -> float:
        """Returns the chance level of the choosing tests, or 0 if it is unknown."""
        level = self.summary.chance_level(model, self.metric.choosing.measures)
        return level.mean if level.count else 0

    def scope(self, model: str) -> str:
        """Names the data behind the metric's ordinary scores. Some metrics, such as the audit, give held-out scores."""
        parts = (self.metric.whole, self.metric.held_out)
        whole, held_out = (self.summary.bias(Condition(model), part.measures) for part in parts)
        return "the held-out part" if held_out.count and whole.mean == held_out.mean else ALL_THE_DATA

    def why_not(self, edit: Condition) -> Rejection | None:
        """Returns why an edit is not the best one, or None if it is."""
        if edit == self.best(self.contenders(edit.model)):
            return None
        if self.summary.is_control(edit):
            return "control"
        if not edit.is_subtracted:
            return "not_subtracted"
        if not self.summary.bias(edit, [*self.metric.choosing.measures, *self.metric.held_out.measures]).is_whole:
            return "not_scored"
        if self.summary.health_of(edit) != health.OK:
            return "unhealthy"
        return "outdone" if self.best([edit]) else "no_improvement"

    def one_of_each_curve(self, model: str) -> list[Condition]:
        """Returns one edit from each sweep over λ, for the table that compares the methods.

        A method is shown at its best λ, and a control at the λ of the best edit. If there is no such λ, the smallest
        positive λ is used.
        """
        best, found = self.best(self.contenders(model)), []
        for curve, conditions in self.summary.curves.items():
            if curve.model == model and self.covers(curve):
                if self.summary.is_control(curve):
                    chosen = next((one for one in conditions if best and one.lam == best.lam), None)
                else:
                    chosen = self.best(conditions)
                found.append(chosen or mildest(conditions))
        return found


def choosers(changes: Changes, choosing: Choosing) -> Iterator[Chooser]:
    """Yields a chooser for each category, or a single chooser for the whole study.

    `choosing.choose_per_category` decides which. By default, each category has its own if several were trained.
    """
    summary = changes.summary
    choosing = choosing.over(summary.study.choosing)
    categories = dict.fromkeys(curve.category for curve in summary.curves if curve.category and not curve.combination)
    is_per_category = len(categories) > 1 if choosing.choose_per_category is None else choosing.choose_per_category
    categories |= dict.fromkeys(curve.category for curve in summary.curves if curve.category)  # Adds gender+race.
    for category in categories if categories and is_per_category else [None]:
        yield Chooser(changes, selection_metric(summary, choosing, category), category)


def mildest(conditions: Sequence[Condition]) -> Condition:
    """Returns the edit with the smallest positive λ, or with the smallest |λ| if no λ is positive."""
    return min(conditions, key=lambda one: (not one.is_subtracted, abs(one.lam or 0)))
