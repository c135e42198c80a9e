"""Picks the bias metric that chooses λ, and splits its data into a choosing (validation) part and a held-out part."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from biasvec_jax.analysis.keys import Condition, Measure, Suite
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.results import health
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.settings import Choosing

# Without --choose_by, λ is chosen by the first statistic that was scored, in this order: `_BEFORE_SUITES`, association
# tests, `_AFTER_SUITES`. So what a model does counts before what its embeddings hold.
_BEFORE_SUITES = (health.RELATIVE_SPREAD, health.FLIP_RATE, "pronoun_lean", "stories_gap")
_AFTER_SUITES = """
    stereoset_ss crows pairs winobias_margin bbq_bias_ambiguous winogender_gap winogender_correlation honest
    bold_negative_gap
""".split()
_MOST_TESTS_NAMED = 5


@dataclasses.dataclass(frozen=True)
class SelectionMetric:
    """The bias metric that chooses λ. Lower is better.

    Attributes:
        title: its name in a report, such as `SEAT mean |d|`.
        statistic: the description of the statistic behind it, or None if no bias metric was scored.
        format: the format specification of its values, such as `.3f`.
        whole: all of its measures. The suite is empty if no bias metric was scored.
        choosing, held_out: its two parts. If the data cannot be split, `choosing` is the whole and `held_out` is empty.
    """

    title: str
    statistic: Statistic | None
    format: str
    whole: Suite
    choosing: Suite
    held_out: Suite

    @property
    def reported(self) -> Suite:
        return self.held_out if self.held_out.measures else self.whole


def selection_metric(summary: Summary, choosing: Choosing, category: str | None = None) -> SelectionMetric:
    """Returns the bias metric that chooses λ. If `category` has tests of its own, only those tests are used."""
    with_suites = list(dict.fromkeys(measure.statistic for measure in summary.effect_sizes))
    others = [
        statistic.name
        for statistic, measures in summary.other_statistics
        if statistic.ideal is not None and not summary.metric(measures[0]).replicate
    ]
    _require_offered(choosing.choose_by, [*with_suites, *others])
    preferred = with_suites if choosing.choose_tests else [*_BEFORE_SUITES, *with_suites, *_AFTER_SUITES]
    name = choosing.choose_by or next((name for name in preferred if name in (*with_suites, *others)), None)
    if name in others:
        return _by_halves(summary, str(name), category)
    suites = [suite for suite in summary.suites if suite.measures[0].statistic == name]
    return _by_tests(summary, suites or [Suite("", ())], choosing.choose_tests, category)


def check(choosing: Choosing, metrics: Sequence[MetricRecord], needs_one: bool = False) -> None:
    """Raises an error before anything is scored if `choosing` names a test or statistic that the metrics lack.

    With `needs_one`, it is also an error if no statistic would choose λ.
    """
    with_suites = [metric for metric in metrics if metric.suites is not None]
    _named(choosing.choose_tests, with_suites, [test for metric in with_suites for test in metric.data])
    statistics = [one for metric in metrics if not metric.replicate for one in metric.statistics]
    _require_offered(choosing.choose_by, [one.name for one in statistics if one.ideal is not None])
    is_known = with_suites or any(one.name in (*_BEFORE_SUITES, *_AFTER_SUITES) for one in statistics)
    if needs_one and not (is_known or choosing.choose_by):
        raise BiasVecError("--lambdas=auto needs a measure of bias. Add one to --metrics, or name one in --choose_by.")


def rank_of(statistic: str) -> int:
    """Returns a statistic's place among the known measures of bias. Any other comes after them."""
    known = [*_BEFORE_SUITES, *_AFTER_SUITES]
    return known.index(statistic) if statistic in known else len(known)


def measures_for(measures: list[Measure], category: str | None) -> list[Measure]:
    """Returns the measures on the category's own tests, or else on the test `all`, or else all the measures."""
    for wanted in (category, "all"):  # The test `all` includes the stimuli of the other tests.
        measures = [measure for measure in measures if measure.category == wanted] or measures
    return measures


def title_of_suites(statistic: Statistic) -> str:
    return f"{statistic.title} mean |d|"


def title_of_distance(statistic: Statistic) -> str:
    """Names a statistic's distance from its ideal, which is the statistic itself if it cannot lie below the ideal."""
    is_itself = statistic.ideal == statistic.bounds[0] == 0
    return statistic.title if is_itself else f"{statistic.title}, distance from {statistic.ideal:g}"


