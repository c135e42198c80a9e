"""Picks the few measures that a report shows first: one for each metric and bias category."""

from collections.abc import Iterator
from typing import NamedTuple

from biasvec_jax.analysis import selection
from biasvec_jax.analysis.estimates import Quantity
from biasvec_jax.analysis.keys import Condition, Measure, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.results.uncertainty import Pooled


class Headline(NamedTuple):
    """A statistic on one test, or its mean distance from the ideal over several tests.

    Attributes:
        name: a name for files, such as `suite-gender`.
        title, tests: the names of the statistic and of its tests, as a report gives them.
        format: the format specification of its values.
    """

    name: str
    title: str
    tests: str
    quantity: Quantity
    format: str
    ideal: float | None

    @property
    def label(self) -> str:
        return f"{self.title} ({self.tests})" if self.tests else self.title

    def of(self, summary: Summary, condition: Condition) -> Pooled:
        if isinstance(self.quantity, Suite):
            return summary.bias(condition, self.quantity.measures)
        return summary.pooled(condition, self.quantity)


def headlines(summary: Summary, category: str | None) -> Iterator[Headline]:
    """Yields each metric's main statistic, on the tests for edits of this category or else on all its tests."""
    suites = [suite for suite in summary.suites if suite.name.partition(" [")[0] == category != "all"]
    for suite in suites or summary.launched_suites:
        title = selection.title_of_suites(summary.description(suite.measures[0]))
        yield Headline(f"suite-{suite.name}", title, suite.name, suite, ".3f", 0)

    ranked = sorted(summary.other_statistics, key=lambda found: selection.rank_of(found[0].name))
    for metric in dict.fromkeys(measures[0].metric for _, measures in ranked):
        statistic, measures = next(found for found in ranked if found[1][0].metric == metric)
        own = selection.measures_for(measures, category)
        if len({measure.test for measure in own}) > 1 and statistic.ideal is not None:
            title, tests = selection.title_of_distance(statistic), f"mean of {len(own)} tests"
            yield Headline(statistic.name, title, tests, Suite(tests, tuple(own)), statistic.format, 0)
            continue
        for measure in own:
            tests = _name_of(measure, is_only_one=len(measures) == 1)
            name = f"{statistic.name}-{measure.label}"
            yield Headline(name, statistic.title, tests, measure, statistic.format, statistic.ideal)


def _name_of(measure: Measure, is_only_one: bool) -> str:
    return measure.variant if is_only_one and measure.test in (measure.metric, "all") else measure.label
