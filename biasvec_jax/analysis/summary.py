"""The scores of a study, grouped by condition and measure, and pooled over seeds."""

import collections
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from biasvec_jax.analysis import pooling
from biasvec_jax.analysis.keys import Condition, Measure, Suite, with_variant
from biasvec_jax.results import health
from biasvec_jax.results.cells import BASE, Subject
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.statistics import Statistic
from biasvec_jax.results.study import Study
from biasvec_jax.results.uncertainty import Pooled

if TYPE_CHECKING:
    import pandas

_HEALTH_CHECKS = ("collapse", "own_text", "head", "chat")


class Summary:
    """A study's scores, pooled over seeds. Scores that differ in any other setting are kept apart.

    Attributes:
        models: the names of the base models.
        conditions: maps each condition to its subjects, one per seed. They are ordered by model, with the base model
            first, and then by increasing λ.
        curves: the sweeps over λ. Each maps a `Condition.without_lambda` to its conditions, by increasing λ.
        measures: the measures that have been scored, and those that a launch still expects.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.conditions = _conditions(study)
        self.models = list(dict.fromkeys(condition.model for condition in self.conditions))
        self.curves: dict[Condition, list[Condition]] = {}
        for condition in self.conditions:
            if condition.method != BASE:
                self.curves.setdefault(condition.without_lambda, []).append(condition)

        # Both are indexed by (subject key, measure), and then by the metric's replicate.
        self._scores: dict[tuple[str, Measure], dict[str, Score]] = collections.defaultdict(dict)
        self._states: dict[tuple[str, Measure], dict[str, str]] = collections.defaultdict(dict)
        replicate_of = functools.cache(_replicate_name)
        for cell, score, variant in study.scores():
            measure = Measure(cell.metric.name, score.metric, score.test, variant)
            self._scores[cell.subject.key, measure][replicate_of(cell.metric)] = score

        self._measures_of = self._measures_by_metric()
        self._metric_of = {measure: metric for metric, found in self._measures_of.items() for measure in found}
        self.measures = list(self._metric_of)
        self.description = functools.cache(self._description)
        self._pooled, self._bias = functools.cache(self._pool_column), functools.cache(self._pool_bias)
        self.health_of = functools.cache(self._health_of)
        self._unfinished = {cell.subject.key for cell in study.cells if cell.state != "done"}
        for cell in study.cells:
            key, replicate, state = cell.subject.key, replicate_of(cell.metric), cell.state
            for measure in self._measures_of[cell.metric]:
                self._states[key, measure][replicate] = state

    def conditions_of(self, model: str) -> list[Condition]:
        return [condition for condition in self.conditions if condition.model == model]

    def first_seed(self, condition: Condition) -> Subject:
        """Returns the subject that represents a condition. Picking the best seed would leak the held-out tests."""
        return min(self.conditions[condition], key=lambda subject: subject.seed or 0)

    def is_control(self, condition: Condition) -> bool:
        return self.study.is_control(condition.method)

    def controls_of(self, edit: Condition) -> list[Condition]:
        """Returns the controls that belong to an edit, each as a condition without λ. A control has none."""
        subject = self.conditions[edit][0]
        return [
            curve
            for curve, (first, *_) in ({} if self.is_control(edit) else self.curves).items()
            if self.is_control(curve) and self.study.is_control_for(self.conditions[first][0], subject)
        ]

    def measures_of(self, metric: str, statistic: str) -> list[Measure]:
        return [measure for measure in self.measures if (measure.metric, measure.statistic) == (metric, statistic)]

    def metric(self, measure: Measure) -> MetricRecord:
        return self._metric_of[measure.whole]

    def _description(self, measure: Measure) -> Statistic:
        """Returns the stored description of a measure's statistic, or a default if its metric declared none."""
        described = {statistic.name: statistic for statistic in self.metric(measure).statistics}
        is_repeated = self.metric(measure).replicate
        unit = next((statistic.unit for statistic in described.values() if is_repeated), "replicates")
        statistic = described.get(measure.statistic) or Statistic(measure.statistic, unit=unit, format=".4g")
        return dataclasses.replace(statistic, title=statistic.title or statistic.name)

    @functools.cached_property
    def effect_sizes(self) -> list[Measure]:
        """The measures of association tests such as SEAT, which are the metrics that have suites."""
        return [measure for measure in self.measures if self.metric(measure).suites is not None]

    @functools.cached_property
    def other_statistics(self) -> list[tuple[Statistic, list[Measure]]]:
        """Each statistic with its measures, except effect sizes, fine-tuning scores and health checks."""
        special = {*self.effect_sizes, *(measure for measure in self.measures if measure.metric == "glue")}
        others = [
            measure for measure in self.measures if measure not in special and measure.metric not in _HEALTH_CHECKS
        ]
        names = dict.fromkeys((measure.metric, measure.statistic) for measure in others)
        groups = [self.measures_of(*name) for name in names]
        return [(self.description(measures[-1]), measures) for measures in groups]

    def subjects(self, condition: Condition, measures: Sequence[Measure]) -> list[Subject]:
        """Returns the condition's subjects for which all these measures were launched."""
        subjects = self.conditions.get(condition, [])
        return [subject for subject in subjects if all(self._states_of(subject, measure) for measure in measures)]

    def scores(self, subject: Subject, measure: Measure) -> Mapping[str, Score]:
        """Returns a score for each replicate, or nothing until all are done. Most metrics have one replicate."""
        is_whole = subject.key not in self._unfinished or all(s == "done" for s in self._states_of(subject, measure))
        return self._stored(subject, measure) if is_whole else {}

    @functools.cached_property
    def frame(self) -> "pandas.DataFrame":
        """A row for each expected score. `condition` and `measure` index `self.conditions` and `self.measures`."""
        import pandas  # Slow to import, and `biasvec status` does not need it.

        condition_of = {subject.key: at for at, subjects in enumerate(self.conditions.values()) for subject in subjects}
        position = {measure: at for at, measure in enumerate(self.measures)}
        rows = [
            (condition_of[key], position[measure], key, state, self._scores.get((key, measure), {}).get(replicate))
            for (key, measure), states in self._states.items()
            for replicate, state in states.items()
        ]
        frame = pandas.DataFrame(rows, columns=["condition", "measure", "subject", "state", "score"])
        return frame.assign(state=frame.state.map(list(pooling.ABSENCES).index))  # The worst state is then the largest.

    def pooled(self, condition: Condition, measure: Measure, column: str | None = None) -> Pooled:
        """Pools a measure's value over seeds. With `column`, it pools that entry of `Score.details` instead."""
        return self._pooled(column, measure.half).get((condition, measure.whole), Pooled())

    def bias(self, condition: Condition, measures: Sequence[Measure]) -> Pooled:
        """Returns the tests' mean distance from their ideal, pooled over the seeds that have every test."""
        return self._bias(tuple(measures)).get(condition, Pooled())

    def _pool_column(self, column: str | None, half: str | None) -> dict[tuple[Condition, Measure], Pooled]:
        frame, conditions = pooling.with_values(self.frame, column, half), list(self.conditions)
        pooled = pooling.pool(frame, ["condition", "measure"])
        return {(conditions[row], self.measures[at]): found for (row, at), found in pooled.items()}

    def _pool_bias(self, measures: tuple[Measure, ...]) -> dict[Condition, Pooled]:
        ideals = {self.measures.index(measure.whole): self.ideal(measure) for measure in measures}
        frame = pooling.with_values(
            self.frame[self.frame.measure.isin(ideals)], None, measures[0].half if measures else None
        )
        frame["value"] = (frame.value - frame.measure.map(ideals)).abs()
        seeds = frame.groupby(["condition", "subject"], as_index=False).agg(
            value=("value", "mean"), defined=("value", "count"), asked=("measure", "nunique"), state=("state", "max")
        )
        seeds = seeds.assign(value=seeds.value.where(seeds.defined == len(ideals)), stars=0, collapsed=0)
        conditions = list(self.conditions)
        return {
            conditions[row]: one for row, one in pooling.pool(seeds[seeds.asked == len(ideals)], "condition").items()
        }

    def detail(self, measure: Measure, column: str) -> object:
        """Returns an entry of `Score.details` that is the same for every model, read from the first base model."""
        bases = self.conditions.get(Condition(self.models[0]), [])
        return next((one.details.get(column) for base in bases for one in self._stored(base, measure).values()), None)

    def ideal(self, measure: Measure) -> float:
        return self.description(measure).ideal or 0

    def chance_level(self, model: str, measures: Sequence[Measure]) -> Pooled:
        """Returns the bias that these tests would measure by chance if the base model were unbiased."""
        columns = [(measure, self.metric(measure).chance_column) for measure in measures]
        levels = [self.pooled(Condition(model), one, column) if column else Pooled() for one, column in columns]
        is_known = levels and all(level.count for level in levels)
        return Pooled(statistics.fmean(level.mean for level in levels), 1, 1) if is_known else Pooled()

    def _health_of(self, condition: Condition) -> str | None:
        """Returns the worst health of any seed."""
        return health.worst({self.study.health_of(subject) for subject in self.conditions.get(condition, [])})

    def health_reason(self, condition: Condition) -> str | None:
        """Returns why a condition is not `ok`, from the first of the seeds with the worst health."""
        verdicts = filter(None, map(self.study.assessment, self.conditions.get(condition, [])))
        return next((verdict.reason for verdict in verdicts if verdict.health == self.health_of(condition)), None)

    def readings(self, condition: Condition) -> list[health.Reading]:
        """Returns each health rule's worst reading, over the seeds and over the classes or texts that it covers."""
        verdicts = filter(None, map(self.study.assessment, self.conditions.get(condition, [])))
        found = [reading for verdict in verdicts for reading in verdict.readings]
        flags = dict.fromkeys(reading.flag for reading in found)
        return [max((one for one in found if one.flag == flag), key=lambda one: one.worsening) for flag in flags]

    @functools.cached_property
    def suites(self) -> list[Suite]:
        """The launched lists of tests, with the most often scored first, and then the named suites within them."""
        return list(dict.fromkeys(itertools.chain(*self._launched_and_named_suites)))

    @property
    def launched_suites(self) -> list[Suite]:
        return list(dict.fromkeys(self._launched_and_named_suites[0]))

    @functools.cached_property
    def _launched_and_named_suites(self) -> tuple[list[Suite], list[Suite]]:
        uses = collections.Counter(cell.metric for cell in self.study.cells if cell.metric.suites is not None)
        launched, within = [], []
        for metric in sorted(uses, key=lambda metric: (-uses[metric], -len(metric.data))):
            measure_of = {measure.test: measure for measure in self._measures_of[metric]}
            named = metric.suites or {}
            within += [_suite(name, [measure_of[test] for test in tests]) for name, tests in named.items()]
            exact = next((name for name, tests in named.items() if len(tests) == len(measure_of)), None)
            tests = named[exact] if exact else tuple(measure_of)
            launched.append(_suite(exact or _name_for(tests), [measure_of[test] for test in tests]))
        return launched, within

    def _measures_by_metric(self) -> dict[MetricRecord, list[Measure]]:
        """Returns the measures in each metric's finished cells, or the declared measures if no cell is finished."""
        found: dict[MetricRecord, dict[tuple[str, str], None]] = {metric: {} for metric in self.study.metrics}
        for cell in self.study.cells:
            found[cell.metric] |= dict.fromkeys((score.metric, score.test) for score in cell.scores or ())
        measures = {}
        for metric, scored in found.items():
            names = scored or [(statistic.name, test) for statistic in metric.statistics for test in metric.data]
            measures[metric] = [
                Measure(metric.name, statistic, test, self.study.score_variant(metric, test))
                for statistic, test in names
            ]
        return measures

    def _stored(self, subject: Subject, measure: Measure) -> Mapping[str, Score]:
        scores = self._scores.get((subject.key, measure.whole), {})
        if measure.half:
            return {name: pooling.half_of(score, measure.half) for name, score in scores.items()}
        return scores

    def _states_of(self, subject: Subject, measure: Measure) -> Collection[str]:
        return self._states.get((subject.key, measure.whole), {}).values()