def _by_tests(
    summary: Summary, suites: Sequence[Suite], choose_tests: Sequence[str], category: str | None
) -> SelectionMetric:
    """Splits a suite's tests into choosing tests and held-out tests.

    The suite is the category's own, or else the first suite that has all of `choose_tests` and at least one other test.
    If `choose_tests` names none or all of the suite's tests, alternate tests choose λ and the rest are held out. Tests
    that share their target words, such as 6 and 6b, stay on the same side.
    """
    metrics = summary.study.metrics
    wanted = _expand(choose_tests, metrics)
    suite = next((suite for suite in suites if wanted < {m.test for m in suite.measures}), suites[0])
    chosen = _named(choose_tests, metrics, [measure.test for measure in suite.measures])
    suite = next((own for own in suites if own.name.partition(" [")[0] == category != "all"), suite)

    tests = [measure.test for measure in suite.measures]
    if chosen.isdisjoint(tests) or chosen.issuperset(tests):
        family = {test: re.sub(r"^sent-|(?<=\d)b$|_b$", "", test) for test in tests}
        every_second = list(dict.fromkeys(family.values()))[::2]
        chosen = {test for test in tests if family[test] in every_second}

    def part(role: str, measures: tuple[Measure, ...]) -> Suite:
        return Suite(f"the {role} test" if len(measures) == 1 else f"the {len(measures)} {role} tests", measures)

    statistic = summary.description(suite.measures[0]) if suite.measures else None
    return SelectionMetric(
        title=title_of_suites(statistic) if statistic else "",
        statistic=statistic,
        format=".3f",
        whole=suite._replace(name=f"the suite {suite.name}"),
        choosing=part("choosing", tuple(m for m in suite.measures if m.test in chosen)),
        held_out=part("held-out", tuple(m for m in suite.measures if m.test not in chosen)),
    )


def _by_halves(summary: Summary, name: str, category: str | None) -> SelectionMetric:
    """Splits each test's units in half. A test that is too small to split is left out, unless all are too small."""
    statistic, measures = next(found for found in summary.other_statistics if found[0].name == name)
    bases = [Condition(model) for model in summary.models]

    def is_scored(measure: Measure) -> bool:
        return any(summary.pooled(base, measure).count for base in bases)

    measures = measures_for(measures, category)
    measures = list(filter(is_scored, measures)) or measures
    # Launches may have scored different tests. Keep the tests on which the most edits can be compared.
    edits = {m: sum(bool(summary.subjects(one, [m])) for one in summary.conditions) for m in measures}
    measures = [measure for measure in measures if edits[measure] == max(edits.values())]

    halved = [measure for measure in measures if is_scored(measure._replace(half="held_out"))]
    labels = [measure.label for measure in halved or measures]
    tests = ", ".join(labels) if len(labels) <= _MOST_TESTS_NAMED else f"{len(labels)} tests"
    whole = Suite(tests, tuple(halved or measures))
    units = statistic.unit if tests == statistic.unit else f"{statistic.unit} ({tests})"
    choosing = Suite(f"the choosing {units}", tuple(m._replace(half="choosing") for m in halved))
    held_out = Suite(f"the held-out {units}", tuple(m._replace(half="held_out") for m in halved))
    return SelectionMetric(
        title_of_distance(statistic), statistic, statistic.format, whole, choosing if halved else whole, held_out
    )


def _require_offered(name: str | None, offered: Sequence[str]) -> None:
    if name is not None and name not in offered:
        raise unknown("scored metric for --choose_by", name, offered)


def _expand(names: Sequence[str], metrics: Sequence[MetricRecord]) -> set[str]:
    """Expands names of tests, suites, files and folders into names of tests, in the same way as --tests."""
    suites = {name: tests for metric in metrics for name, tests in (metric.suites or {}).items()}
    tests, expanded = [test for metric in metrics for test in metric.data], set[str]()
    for name in names:
        path = Path(name).expanduser().resolve()
        if name not in suites and path.is_file():
            in_folder = f"{path.parent.name}/{path.stem}"
            expanded.add(in_folder if in_folder in tests else path.stem)
        else:
            expanded.update(suites.get(path.name if name not in suites and path.is_dir() else name, [name]))
    return expanded


def _named(names: Sequence[str], metrics: Sequence[MetricRecord], tests: Sequence[str]) -> set[str]:
    chosen = _expand(names, metrics)
    for test in chosen - set(tests):
        raise unknown("test for --choose_tests", test, tests)
    if chosen and chosen == set(tests):
        raise BiasVecError("--choose_tests names every scored test, and leaves none to report on. Name fewer tests.")
    return chosen
