"""Choosing the edit to use: the least biased one within the budget, by the choosing part of a yardstick."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from biasvec_jax.analysis.controls import Controls
from biasvec_jax.analysis.differences import Changes
from biasvec_jax.analysis.keys import Condition
from biasvec_jax.analysis.selection import Yardstick, yardstick
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports.formats import Table, slug
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE
from biasvec_jax.settings.choosing import Choosing


@dataclasses.dataclass(frozen=True, eq=False)
class Chooser:
    """Picks the least biased of the edits that are within the budget in every seed.

    Attributes:
        category: if set, it picks among this category's edits, and those of methods that have no category.
    """

    changes: Changes
    yardstick: Yardstick
    category: str | None = None

    @property
    def summary(self) -> Summary:
        return self.changes.summary

    @functools.cached_property
    def controls(self) -> Controls:
        return Controls(self.changes.estimates, self.yardstick)

    def covers(self, edit: Condition) -> bool:
        return edit.method != BASE and (self.category is None or edit.category in (None, self.category))

    def edits(self, model: str) -> list[Condition]:
        return list(filter(self.covers, self.summary.conditions_of(model)))

    def contenders(self, model: str) -> list[Condition]:
        """The edits that are no controls."""
        return [edit for edit in self.edits(model) if not self.summary.is_control(edit)]

    def candidates(self, conditions: Sequence[Condition]) -> list[Condition]:
        """The edits that have every seed scored and sound."""
        everything = [*self.yardstick.choosing.measures, *self.yardstick.held_out.measures]
        sound = [one for one in conditions if self.summary.verdict(one) == health.OK and one.is_subtracted]
        return [one for one in sound if everything and self.summary.bias(one, everything).is_whole]

    def best(self, conditions: Sequence[Condition]) -> Condition | None:
        """The candidate with the least bias, if that is less than its base has. Of equal ones, the cheapest."""
        candidates = self.candidates(conditions)
        best = min(candidates, key=lambda one: (self.merit(one), self.summary.cost(one).mean), default=None)
        if best is None:
            return None
        base = self.summary.bias(Condition(best.model), self.yardstick.choosing.measures)
        return best if base.is_whole and self.merit(best) < base.mean else None

    def bias(self, condition: Condition) -> float:
        """On the choosing part."""
        return self.summary.bias(condition, self.yardstick.choosing.measures).mean

    def merit(self, condition: Condition) -> float:
        """The bias, but no less than the chance level: a model with no bias at all would score that."""
        level = self.summary.chance_level(condition.model, self.yardstick.choosing.measures)
        return max([self.bias(condition), *level.values])

    def one_of_each_curve(self, model: str) -> list[Condition]:
        """Each curve at its best λ, or else at its mildest. A control is at the λ of the best edit, if it has that."""
        best, found = self.best(self.contenders(model)), []
        for curve, conditions in self.summary.curves.items():
            if curve.model == model and self.covers(curve):
                if self.summary.is_control(curve):
                    chosen = next((one for one in conditions if best and one.lam == best.lam), None)
                else:
                    chosen = self.best(conditions)
                found.append(chosen or mildest(conditions))
        return found

    def table(self) -> Table:
        """The λ to use for each curve."""
        summary, measure, rows = self.summary, self.yardstick, []
        parts = {"choosing": measure.choosing.measures, "held out": measure.held_out.measures}
        has_chance = any(summary.chance_level(model, measure.whole.measures).values for model in summary.models)
        for curve, conditions in summary.curves.items():
            has_lambda = conditions[0].lam is not None
            if measure.held_out.measures and has_lambda and self.covers(curve) and not summary.is_control(curve):
                best = self.best(conditions)
                row = [curve.model, curve.label, f"{best.lam:g}" if best else "none"]
                for tests in parts.values():
                    compared = (Condition(curve.model), best)
                    row += [summary.bias(one, tests).text(measure.format) if one else "–" for one in compared]
                    row += [summary.chance_level(curve.model, tests).text()] * has_chance
                rows.append([*row, summary.cost(best).text("+z.1%") if best else "–"])
        sides = [heading for part in parts for heading in (f"{part}: base", "edited", *["chance"] * has_chance)]
        note = (
            f"The undamaged λ with the least {measure.title} on the choosing part; none, if no such λ improves on the "
            "base. Scores below a chance level count as equal, and the least loss decides among them. "
            f"{measure.split_in_words}"
        )
        title = "The λ to use" + (f" for {self.category}" if self.category else "")
        return Table(
            self.file_name("choice"), title, ["model", "method", "λ", *sides, summary.cost_heading], rows, note, 2
        )

    def table_of_controls(self) -> Table:
        return self.controls.table(self.file_name("controls"), filter(self.covers, self.summary.conditions))

    def file_name(self, stem: str) -> str:
        return f"{stem}-for-{slug(self.category)}" if self.category else stem


def choosers(changes: Changes, choosing: Choosing) -> Iterator[Chooser]:
    """One for the whole study, or one for each category."""
    summary = changes.summary
    categories: list[str | None] = [curve.category for curve in summary.curves if curve.category]
    for category in dict.fromkeys(categories if categories and choosing.choose_per_category else [None]):
        yield Chooser(changes, yardstick(summary, choosing, category), category)


def mildest(conditions: Sequence[Condition]) -> Condition:
    """The one with the smallest λ above 0, if there is one."""
    return min(conditions, key=lambda one: (not one.is_subtracted, abs(one.lam or 0)))