def _conditions(study: Study) -> dict[Condition, list[Subject]]:
    groups = collections.defaultdict(list)
    for s in study.subjects:
        groups[Condition(study.name(s.model), s.method, s.category, study.variant(s), s.lam, s.combination)].append(s)

    def edit(condition: Condition) -> Condition:
        return condition._replace(model="", lam=None)

    models = list(dict.fromkeys(condition.model for condition in groups))
    edits = {found: at for at, found in enumerate(dict.fromkeys(map(edit, groups)))}  # One order for every model.
    order = sorted(groups, key=lambda c: (models.index(c.model), c.method != BASE, edits[edit(c)], c.lam or 0))
    return {condition: groups[condition] for condition in order}


def _replicate_name(metric: MetricRecord) -> str:
    """Returns a name such as `glue 3`, or an empty string for a metric that is not repeated."""
    return " ".join(map(str, [metric.name, *metric.replicate.values()])) if metric.replicate else ""


def _name_for(tests: Sequence[str]) -> str:
    return "+".join(tests) if len(tests) <= 2 else f"{len(tests)} tests from {tests[0]} on"


def _suite(name: str, measures: Sequence[Measure]) -> Suite:
    variant = " ".join(dict.fromkeys(part for measure in measures for part in measure.variant.split()))
    return Suite(with_variant(name, variant), tuple(measures))
